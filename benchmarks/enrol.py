"""Train without two classes, see whether "unknown" finds them, and enrol them from a few images.

python -m benchmarks.enrol OVERRIDE ...

The overrides are those of `fedquad train`. Each class is left out with the next one in turn. The
enrolled images are drawn from the training split, and all scores are on the test split.
"""

import argparse
import gc
from dataclasses import replace

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from benchmarks.measure import print_table
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.dataset import Dataset, Images
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.inference import Model

HEADER = [
    "left out",
    "AUROC",
    "found",
    "false alarms",
    "enrolled",
    "worst draw",
    "lost",
    "worst draw",
    "still unknown",
]


def without(data: Dataset, pair: tuple[int, int]) -> Dataset:
    kept = np.setdiff1d(np.arange(len(data.classes)), pair)

    def rest(images: Images) -> Images:
        rows = np.isin(images.labels, kept)
        sites, groups = (None if x is None else x[rows] for x in (images.sites, images.groups))
        labels = np.searchsorted(kept, images.labels[rows])
        return Images(images.pixels[rows], labels, sites, groups)

    classes, val = tuple(data.classes[each] for each in kept), data.val and rest(data.val)
    return replace(data, classes=classes, train=rest(data.train), test=rest(data.test), val=val)


def trained(overrides: list[str], data: Dataset) -> Model:
    """It skips the scores that don't change the model."""
    run = Federation(compose([*overrides, "eval.scores=[head]"]), data)
    while not run.done:
        run.play()
    final = run.final_model()
    final.network.bf16 = False  # as in its file
    return Model(final.network, final.centres)


def scores(
    model: Model, data: Dataset, pair: tuple[int, int], shots: int, draws: int
) -> list[float]:
    """As in HEADER: in percent, apart from the AUROC."""
    pixels, new = np.asarray(data.test.pixels), np.isin(data.test.labels, pair)
    truth = np.array(data.classes)[data.test.labels]
    embeddings = torch.from_numpy(model.embed(pixels)[1]).to(model.network.mean.device)

    def judged(model: Model) -> tuple[np.ndarray, np.ndarray]:
        """For each test image, whether its label is right, and its novelty."""
        answers = list(model.answers_for(list(truth), embeddings))
        return np.array([x.top[0][0] == x.path for x in answers]), np.array(
            [x.novelty for x in answers]
        )

    before, novelty = judged(model)
    rows, rng = (
        [np.flatnonzero(data.train.labels == each) for each in pair],
        np.random.default_rng(pair),
    )
    found = []
    for _ in range(draws):
        few = [data.train.pixels[rng.choice(each, shots, replace=False)] for each in rows]
        right, after = judged(
            model.enrol({data.classes[c]: x for c, x in zip(pair, few, strict=True)})
        )
        found.append(
            [right[new].mean(), before[~new].mean() - right[~new].mean(), (after[new] > 0).mean()]
        )
    gained, lost, still = np.transpose(found)
    shares = [
        (novelty[new] > 0).mean(),
        (novelty[~new] > 0).mean(),
        gained.mean(),
        gained.min(),
        lost.mean(),
        lost.max(),
        still.mean(),
    ]
    return [roc_auc_score(new, novelty), *(100 * float(each) for each in shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--shots", type=int, default=5, help="images of each enrolled class")
    parser.add_argument("--draws", type=int, default=10, help="how often they are drawn")
    args = parser.parse_args()
    data = load_dataset(compose(args.overrides).data)
    rows = {}
    for first in range(count := len(data.classes)):
        pair = (first, (first + 1) % count)
        gc.collect()  # the last run's networks
        model = trained(args.overrides, without(data, pair))
        rows[", ".join(data.classes[each] for each in pair)] = scores(
            model, data, pair, args.shots, args.draws
        )
    rows["mean"] = np.mean(list(rows.values()), 0).tolist()
    cells = [
        [name, f"{auroc:.3f}", *(f"{x:.1f}" for x in rest)] for name, (auroc, *rest) in rows.items()
    ]
    print_table(f"Enrolling from {args.shots} images (%)", HEADER, cells)


if __name__ == "__main__":
    main()
