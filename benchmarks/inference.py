"""How fast a trained model searches and predicts.

python -m benchmarks.inference [search] [predict] [--rows 1000000]

`search` times one query image against stored embeddings, and checks the answers against an exact
search. `predict` runs beside ONNX Runtime on the exported model. Speed doesn't depend on what a
model has learned, so the weights are random.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

from benchmarks.measure import print_table
from fedquad_flwr.allocator import keep_freed_memory
from fedquad_flwr.hardware import cores
from fedquad_flwr.inference import Model, load
from fedquad_flwr.inference.export import export_onnx
from fedquad_flwr.inference.index import Index
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec

# Each model's backbone, embedding width and image size, and how many images are many.
MODELS = {
    "small CNN": ("cnn", 128, 32, 2048),
    "DINOv2-small": ("timm/vit_small_patch14_dinov2.lvd142m", 384, 112, 64),
}
QUERIES, K = 50, 5


def made(name: str, folder: Path) -> Model:
    backbone, width, size, _ = MODELS[name]
    classes, mean, std = tuple("abcdefghij"), (120.0,) * 3, (60.0,) * 3
    torch.manual_seed(0)
    spec = ModelSpec(backbone, width, True, False, classes, size, 3, mean, std)
    Model(Network(spec, pretrained=False), None).save(folder)
    return load(folder, "cpu")


def images(count: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def timed(work: Callable[[], object], clock: Callable[[], float]) -> float:
    """In milliseconds."""
    started = clock()
    work()
    return 1000 * (clock() - started)


def clustered(rows: int, width: int) -> np.ndarray:
    """A thousand overlapping clusters, with the variance falling off as in real embeddings."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((1000, width), np.float32)
    mixing = np.linalg.qr(rng.normal(size=(width, width)))[0] / np.arange(1, width + 1) ** 0.5
    points = np.empty((rows, width), np.float32)
    for part in np.array_split(points, 100):
        drawn = rng.choice(centres, len(part)) + rng.standard_normal(part.shape, np.float32)
        part[:] = drawn @ mixing.T.astype(np.float32)
    return points


def search(name: str, folder: Path, rows: int, clock: Callable[[], float]) -> list[object]:
    model, (_, width, size, _) = made(name, folder), MODELS[name]
    queries, points = np.split(clustered(QUERIES + rows, width), [QUERIES])
    paths = [f"{row}.jpg" for row in range(rows)]
    np.savez(folder / "gallery.npz", paths=paths, embeddings=points, model=model.embedding_id)
    queries, started = queries.copy(), clock()
    del points  # so that only the gallery's copy takes memory
    gallery = model.gallery(folder / "gallery.npz")
    loading = clock() - started
    exact = Index(gallery.embeddings, exact=True)
    pairs = zip(gallery.index.nearest(queries, K), exact.nearest(queries, K), strict=True)
    recall = np.mean([np.isin(true, found) for (found, _), (true, _) in pairs])
    times = (
        [timed(partial(gallery.index.nearest, each[None], K), clock) for each in queries],
        [timed(partial(gallery.search, [each], K), clock) for each in images(QUERIES, size)],
        [timed(partial(exact.nearest, each[None], K), clock) for each in queries[:10]],
    )
    return [f"{name}, {width}", loading, *(float(np.median(x)) for x in times), 100 * recall]


def predict(name: str, folder: Path, clock: Callable[[], float]) -> list[list[object]]:
    model, (_, _, size, many) = made(name, folder), MODELS[name]
    export_onnx(model, folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    pixels, files = images(many, size), [str(folder / f"{i}.png") for i in range(many)]
    for each, file in zip(pixels, files, strict=True):
        Image.fromarray(each).save(file)

    def by_onnx(inputs: np.ndarray | list[str], batch: int) -> None:
        for start in range(0, len(inputs), batch):
            part = inputs[start : start + batch]
            if isinstance(part, list):
                part = np.stack([Image.open(file).convert("RGB") for file in part])
            session.run(["label", "probabilities"], {"pixels": part})

    def best(work: Callable[[], object], repeats: int) -> float:
        time.sleep(0.3)  # the other library's threads spin for a while after their work
        return min(timed(work, clock) for _ in range(repeats))

    rows: list[list[object]] = []
    cases = {"1 array": pixels[:1], f"{many:,} arrays": pixels, f"{many:,} PNG files": files}
    for title, inputs in cases.items():
        repeats, batches = (50, [1]) if len(inputs) == 1 else (3, [8, 32, 128])
        ours = best(partial(model.predict, inputs), len(batches) * repeats)
        theirs = min(best(partial(by_onnx, inputs, batch), repeats) for batch in batches)
        rows.append([name, title, ours, theirs, theirs / ours])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["search", "predict"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="stored embeddings")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    keep_freed_memory()  # as the commands do
    with tempfile.TemporaryDirectory() as scratch:
        if "predict" in args.parts:
            rows = [row for x in args.models for row in predict(x, Path(scratch, "p", x), clock)]
            header = ["model", "images", "predict, ms", "ONNX Runtime, ms", "ratio"]
            print_table(f"Predicting on {cores()} cores", header, rows)
        if "search" in args.parts:
            rows = [search(x, Path(scratch, "s", x), args.rows, clock) for x in args.models]
            header = ["model, width", "loading, s", "index, ms", "from an image, ms"]
            header += ["exact index, ms", f"true {K} nearest found, %"]
            print_table(f"One query among {args.rows:,} embeddings", header, rows)


if __name__ == "__main__":
    main()
