"""The figures of docs/pretrained.md.

python -m benchmarks.pretrained times DIR    # a first run on an empty cache, then another seed
python -m benchmarks.pretrained pooled DIR   # beside logistic regression on the same features
python -m benchmarks.pretrained folds DIR    # the same, with each fifth of SITE/CLASS/ as the test
python -m benchmarks.pretrained sites DIR    # `fedquad server train`, with SITE/CLASS/ folders
python -m benchmarks.pretrained cells DIR    # frozen beside tuned, on zxaoyou/segmentation_WBC

Any further words are overrides.
"""

import argparse
import csv
import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import print_table, train
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.cache import cache_root
from fedquad_flwr.data.load import load_dataset

METHOD = "method=fedquad_pretrained"
CELLS = ("neutrophil", "lymphocyte", "monocyte", "eosinophil", "basophil")
SOURCES = {"Dataset 1": "tecom", "Dataset 2": "cellavision"}


def settings(images: Path, overrides: list[str]) -> list[str]:
    return [METHOD, "data=custom", f"data.path='{images}'", *overrides]


def summary_of(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_text())


def in_process(output: Path, overrides: list[str]) -> dict[str, Any]:
    """The model that `fedquad train` gives, without the wait for Ray."""
    from fedquad_flwr.config.schema import Job
    from fedquad_flwr.hardware import cores
    from fedquad_flwr.queries.messages import DirectLink
    from fedquad_flwr.runs.driver import drive
    from fedquad_flwr.runs.jobs import place_run
    from fedquad_flwr.simulation.worker import SimulatedWorker

    overrides = [*overrides, f"output='{output}'", "eval.untrained=false", "eval.scores=[head]"]
    cfg = place_run(Job(compose(overrides), overrides), output.parent)
    return drive(cfg, DirectLink(SimulatedWorker(cores()).handle, cfg.runtime.nodes))


def times(images: Path, overrides: list[str], work: Path) -> None:
    rows = []
    for seed, title in enumerate(("first run", "another seed")):
        more = [f"data.cache={work}/cache", f"seed={seed}", *overrides]
        seen, _ = train(work / title, *settings(images, more))
        found = summary_of(work / title)
        rows.append([title, seen.seconds, found["accuracy"]["head"], found["calibration_error"]])
    print_table("Whole commands", ["", "s", "accuracy", "calibration error"], rows)


def regressions(run: Path, asked: list[str]) -> dict[str, float]:
    """They have all the training images, also those that a run keeps for calibration."""
    import torch
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from fedquad_flwr.evaluation.feature_cache import FeatureCache
    from fedquad_flwr.models.network import Network
    from fedquad_flwr.runs.model_file import read_weights

    dataset, found = load_dataset(compose(asked).data), {}
    network = Network(read_weights(run / "model.safetensors")[0], pretrained=True).eval()
    cache = FeatureCache(dataset.folder.parent)
    train_x, test_x = (
        cache(network, torch.tensor(each.pixels), False).numpy()
        for each in (dataset.train, dataset.test)
    )
    for title, steps in {"as they are": [], "standardised": [StandardScaler()]}.items():
        model = make_pipeline(*steps, LogisticRegression(max_iter=2000))
        accuracy = model.fit(train_x, dataset.train.labels).score(test_x, dataset.test.labels)
        found[f"logistic regression, features {title}"] = 100 * accuracy
    return found


def pooled(images: Path, overrides: list[str], work: Path, seeds: int = 3) -> None:
    rows, asked = [], settings(images, overrides)
    for seed in range(seeds):
        found = in_process(work / str(seed), [*asked, f"seed={seed}"])
        rows.append([f"seed {seed}", found["accuracy"]["head"], found["calibration_error"]])
        print(rows[-1], flush=True)
    rows += [[*each, ""] for each in regressions(work / "0", asked).items()]
    print_table("The default split", ["", "accuracy", "calibration error"], rows)


def folds(images: Path, overrides: list[str], work: Path, count: int = 5) -> None:
    files, rows = sorted(images.glob("*/*/*")), []
    places = np.random.default_rng(0).permutation(len(files)) % count
    for fold in range(count):
        with (manifest := work / f"{fold}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("path", "label", "site", "split")]
                + [
                    (each, each.parent.name, each.parts[-3], "test" if place == fold else "train")
                    for each, place in zip(files, places, strict=True)
                ]
            )
        found = in_process(work / str(fold), asked := settings(manifest, overrides))
        others = regressions(work / str(fold), asked)
        rows.append([fold, found["accuracy"]["head"], found["calibration_error"], *others.values()])
        print(rows[-1], flush=True)
    rows.append(["mean", *np.mean(rows, 0)[1:].tolist()])
    print_table(f"{count} folds", ["", "accuracy", "calibration error", *others], rows)


def sites(images: Path, overrides: list[str], work: Path) -> None:
    """Each machine has a home of its own, and is given the weights as a file."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/deployment"))
    from real_sites import Services

    from fedquad_flwr.models import weights
    from fedquad_flwr.models.backbones import find_weights

    model = compose([METHOD, *overrides]).model
    file = weights.path_of(find_weights(model.backbone, model.weights))
    names = sorted(each.name for each in images.iterdir() if each.is_dir())
    with Services(work) as services:
        services.start_server()
        for name in names:
            site = services.add_site(name, images / name)
            with (site.folder / "site/site.toml").open("a") as toml:
                print(f"weights = {json.dumps(str(file))}", file=toml)
            services.connect(name, FEDQUAD_CACHE=cache_root(None))
        words = [METHOD, f"model.weights={file}", f"clients={len(names)}", *overrides]
        run = services.train(shlex.join([*words, "output=run"]))
        code = run.process.wait()
        print(run.said)
        if code:
            raise SystemExit(code)
        found = summary_of(services.server.folder / "run")
    row = [found["accuracy"]["head"], found["calibration_error"], found["seconds"]]
    print_table(f"{len(names)} sites", ["accuracy", "calibration error", "s"], [row])


def cells(images: Path, overrides: list[str], work: Path, seeds: int = 3) -> None:
    """Without the basophils, of which there are four. Each source is scored on its own."""
    from sklearn.metrics import balanced_accuracy_score

    from fedquad_flwr.inference import load

    manifest = [("path", "label", "site")]
    for folder, site in SOURCES.items():
        lines = (images / f"Class Labels of {folder}.csv").read_text().split("\n", 1)[1].split()
        for number, label in (map(int, line.split(",")) for line in lines):
            if CELLS[label - 1] != "basophil":
                manifest.append((images / folder / f"{number:03}.bmp", CELLS[label - 1], site))
    with (work / "cells.csv").open("w", newline="") as file:
        csv.writer(file).writerows(manifest)
    rows, asked = [], settings(work / "cells.csv", ["data.test_fraction=0.3", *overrides])
    test = load_dataset(compose(asked).data).test
    for blocks in (0, 2):
        scores = []
        for seed in range(seeds):
            run = work / f"{blocks}-{seed}"
            in_process(run, [*asked, f"model.tuned_blocks={blocks}", f"seed={seed}"])
            labels = _labels(load(run, "cpu").network, test.pixels)
            parts = [test.sites == 1, test.sites == 0, test.sites >= 0]
            scores.append([100 * balanced_accuracy_score(test.labels[p], labels[p]) for p in parts])
            print(blocks, seed, scores[-1], flush=True)
        spreads = zip(np.mean(scores, 0), np.std(scores, 0, ddof=1), strict=True)
        rows.append([blocks, *(f"{mean:.1f} ± {sd:.1f}" for mean, sd in spreads)])
    print_table("Balanced accuracy", ["model.tuned_blocks", *SOURCES.values(), "both"], rows)


def _labels(network: Any, pixels: np.ndarray) -> np.ndarray:
    from fedquad_flwr.evaluation.embed import embed

    return network.head(embed(network, pixels)).argmax(1).numpy()


def main() -> None:
    jobs = {each.__name__: each for each in (times, pooled, folds, sites, cells)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("images", type=Path)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        jobs[args.job](args.images.absolute(), args.overrides, Path(work))


if __name__ == "__main__":
    main()
