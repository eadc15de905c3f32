"""Retrieval on the unseen classes of finished runs, beside pytorch-metric-learning's answer.

python -m benchmarks.retrieval FOLDER ...

Without a folder, it times the scores on random embeddings.
"""

import argparse
import time
from pathlib import Path

import torch
from pytorch_metric_learning.distances import LpDistance
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN

from benchmarks.measure import print_table
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.evaluation.embed import embed
from fedquad_flwr.evaluation.feature_cache import FeatureCache
from fedquad_flwr.evaluation.retrieval import retrieval
from fedquad_flwr.inference import load
from fedquad_flwr.report.runs import find_runs
from fedquad_flwr.runs.folder import RunFolder

THEIR_NAMES = ("precision_at_1", "mean_average_precision_at_r")


def by_the_library(
    embeddings: torch.Tensor, labels: torch.Tensor, unit_length: bool
) -> list[float]:
    knn = CustomKNN(LpDistance(normalize_embeddings=unit_length))
    calculator = AccuracyCalculator(THEIR_NAMES, k="max_bin_count", knn_func=knn)
    found = calculator.get_accuracy(embeddings, labels)
    return [100 * found[name] for name in THEIR_NAMES]


def check(folders: list[Path]) -> None:
    rows = []
    for path in find_runs(folders):
        run = RunFolder(path)
        cfg, ours = run.config(), run.summary()["retrieval"]
        dataset, network = load_dataset(cfg.data), load(path).network
        network.cache = FeatureCache(dataset.folder.parent)
        found = embed(network, dataset.unseen.pixels), torch.tensor(dataset.unseen.labels)
        scores = [*ours.values(), *by_the_library(*found, False), *by_the_library(*found, True)]
        rows.append([f"{cfg.method['name']}, seed={cfg.seed}", *(f"{x:.3f}" for x in scores)])
    sources = ("summary.json", "the library", "at length 1")
    header = [f"{name}, {source}" for source in sources for name in ("Recall@1", "MAP@R")]
    print_table("Retrieval (%)", ["run", *header], rows)


def cost() -> None:
    rows = []
    for images, classes in ((10_000, 100), (10_000, 10), (100_000, 10)):
        embeddings, labels = torch.randn(images, 128), torch.randint(classes, (images,))
        started = time.perf_counter()
        retrieval(embeddings, labels)
        rows.append([f"{images:,} images of {classes} classes", time.perf_counter() - started])
    print_table("Retrieval", ["", "s"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="FOLDER", nargs="*", type=Path)
    folders = parser.parse_args().folders
    check(folders) if folders else cost()
