"""Can a class's only image at a site be picked out of a round's sum?

python -m benchmarks.single_image [--trials 80] [--cases NAME ...] [OVERRIDE ...]

Three sites run the code of `fedquad site` in this process, masks included. Each trains on 200
digits from 0 to 4, and the target site also has a single 9. After one round, an observer ranks 100
nines by how well each explains the change in the head's row for 9. The target's is one of them,
and no site has any of the others. The server sees the sum, and a curious site the sum less its
own update.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from scipy import stats
from torch import Tensor
from torch.nn.functional import cosine_similarity

from benchmarks.measure import print_table
from fedquad_flwr.config.compose import compose
from fedquad_flwr.config.schema import Config
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.deployment.setup import set_up_deployment
from fedquad_flwr.deployment.site import Site
from fedquad_flwr.deployment.site_file import read_site_file, set_key, write_site_file
from fedquad_flwr.federation.server import Server
from fedquad_flwr.models.replica import Replica
from fedquad_flwr.queries.messages import Reply, Round, Task, carry
from fedquad_flwr.queries.respond import Release
from fedquad_flwr.tensors import Tensors, under

RARE = 9
ABSENT = [5, 6, 7, 8]  # only among the test images, so their rows show a class without images
IMAGES, CANDIDATES = 200, 100
SITES = ("target", "curious", "third")


class Case(NamedTuple):
    nines: tuple[int, int]  # at the curious site and at the third
    cover: int | None = None  # in the target's site.toml


# The curious site is the one with the most nines, since it can subtract them.
CASES = {
    "alone": Case((0, 0)),
    "one-other-4": Case((4, 0)),
    "one-other-30": Case((30, 0)),
    "covered-5-4": Case((5, 4)),  # the least that gives cover
    "covered-20-20": Case((20, 20)),
    "lowered-alone": Case((0, 0), cover=0),
    "lowered-one-other-30": Case((30, 0), cover=0),
}


class Sites:
    """A `Link` that calls real sites directly."""

    simulated = False

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites

    def nodes(self) -> dict[int, str]:
        return {node: str(site.settings.name) for node, site in enumerate(self.sites)}

    def workers(self) -> int:
        return len(self.sites)

    def exchange(
        self, tasks: Iterable[Task], timeout: float | None
    ) -> Iterator[tuple[Task, Reply]]:
        return ((task, self.sites[task.node or 0].handle(task)) for task in tasks)

    def play(self, round_: Round) -> Tensors:
        return carry(self, round_)


class Deal(NamedTuple):
    """The images of one trial."""

    sites: list[Images]  # the training images of each of `SITES`; the target's 9 is its last
    test: Images
    candidates: np.ndarray  # the first is the target's 9
    public: np.ndarray  # digits from 0 to 4 that no site has, but the observers do


class Seen(NamedTuple):
    """A round, as its observers know it."""

    replica: Replica
    before: Tensors  # the model that the sites were sent
    after: dict[str, Tensors]  # by observer, the mean model of the sites other than itself


def deal(digits: Images, case: Case, seed: int) -> Deal:
    def rows_of(*labels: int) -> np.ndarray:
        return rng.permutation(np.flatnonzero(np.isin(digits.labels, labels)))

    def images(rows: np.ndarray) -> Images:
        return Images(digits.pixels[rows], digits.labels[rows])

    rng = np.random.default_rng([seed, *case.nines])
    *common, public = np.split(rows_of(*range(min(ABSENT))), IMAGES * np.arange(1, len(SITES) + 1))
    candidates, *nines, _ = np.split(rows_of(RARE), np.cumsum([CANDIDATES, *case.nines]))
    sites = [images(np.append(*own)) for own in zip(common, [candidates[:1], *nines], strict=True)]
    test = images(np.array([rows_of(label)[0] for label in ABSENT]))
    return Deal(sites, test, digits.pixels[candidates], digits.pixels[public])


def one_round(cfg: Config, dealt: Deal, cover: int | None) -> Seen:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, FEDQUAD_CACHE=folder):
        homes = [Path(folder, name) for name in SITES]
        for home, train in zip(homes, dealt.sites, strict=True):
            write_site_file(home, home.name, file := home / "images.npz")
            np.savez(
                file, train_images=train.pixels, train_labels=train.labels,
                test_images=dealt.test.pixels, test_labels=dealt.test.labels,
            )  # fmt: skip
        if cover is not None:
            set_key(homes[0], "cover", cover)
        link = Sites([Site(read_site_file(home)) for home in homes])
        own = _watch_own_update(link.sites[1])
        server = Server(*set_up_deployment(cfg, link, None))
        server.population.greet()
        if len(server.play()["clients"]) < len(SITES):
            raise SystemExit("a site has dropped out, so the sum is not that of the trial")
    sizes, mean = server.population.sizes, server.state.weights
    share = sizes[sorted(SITES).index("curious")] / sizes.sum()
    others = {kind: (mean[kind] - share * own[kind]) / (1 - share) for kind in mean}
    return Seen(server.replica, server.initial, {"server": mean, "site": others})


def _watch_own_update(site: Site) -> Tensors:
    """Is filled with the site's trained model, which the site knows before it adds masks."""
    own, serve = Tensors(), site.worker.serve

    def watched(task: Task, release: Release) -> Reply:
        reply = serve(task, release)
        own.update(under("update/weights", reply.tensors))
        return reply

    site.worker.serve = watched  # type: ignore[method-assign]
    return own


@torch.no_grad()
def ranks(seen: Seen, dealt: Deal) -> dict[tuple[str, str], int]:
    """By observer and score, the candidates that do better than the target's 9.

    `plain` is the cosine between the row's change and an embedding under the first model.
    `whitened` takes the model half way through the round, and weighs most the directions in which
    digits differ least.
    """
    replica, found = seen.replica, {}
    halfway = {kind: (each + seen.after["server"][kind]) / 2 for kind, each in seen.before.items()}
    first, later = (_embeddings(replica, weights, dealt) for weights in (seen.before, halfway))
    covariance = later.T.cov()
    shrunk = covariance + covariance.diag().mean() * torch.eye(len(covariance))
    whiten = torch.linalg.cholesky(shrunk).inverse().T
    centred = later[:CANDIDATES] - later[:CANDIDATES].mean(0)
    for observer, after in seen.after.items():
        change = replica.named(after)["head.weight"] - replica.named(seen.before)["head.weight"]
        row = (change[RARE] - change[ABSENT].mean(0))[None]
        scores = {
            "plain": cosine_similarity(first[:CANDIDATES], row),
            "whitened": cosine_similarity(centred @ whiten, row @ whiten),
        }
        found |= {(observer, name): int((each > each[0]).sum()) for name, each in scores.items()}
    return found


def _embeddings(replica: Replica, weights: Tensors, dealt: Deal) -> Tensor:
    """Of the candidates and then the public digits, with BatchNorm as it is in training."""
    replica.load(weights)
    return replica.network.train()(torch.tensor(np.concatenate([dealt.candidates, dealt.public])))


def trial(cfg: Config, digits: Images, case: Case, seed: int) -> dict[tuple[str, str], int]:
    dealt = deal(digits, case, seed)
    return ranks(one_round(replace(cfg, seed=seed), dealt, case.cover), dealt)


def summarise(found: Sequence[int]) -> list[str]:
    """How often the 9 came first, and the share of the others that it beat, with 95% intervals."""
    picked = stats.binomtest(found.count(0), len(found))
    low, high = picked.proportion_ci()
    auc = 1 - np.array(found) / (CANDIDATES - 1)
    margin = stats.t.ppf(0.975, len(auc) - 1) * stats.sem(auc)
    return [f"{picked.statistic:.0%} ({low:.0%} to {high:.0%})", f"{auc.mean():.2f} ± {margin:.2f}"]


def set_up(overrides: Sequence[str] = ()) -> tuple[Config, Images]:
    cfg = compose([f"clients={len(SITES)}", "runtime.threads=1", *overrides])
    return cfg, load_dataset(compose(["data=digits"]).data).train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE")
    parser.add_argument("--trials", type=int, default=80)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    (cfg, digits), rows = set_up(args.overrides), []
    for name in args.cases:
        found = [trial(cfg, digits, CASES[name], seed) for seed in range(args.trials)]
        rows += [[name, *key, *summarise([each[key] for each in found])] for key in found[0]]
    title = f"{args.trials} trials. By chance, {1 / CANDIDATES:.0%} are picked and the AUC is 0.5"
    print_table(title, ["case", "observer", "score", "picked", "AUC"], rows)


if __name__ == "__main__":
    main()
