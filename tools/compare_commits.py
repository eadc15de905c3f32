"""Do two commits train the same models on this machine, bit for bit?

Every method in conf/method is trained by both: in simulation on digits, by `fedquad train`, and
at two sites on colour images. Exits with 1 unless every tensor of every old model is the same.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors import deserialize

CHECKOUT = Path(__file__).resolve().parents[1]
# The threads are fixed, since the bits depend on them. The rest only saves time.
COMMON = ["local.epochs=2", "runtime.threads=1", "eval.untrained=false"]
# Of six visits to five clients, some are first visits and at least one finds a client's state.
SIMULATION = ["clients=5", "participation=0.4", "rounds=3"]
SITES = ["clients=2", "rounds=2", "local.batch_size=16"]
AT_SITES = """
import sys
from pathlib import Path
from local_grid import LocalGrid
for overrides in sys.argv[2:]:
    LocalGrid(Path(sys.argv[1]), Path("kept")).run(overrides)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="a commit; by default the files as they are now")
    parser.add_argument("--methods", nargs="+", help="by default all that both have")
    parser.add_argument("--set", nargs="+", default=[], metavar="OVERRIDE", help="for both")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        trees = {"old": check_out(args.old, scratch / "old-tree")}
        trees["new"] = check_out(args.new, scratch / "new-tree") if args.new else CHECKOUT
        old, new = ({f.stem for f in tree.glob("conf/method/*.yaml")} for tree in trees.values())
        if old ^ new:
            print("Not compared, since only one commit has them:", *sorted(old ^ new))
        methods = args.methods or sorted(old & new)
        write_sites(scratch / "images")
        for side, tree in trees.items():
            print(f"Training with the {side} code", file=sys.stderr)
            train(tree, scratch / side, scratch / "images", methods, COMMON + args.set)
        verdicts = []
        for mode in ("simulation", "sites"):
            for method in methods:
                models = (scratch / side / mode / method / "model.safetensors" for side in trees)
                verdicts.append(difference(*models))
                print(f"{mode:<11} {method:<16} {verdicts[-1] or 'same'}")
    return 1 if any(verdicts) else 0


def check_out(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", commit], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"{commit} cannot be checked out")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def write_sites(root: Path) -> None:
    """Every split is given, so that no commit holds out images of its own choice."""
    rng = np.random.default_rng(0)
    for site, most in (("east", 8), ("west", 12)):
        for split, count in (("train", most), ("val", 5), ("test", 5)):
            for label, name in enumerate(("red", "green", "blue")):
                (folder := root / site / split / name).mkdir(parents=True)
                for number in range(count):
                    pixels = rng.integers(200, size=(12, 12, 3), dtype=np.uint8)
                    pixels[..., label] += 50
                    Image.fromarray(pixels).save(folder / f"{number}.png")


def train(tree: Path, folder: Path, images: Path, methods: list[str], settings: list[str]) -> None:
    """Leaves each run in `folder`/MODE/METHOD."""
    folder.mkdir()
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tree), str(CHECKOUT / "tools")]),
        "FEDQUAD_CACHE": str(folder / "cache"),
        "FLWR_TELEMETRY_ENABLED": "0",
    }

    def python(code: str, *words: str) -> None:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, "-c", code, *words], cwd=folder, env=env, **pipes)
        if done.returncode:
            sys.exit(f"{done.stdout}\nTraining failed in {folder.name}: {shlex.join(words)}")

    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["fedquad"].split(":")
    fedquad = f"from {module} import {function}; raise SystemExit({function}())"
    sweep = [f"method={','.join(methods)}", *SIMULATION, *settings, "output=simulation"]
    python(fedquad, "train", "-m", *sweep)
    for run in [config.parent for config in folder.glob("simulation/*/config.yaml")]:
        run.rename(run.with_name(run.name.removeprefix("method=") if methods[1:] else methods[0]))
    runs = ([f"method={each}", *SITES, *settings, f"output=sites/{each}"] for each in methods)
    python(AT_SITES, str(images), *map(" ".join, runs))


def difference(old: Path, new: Path) -> str:
    """Which of the old tensors are gone, or differ in type, shape or any bit."""
    before, after = (dict(deserialize(path.read_bytes())) for path in (old, new))
    names = sorted(before)
    changed = [name for name in names if before.get(name) != after.get(name)]
    return f"{len(changed)} of {len(names)} tensors differ, such as {changed[0]}" if changed else ""


if __name__ == "__main__":
    sys.exit(main())
