"""Do the read-out's summed products show which images they are of, and what does hiding them cost?

    python -m benchmarks.leverage IMAGES [--seeds 5] [OVERRIDE ...]

IMAGES holds SITE/CLASS/ folders, such as Office-Caltech10's. The three largest sites each train on
100 images and test on up to 300: once simulated, without noise, and once as real sites, in this
process. An attacker tells those images from as many others of each site and class.
"""

import argparse
import gc
import logging
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from flwr.app import Context, Message
from flwr.supercore.task_identity import TaskIdentity
from sklearn.metrics import roc_auc_score

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/deployment"))

from membership import Opened, Sums, attacks, opened_sums
from near_sites import NearSites
from site_images import simulate

from fedquad_flwr.client.executors import Replicas
from fedquad_flwr.config.schema import DataConfig
from fedquad_flwr.data.cache import cache_root
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.deployment.host import SiteHost
from fedquad_flwr.deployment.node_config import read_node_config
from fedquad_flwr.evaluation.feature_cache import FeatureCache
from fedquad_flwr.flower.executor import Executor
from fedquad_flwr.runs.model_file import read_weights
from fedquad_flwr.tensors import under

SITES, IMAGES, TEST_IMAGES = 3, 100, 300
SETTINGS = "method=fedquad_pretrained eval.calibrate=false eval.untrained=false eval.scores=[head]"
SHARED_MODELS = cache(Replicas)  # by all sites and seeds, which saves gigabytes


def small_sites(source: Path, root: Path, seed: int) -> None:
    """Links to as many images of each class under train/, and to others under test/."""
    rng = np.random.default_rng(seed)
    for site in sorted(sorted(source.iterdir()), key=lambda s: -len(list(s.glob("*/*"))))[:SITES]:
        classes = sorted(site.iterdir())
        for folder in classes:
            files = sorted(folder.iterdir())
            chosen = rng.permutation(len(files))[: (IMAGES + TEST_IMAGES) // len(classes)]
            for place, number in enumerate(chosen):
                split = "train" if place < IMAGES // len(classes) else "test"
                link = root / site.name / split / folder.name / files[number].name
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(files[number].resolve())


@torch.no_grad()
def attacked(root: Path, run: Path, opened: Opened, first_site: Sums | None) -> dict[str, float]:
    """The AUCs. `first_site` is that site's own part of the sums."""
    (spec, model), sums = read_weights(run / "model.safetensors"), opened.sums
    data = load_dataset(DataConfig("custom", str(root), spec.size, spec.channels))
    train, test = data.train, data.test
    opened.network.cache = FeatureCache(cache_root(None))
    ours, theirs = (each.sites * len(data.classes) + each.labels for each in (train, test))
    cells = enumerate(np.bincount(ours))
    others = np.concatenate([np.flatnonzero(theirs == cell)[:count] for cell, count in cells])
    pixels = torch.tensor(np.concatenate([train.pixels, test.pixels])).split(32)
    everyone = torch.cat([opened.network.read_out(each, spec.readout) for each in pixels]).double()
    tried = np.concatenate([np.arange(len(train)), len(train) + others])
    all_labels = torch.tensor(np.concatenate([train.labels, test.labels]))
    rows, labels, is_member = everyone[tried], all_labels[tried], tried < len(train)

    found = {f"server, {k}": auc for k, auc in attacks(sums, rows, labels, is_member).items()}
    # With images of its own from these sites, it can ask which way each class's mean has moved.
    rest = np.setdiff1d(np.arange(len(everyone)), tried)
    usual = torch.stack([everyone[rest][all_labels[rest] == c].mean(0) for c in labels.unique()])
    moved = torch.cosine_similarity(rows - usual[labels], (sums.centres - usual)[labels])
    found["server, class sums"] = roc_auc_score(is_member, moved)

    foreign = np.concatenate([train.sites, test.sites])[tried] > 0
    layers = ("embedding", "head") if spec.solved_embedding else ("head",)
    logits = rows.float()
    for name in layers:
        logits = torch.nn.functional.linear(logits, model[f"{name}.weight"], model[f"{name}.bias"])
    sure = logits.double().log_softmax(1).gather(1, labels[:, None])[:, 0]
    found["another site, the model's confidence"] = roc_auc_score(is_member[foreign], sure[foreign])
    if first_site:
        left = attacks(sums.without(first_site), rows[foreign], labels[foreign], is_member[foreign])
        found |= {f"another site that is shown the sums, {k}": auc for k, auc in left.items()}
    return found


def resident_sites() -> Callable[[Message, Context], Message]:
    """A ClientApp whose sites keep their images and models, as under `fedquad site`."""
    executors: dict[str, Executor] = {}

    def serve(message: Message, context: Context) -> Message:
        config = context.node_config
        own = executors.setdefault(repr(config), Executor(partial(read_node_config, config)))
        return own.answer(message)

    return serve


def trial(source: Path, home: Path, seed: int, overrides: str) -> dict[str, dict[str, float]]:
    root, near = home / "images", NearSites(home)
    small_sites(source, root, seed)
    with (
        opened_sums() as opened,
        patch("fedquad_flwr.client.worker.Replicas", SHARED_MODELS),
        patch("near_sites.serve", resident_sites()),
        patch.object(SiteHost, "protect", near.spying_on(SiteHost.protect)),
    ):
        exact = simulate(root, home / "simulated", overrides)
        noisy = near.connect_all(root).run(overrides)
    sent = {node.name: reply for node, task, reply in near.computed if task.kind == "read_out"}
    first = sent[min(sent)]
    own = Sums.of(under("update", first.tensors), first.details["outcomes"][0])
    return {
        "without noise": {"accuracy": exact["accuracy"]["head"]}
        | attacked(root, home / "simulated", opened[0], None),
        "real sites": {"accuracy": noisy["accuracy"]["head"]}
        | attacked(root, near.output, opened[1], own),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    figures = defaultdict(list)
    for seed in range(args.seeds):
        overrides = f"{SETTINGS} runtime.precision=fp32 seed={seed} {' '.join(args.overrides)}"
        with (
            tempfile.TemporaryDirectory() as home,
            patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1),
        ):
            for run, scores in trial(args.images, Path(home), seed, overrides).items():
                for name, value in scores.items():
                    figures[f"{run}: {name}"].append(value)
        gc.collect()  # the sites and their models
        print(f"seed {seed}:", *(f"{each[-1]:.3f}" for each in figures.values()), file=sys.stderr)
    for name, values in figures.items():
        print(f"{name}: {np.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})")


if __name__ == "__main__":
    main()
