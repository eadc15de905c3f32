"""Time and peak memory of loading, predicting and embedding, each as a process of its own.

python benchmarks/images.py                        # 10,000 and 100,000 generated images
python benchmarks/images.py --tiny-imagenet DIR    # its first decode, and the cached start
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

SIZE, CLASSES = 16, 100
LOAD = (
    "import sys; from fedquad_flwr.data.load import DataConfig, load_dataset;"
    "load_dataset(DataConfig(sys.argv[1], sys.argv[2], int(sys.argv[3]), 3, cache=sys.argv[4]))"
)
COMMAND = "import sys; from fedquad_flwr.cli import main; sys.exit(main())"


def measure(job: str, code: str, *arguments: object) -> None:
    """Memory is the peak sum of the resident sizes of the process and its workers."""
    start, peak, first_rows = time.perf_counter(), 0, None
    with tempfile.TemporaryFile() as out:
        process = psutil.Popen(
            [sys.executable, "-c", code, *map(str, arguments)], stdout=out, stderr=subprocess.PIPE
        )
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children()]))
            if first_rows is None and os.fstat(out.fileno()).st_size > 1000:
                first_rows = time.perf_counter() - start
            time.sleep(0.05)
    if process.returncode:
        sys.exit(process.stderr.read().decode())
    streamed = f"   first rows after {first_rows:.1f} s" if first_rows else ""
    print(f"{job:36} {time.perf_counter() - start:6.1f} s {peak / 1e6:6.0f} MB{streamed}")


def measure_loading(title: str, *settings: object) -> None:
    for job in ("first decode", "cached start"):
        measure(f"{title}: {job}", LOAD, *settings)


def write_images(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        pixels = rng.integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        (folder := root / str(label)).mkdir(parents=True)
        for i in range(count // CLASSES):
            (folder / f"{i}.png").write_bytes(png.getvalue())


def write_model(path: Path) -> None:
    from fedquad_flwr.models.network import initial_network
    from fedquad_flwr.models.spec import ModelSpec
    from fedquad_flwr.runs.model_file import save_model

    classes = tuple(map(str, range(CLASSES)))
    spec = ModelSpec("cnn", 128, True, False, classes, SIZE, 3, (128.0,) * 3, (64.0,) * 3)
    save_model(path, initial_network(spec, 0), None, "fp32")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--tiny-imagenet", metavar="DIR")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cache, model = Path(scratch, "cache"), Path(scratch, "model.safetensors")
        if args.tiny_imagenet:
            measure_loading("Tiny-ImageNet", "tiny_imagenet", args.tiny_imagenet, 64, cache)
            return
        write_model(model)
        for count in args.counts:
            write_images(images := Path(scratch, str(count)), count)
            measure_loading(f"{count:,} images", "custom", images, SIZE, cache)
            for command in ("predict", "embed"):
                measure(f"{count:,} images: {command}", COMMAND, command, model, images)


if __name__ == "__main__":
    main()
