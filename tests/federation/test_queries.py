"""The two ends of a query: what may leave a client, and what the server takes in."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedquad_flwr.config.schema import Config
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.privacy.threshold import Threshold
from fedquad_flwr.queries.catalogue import CENTRES, SCORING
from fedquad_flwr.queries.exchange import Exchange
from fedquad_flwr.queries.messages import DirectLink, Reply, Task
from fedquad_flwr.queries.recipients import Nodes
from fedquad_flwr.queries.respond import Answer, respond
from fedquad_flwr.queries.statistics import class_means, class_sums
from fedquad_flwr.tensors import nest

SPEC = ModelSpec("cnn", 2, False, False, ("a", "b", "c"), 8, 1, (0.5,), (0.5,))


class Sender:
    at_site, explain = True, str

    def protect(self, task, answer):
        return answer(Threshold(3))


def centres_of(rows, labels):
    """How a site computes its reply."""

    def compute(task, release):
        answer = release(Answer({}, lambda least: class_sums({"centres": rows}, labels, 3, least)))
        return Reply({"outcomes": [len(labels)], "seconds": 0.0}, nest("update", answer.values))

    return compute


def ask(query, images, handle):
    link = DirectLink(handle)
    link.simulated = False
    nodes = Nodes(Config(), SPEC, link, None, [(f"s{n}", n) for n in range(len(images))])
    return Exchange(query, nodes, dict(enumerate(images))).run()


@pytest.mark.parametrize("seed", range(5))
def test_the_server_gets_the_pooled_means_of_the_large_classes(seed):
    rng = np.random.default_rng(seed)
    labels = [torch.tensor(rng.integers(3, size=size)) for size in rng.integers(4, 12, 4)]
    rows = [torch.tensor(rng.normal(size=(len(each), 2)), dtype=torch.float32) for each in labels]

    def handle(task):
        return respond(task, Sender(), centres_of(rows[task.node], labels[task.node]))

    found = class_means(ask(CENTRES, list(map(len, labels)), handle).mean)["centres"]
    for label in range(3):
        held = [x[y == label] for x, y in zip(rows, labels, strict=True)]
        pooled = torch.cat([x if len(x) >= 3 else x[:0] for x in held])
        torch.testing.assert_close(found[label], pooled.mean(0), equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "reply", "why"),
    [
        ("centres", Reply({"path": "patient-3.png"}), "not declared"),
        ("centres", Reply(tensors={"update/embeddings": torch.ones(9, 2)}), "not declared"),
        ("score", Reply(tensors={"gaps": torch.ones(15)}), "not declared"),  # only at the end
        ("train", Reply(tensors={"state/0/previous": torch.ones(9)}), "not declared"),
        ("hello", Reply({"user": "root"}), "not declared"),
        ("centres", Reply(tensors={"update/class_sums/centres": torch.ones(3, 2)}), "threshold"),
        ("train", Reply(tensors={"update/class_sums/mine": torch.ones(3, 2)}), "threshold"),
    ],
)
def test_nothing_leaves_a_site_undeclared_or_past_the_threshold(kind, reply, why):
    sent = respond(Task(kind, Config(), SPEC), Sender(), lambda task, release: reply)
    assert (sent.details, sent.tensors) == ({}, {}) and why in sent.error


GOOD, COUNTS = torch.eye(3, dtype=torch.int64), dict.fromkeys(("right", "tested"), torch.tensor(3))


def scored(confusion=GOOD, **details):
    return Reply(details, COUNTS | {"confusion": confusion})


@pytest.mark.parametrize(
    "bad",
    [
        Reply(),
        Reply(error="gone"),
        Reply({"confusion": GOOD.tolist()}, COUNTS),
        scored(extra=1),
        *map(scored, (GOOD.float(), GOOD[0], -GOOD, 2 * GOOD, GOOD * 2**62)),
    ],
)
def test_a_reply_unlike_its_declaration_is_left_out_and_counts_against_the_quorum(bad, said):
    def handle(task):
        return bad if task.node else scored()

    exchange = ask(SCORING, [3, 3], handle)
    assert (list(exchange.each), list(exchange.missing)) == ([0], [1])
    assert f"scoring: site 's1' is left out: {exchange.missing[1]}" in said.text
    with pytest.raises(FedQuadError, match="1 of 3 clients delivered, and the quorum is 2"):
        ask(SCORING, [3, 3, 3], handle)
    assert len(ask(replace(SCORING, quorum=False), [3, 3, 3], handle).missing) == 2
