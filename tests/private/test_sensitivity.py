"""On data sets that differ by one unit, no sum moves further than it declares."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.dataset import Images
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.data.readers.listing import Listing
from fedquad_flwr.data.splits.hashed import Hashes
from fedquad_flwr.data.splits.partition import split_clients
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.privacy import clipping
from fedquad_flwr.queries.catalogue import QUERIES
from fedquad_flwr.queries.private import PRIVATE, STATISTICS, UNCHARGED
from fedquad_flwr.simulation.worker import SimulatedWorker

STEPS = "local.batch_size=999 local.augment=none rounds=2"
BY_CLIENT = "privacy.unit=client rounds=2 local.epochs=1"
FIXED = {"mean", "products", "head_gradient", "confidence"}
RUNS = {
    "method=fedquad_plus rounds=2": FIXED,
    "method=fedquad_plus rounds=2 privacy.unit=group": {"count", *FIXED},
    "method=fedquad_plus rounds=2 privacy.unit=client": FIXED,
    f"method=fedquad model.whiten=true {STEPS}": {"patches", "gradient", "confidence"},
    f"method=triplet privacy.unit=group {STEPS}": {"count", "gradient", "centres", "confidence"},
    f"method=fedproc {BY_CLIENT}": {"lengths", "update", "confidence"},
    f"method=fedbn {BY_CLIENT}": {"lengths", "update", "local_layers", "confidence"},
}


def extreme_digits(rng):
    """Images 0 to 7 are extreme. Groups have 1 to 5 images, and one has 9 copies of one."""
    digits = load_dataset(compose(["privacy.epsilon=1"]).data)
    pixels, labels = digits.train.pixels[:40].copy(), digits.train.labels[:40].copy()
    pixels[0], pixels[1], pixels[2] = 0, 255, 255 * (np.indices((8, 8)).sum(0) % 2)[..., None]
    pixels[3:8] = 255 * rng.integers(2, size=pixels[3:8].shape)
    pixels[31:], labels[31:] = pixels[2], labels[31]
    groups = np.repeat(np.arange(13), [1, 2, 5, 3, 3, 3, 1, 1, 4, 4, 2, 2, 9])
    return replace(digits, train=Images(pixels, labels, groups=groups))


def tasks_of(line, data, monkeypatch):
    """The last task for each statistic."""
    monkeypatch.setattr("fedquad_flwr.federation.private.fixed_features.MOST_BLUR", np.inf)
    monkeypatch.setattr("fedquad_flwr.federation.private.training.MOST_CONFIDENCE_NOISE", np.inf)
    settings = "privacy.epsilon=8 clients=4 partition=iid runtime.device=cpu runtime.threads=1"
    federation, tasks = Federation(compose(f"{settings} {line}".split()), data), {}
    handle = federation.link._handle

    def overheard(task):
        tasks[task.details["statistic"]] = copy.deepcopy(task)
        return handle(task)

    federation.link._handle = overheard
    while not federation.done:
        federation.play()
    federation.final_model()
    return tasks


def without(task, data, unit, row):
    """The task, as it would be without the unit that this image is in."""
    index = {c: task.tensors[f"index/{c}"].numpy() for c in task.clients}
    groups = np.arange(len(data.train)) if unit == "image" else data.train.groups
    kept = {c: rows[groups[rows] != groups[row]] for c, rows in index.items()}
    if unit == "client":
        kept = {c: rows for c, rows in index.items() if row not in rows}
    kept = {c: rows for c, rows in kept.items() if len(rows)}
    tensors = task.tensors | {f"index/{c}": torch.tensor(rows) for c, rows in kept.items()}
    return replace(task, clients=list(kept), tensors=tensors)


def hostile(task, factor):
    """With weights and bounds that a server has made up."""
    task = copy.deepcopy(task)
    for name in ("weights/parameters", "shared/head", "shared/whitening"):
        if name in task.tensors:
            task.tensors[name] = factor * task.tensors[name]
    task.cfg.privacy.clip = 1e-9
    task.details["parts"] = [(*part[:2], 1e-9, 50.0) for part in task.details.get("parts", [])]
    return task


@pytest.mark.parametrize("line", RUNS)
def test_no_sum_moves_further_than_it_declares(line, monkeypatch):
    data = extreme_digits(np.random.default_rng(0))
    monkeypatch.setattr(clipping, "MOST_IMAGES", 8)  # so that some units count as large
    tasks, worker = tasks_of(line, data, monkeypatch), SimulatedWorker(1, lambda _: data)
    assert tasks.keys() == RUNS[line]
    for name, honest in tasks.items():
        [field] = (each for each in PRIVATE.asked_for(honest, False) if each.name == name)
        moves = []
        for task in (honest, hostile(honest, 30), hostile(honest, 1e30)):
            whole = worker.handle(task).tensors[name]
            for row in (0, 2, 35) if task is honest else (35,):
                less = worker.handle(without(task, data, task.cfg.privacy.unit, row)).tensors[name]
                moves.append(float((whole - less).double().norm(field.norm)) / field.sensitivity)
        assert 0.01 < max(moves) <= 1, name
        if name in ("count", "products", "head_gradient", "gradient", "update"):
            assert max(moves) > 0.9, f"{name} gets more noise than it needs"


def test_those_runs_cover_every_statistic():
    assert set().union(*RUNS.values()) == set(STATISTICS)


@pytest.mark.parametrize(
    ("size", "same"), [(1, False), (3, False), (2, True), (9, True), (700, False)]
)
def test_clipped_products_against_a_plain_loop(size, same):
    rng, count = np.random.default_rng(size), 5 * size
    lengths = np.repeat([0.01, 0.1, 1, 10, np.nan], size)[:, None]
    left = torch.tensor(rng.normal(size=(count, 6)) * lengths / size, dtype=torch.float32)
    right = left if same else torch.tensor(rng.normal(size=(count, 4)), dtype=torch.float32)
    expected = 0
    for rows in np.arange(count).reshape(5, size)[:4]:  # the last isn't finite, and counts as 0
        part = left[rows].double().T @ right[rows].double()
        expected += part / max(1, part.norm())

    def factors(rows, _size):
        return (found := left[torch.tensor(rows)]), found if same else right[torch.tensor(rows)]

    pieces = clipping.pieces(np.arange(count), np.arange(count) // size, 24)
    found = sum(clipping.clipped_products(piece, factors) for piece in pieces)
    torch.testing.assert_close(found.double(), expected.flatten(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["mean", "whitening", "head"])
def test_a_tensor_that_would_broadcast_over_the_images_is_refused(name, monkeypatch):
    data = extreme_digits(np.random.default_rng(0))
    task = tasks_of("method=fedquad_plus rounds=1", data, monkeypatch)["head_gradient"]
    task.tensors[f"shared/{name}"] = task.tensors[f"shared/{name}"][None, None]
    assert f"{name} has the wrong shape" in SimulatedWorker(1, lambda _: data).handle(task).error


def test_dicom_images_are_grouped_only_by_patients():
    listing = Listing(lambda: [np.full((2, 2), row) for row in range(4)], ["a"] * 4, ["train"] * 4)
    named = Hashes(listing, np.array([[7, 1], [7, 2], [8, 3], [9, 3]]))
    assert np.unique(named.groups, return_counts=True)[1].tolist().count(2) == 1
    assert named.groups[0] == named.groups[1]
    studies = Hashes(listing, np.array([[5, 1], [5, 1], [5, 3], [5, 0]]))  # 5 is a stand-in
    assert studies.groups is None and "name one patient" in studies.notes[0]
    assert len(set(studies.of_images)) == 3 and studies.of_images[0] == studies.of_images[1]


def test_nothing_else_can_be_asked_under_an_epsilon(monkeypatch):
    data = extreme_digits(np.random.default_rng(0))
    task = tasks_of(f"method=fedavg {BY_CLIENT}", data, monkeypatch)["update"]
    worker = SimulatedWorker(1, lambda _: data)
    for kind in QUERIES.keys() - {PRIVATE.kind, *UNCHARGED}:
        assert "all sums are clipped" in worker.handle(replace(task, kind=kind)).error
    task.cfg.privacy.unit = "image"
    assert "only for privacy.unit=client" in worker.handle(task).error
    task.details["statistic"] = "mean"
    assert "frozen" in worker.handle(task).error


@pytest.mark.parametrize("grouped", [False, True])
def test_one_unit_less_moves_no_other_between_the_splits(tmp_path, grouped):
    rng, rows = np.random.default_rng(0), []
    for number in range(120):
        pixels = rng.integers(256, size=(8, 8), dtype=np.uint8)
        (tmp_path / f"{number}/scan").mkdir(parents=True)  # so the names alone tell nothing apart
        Image.fromarray(pixels).save(tmp_path / f"{number}/scan/image.png")
        rows.append(f"{number}/scan/image.png,{'ab'[number % 2]}" + f",p{number // 3}" * grouped)

    def places(left_out, private):
        table = tmp_path / f"without{left_out}.csv"
        table.write_text("\n".join(["path,label" + ",patient" * grouped, *rows[left_out:]]))
        given = ["data=custom", f"data.path={table}", "eval.validation=0.2"]
        cfg = compose([*given, *["privacy.epsilon=1"] * private])
        split = split_clients(cfg, data := load_dataset(cfg.data))
        found = {image.tobytes(): "test" for image in data.test.pixels}
        for image, owner in zip(data.train.pixels, split.owners, strict=True):
            found[image.tobytes()] = "train" if owner >= 0 else "validation"
        return found

    whole, less = places(0, True), places(3, True)
    assert less.items() < whole.items() and set(whole.values()) == {"train", "validation", "test"}
    assert not places(3, False).items() < places(0, False).items()  # as a stratified split does
