"""Whole commands, on a small and a large input.

python -m benchmarks.commands --cifar10 DIR
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.measure import FEDQUAD, print_table, watch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", help="its folder; without, it is downloaded")
    large = ["data=cifar10", f"data.path={parser.parse_args().cifar10 or 'null'}", "clients=2000"]
    rows = []

    def time(title: str, *words: str, exit_code: int = 0) -> None:
        rows.append([title, watch([*FEDQUAD, *words], exit_code=exit_code).seconds])

    with tempfile.TemporaryDirectory() as work:
        time("--help", "--help")
        time("train --help", "train", "--help")
        time("a mistyped key", "train", "round=3", exit_code=1)
        time("train, digits", "train", f"output={work}/digits")
        score_only = ["rounds=0", "eval.untrained=false"]
        time("train rounds=0, digits", "train", *score_only, f"output={work}/floor")
        time("train rounds=0, CIFAR-10", "train", *large, *score_only, f"output={work}/cifar")
        time("evaluate, digits", "evaluate", f"{work}/digits")
        time("evaluate, CIFAR-10", "evaluate", f"{work}/cifar")
        time("partition, digits", "partition", f"output={work}/split")
        time("partition, CIFAR-10 over 2000", "partition", *large, f"output={work}/split2")
        time("report, 1 run", "report", f"{work}/digits")
        settings = Path(work, "digits/config.yaml").read_text()
        for number in range(100):  # copies that claim to be 20 alphas of 5 seeds
            copy = shutil.copytree(Path(work, "digits"), Path(work, "sweep", str(number)))
            claimed = settings.replace("seed: 0", f"seed: {number % 5}")
            claimed = claimed.replace("alpha: 0.5", f"alpha: {(1 + number // 5) / 10}")
            (copy / "config.yaml").write_text(claimed)
        time("report, 100 runs", "report", f"{work}/sweep")
    print_table("fedquad ...", ["", "s"], rows)


if __name__ == "__main__":
    main()
