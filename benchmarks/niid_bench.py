"""NIID-Bench's FedAvg on CIFAR-10, with its LeNet as a plug-in, against the published accuracies.

python -m benchmarks.niid_bench --cifar10 DIR [--splits iid two_classes] [--output FOLDER]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d, pad

import fedquad_flwr
from benchmarks.measure import print_table
from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.splits.partition_file import SavedSplit, save_split

CLIENTS = 10
SETTINGS = f"""
    data=cifar10 clients={CLIENTS} method=fedavg rounds=50
    model.backbone=benchmarks.niid_bench.LeNet model.embedding=0
    local.epochs=10 local.batch_size=64 local.batching=shuffle local.augment=flip_crop
    local.optimizer=sgd local.lr=0.01 local.momentum=0.9 local.weight_decay=1e-5
    eval.every=1 eval.scores=[head] eval.calibrate=false eval.untrained=false
""".split()
# NIID-Bench's README, and the best round in Flower's baselines/niid_bench.
PUBLISHED = {"iid": ("", "71.32 ± 0.33"), "two_classes": ("49.8", "51.17 ± 1.09")}
MEAN, STD = (125.307, 122.950, 113.865), (62.993, 62.089, 66.705)  # of CIFAR-10's training images


class LeNet(nn.Module):
    """Up to its last layer, which is FedQuad's head. It reads pixels from 0 to 1, as theirs."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(channels, 6, 5), nn.Conv2d(6, 16, 5)
        side = ((size - 4) // 2 - 4) // 2
        self.dense = nn.Sequential(
            nn.Linear(16 * side**2, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU()
        )

    def forward(self, images: Tensor) -> Tensor:
        mean, std = (images.new_tensor(each)[:, None, None] / 255 for each in (MEAN, STD))
        maps = torch.addcmul(mean, images, std).contiguous(memory_format=torch.channels_last)
        # Two more channels of zeros change nothing, and eight suit a CPU's vectors.
        first, second = self.first, self.second
        maps = conv2d(maps, pad(first.weight, (0,) * 7 + (2,)), pad(first.bias, (0, 2)))
        maps = max_pool2d(maps, 2).relu()
        maps = conv2d(maps, pad(second.weight, (0,) * 5 + (2,)), second.bias)
        return self.dense(max_pool2d(maps, 2).relu().flatten(1))


def two_classes(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Their split: client i has class i and one other at random, so the clients' sizes differ.

    Our `partition=classes` gives every class to equally many clients.
    """
    others = (np.arange(CLIENTS) + rng.integers(1, CLIENTS, CLIENTS)) % CLIENTS
    owners = np.empty(len(labels), np.int64)
    for label in range(CLIENTS):
        rows = rng.permutation(np.flatnonzero(labels == label))
        owners[rows] = np.resize([label, *np.flatnonzero(others == label)], len(rows))
    return owners


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", help="its folder; without, it is downloaded")
    parser.add_argument("--splits", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/niid_bench"))
    args = parser.parse_args()
    settings = [*SETTINGS, f"data.path={args.cifar10 or 'null'}", f"seed={args.seed}"]
    args.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in args.splits:
        folder, partition = args.output / f"{name}-{args.seed}", ["partition=iid"]
        if name == "two_classes":
            data, path = compose(settings).data, folder.with_suffix(".npz")
            dataset = load_dataset(data)
            owners = two_classes(dataset.train.labels, np.random.default_rng(args.seed))
            save_split(path, SavedSplit(owners, CLIENTS, 0.0, False, data.rules), dataset)
            partition = ["partition=saved", f"partition.path={path}"]
        run = fedquad_flwr.train([*settings, *partition, f"output={folder}"])
        by_round = [line["accuracy"]["head"] for line in run.metrics]
        rows.append([name, by_round[-1], max(by_round), *PUBLISHED[name]])
    print_table("Accuracy, %", ["split", "last round", "best", "NIID-Bench", "Flower's best"], rows)


if __name__ == "__main__":
    main()
