"""A term that only some clients report with."""

import torch

from fedquad_flwr.methods import Term


class Occasional(Term):
    def end(self, visit):
        rows = torch.ones(len(visit.labels), 2)
        visit.report_by_class("always", rows)
        if visit.state:
            visit.report("again", torch.tensor(1.0))
            visit.report_by_class("rows again", 3 * rows)
        else:
            visit.report("first", torch.tensor(2.0))
        if len(visit.labels) == 24:  # one site, and not the server's made-up images
            visit.report("rare", torch.full((3,), 4.0))
        visit.state["visited"] = torch.tensor(1.0)

    def merge(self, shared, reported, share):
        merged.append(reported)


merged = []
