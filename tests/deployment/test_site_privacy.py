"""What leaves a site is what docs/privacy.md lists."""

import fnmatch
import re
import socket
from pathlib import Path

import pytest
from site_images import write_site

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.queries.catalogue import QUERIES
from fedquad_flwr.queries.declaration import Combine
from fedquad_flwr.queries.masking import MASKED_FIELDS, PROTOCOL_FIELDS

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=2 local.epochs=1 "
# These classes lie so far apart that under the usual margin the loss would be 0, and the run fail.
HEADLESS = "fedquad_no_ce method.m1=100"
PAGE = Path(__file__).parents[2] / "docs/privacy.md"


def sent(near, site, name):
    found = [reply.tensors for node, _, reply in near.computed if node.name == site]
    return [tensors[key] for tensors in found for key in tensors if key.endswith(name)]


@pytest.fixture
def rare(near, root, tmp_path):
    """Has 4 cats, 5 dogs and 12 owls. The other site gives no cover to any of them."""
    folder = write_site(tmp_path / "images/rare", {"cat": 4, "dog": 5, "owl": 12})
    (folder / "test").mkdir()
    near.connect(write_site(tmp_path / "images/east", {"owl": 20, "猫 =x": 20}))
    return folder


@pytest.mark.parametrize("method", ["fedproc", HEADLESS])
@pytest.mark.parametrize(
    ("server", "site", "released"),
    [(0, {}, [0, 1, 1]), (1, {"min_class_count": 1}, [0, 1, 1]), (6, {}, [0, 0, 1]),
     (0, {"min_class_count": 6}, [0, 0, 1])],
)  # fmt: skip
def test_a_small_class_stays_at_the_site(near, rare, method, server, site, released):
    near.connect(rare, **site)
    summary = near.run(f"{QUICK} rounds=1 method={method} privacy.min_class_count={server}")
    name = "prototypes" if method == "fedproc" else "centres"
    [sums], [counts] = (sent(near, "rare", f"class_{kind}/{name}") for kind in ("sums", "counts"))
    assert sums.any(1).tolist() == counts.any(1).tolist() == [*released, 0]
    assert summary["min_class_count"] == max(5, server)


def test_a_class_that_no_site_releases_is_named(near, rare, caplog):
    near.connect(rare, min_class_count=13)
    near.run("rounds=0 method=fedquad_no_ce")
    assert "'cat', 'dog' can never be predicted" in caplog.text


def test_scores_of_a_small_class_stay_at_the_site(near, root, tmp_path):
    folder = write_site(tmp_path / "images/rare", {"cat": 9, "dog": 9})
    (
        near.connect(write_site(folder, {"cat": 4, "dog": 5}, split="test")),
        near.connect(root / "east"),
    )
    near.run("rounds=0")
    assert sent(near, "rare", "histograms")[0].sum(1).tolist() == [0, 5]


def listed():
    """By query, the page's fields, each with whether the threshold covers it and it is masked."""
    sections = re.findall(r"^### .*\(`(\w+)`\)$([^#]*)", PAGE.read_text(), re.MULTILINE)
    row = re.compile(r"^\| `(\S+)` \|.*\| ?(yes)? \| ?(yes)? \|$", re.MULTILINE)
    return {
        kind: {
            name: (bool(threshold), bool(masked)) for name, masked, threshold in row.findall(text)
        }
        for kind, text in sections
    }


def test_the_page_lists_the_declared_fields():
    declared = {kind: query.fields for kind, query in QUERIES.items()}
    assert listed() == {
        kind: {
            each.name: (each.thresholded, each.combine is not Combine.EACH)
            for each in fields
            if each.only != "simulation"
        }
        for kind, fields in (declared | {"masks": (*MASKED_FIELDS, *PROTOCOL_FIELDS)}).items()
    }


def test_the_page_lists_all_that_is_sent(near, root, tmp_path):
    (
        near.connect(root / "east", registered=False),
        near.connect(write_site(tmp_path / "b", {"cat": 50})),
    )
    for number, method in enumerate(("fedproc", "scaffold", "moon", HEADLESS, "fedquad_plus")):
        near.output = tmp_path / f"run{number}"
        near.run(f"{QUICK} rounds=1 method={method} local.keep_optimizer=true")
    near.output = tmp_path / "compressed"
    near.run(f"{QUICK} rounds=1 transforms=[quantise]")
    near.output = tmp_path / "calibrated"
    near.run("rounds=0 eval.validation=0.5")
    replies = [reply for _, _, reply in near.traffic]
    for kind in QUERIES.keys() - {
        "local_layers",
        "describe",
        "alone",
        "personal",
        "own_head",
        "store",
        "confirm",
        "private",  # which has the next test
    }:
        of_kind = [reply for _, task, reply in near.computed if task.kind == kind]
        names = {key.removeprefix("update/") for r in of_kind for key in (*r.details, *r.tensors)}
        matching = [set(fnmatch.filter(names, pattern)) for pattern in listed()[kind]]
        assert all(matching) and set().union(*matching) == names, kind
        on_the_wire = [reply for _, task, reply in near.traffic if task.kind == kind]
        names = {key for r in on_the_wire for key in (*r.details, *r.tensors)}
        unmasked = [name for name, (_, masked) in listed()[kind].items() if not masked]
        assert all(
            any(fnmatch.fnmatch(n, p) for p in (*unmasked, *listed()["masks"])) for n in names
        )
    assert {each.numel() for each in sent(near, "b", "ticket")} == {1}
    words = repr([(reply.details, reply.error) for reply in replies])
    assert not re.search(rf"patient|hospital|east|/|\b{re.escape(socket.gethostname())}\b", words)


def test_the_page_lists_all_that_is_sent_under_an_epsilon(near, root, tmp_path, monkeypatch):
    monkeypatch.setattr("fedquad_flwr.federation.private.fixed_features.MOST_BLUR", 1e9)
    monkeypatch.setattr("fedquad_flwr.federation.private.training.MOST_CONFIDENCE_NOISE", 1e9)
    for name in ("east", "north"):
        files = sorted((root / name).rglob("*.png"))
        rows = [f"{file},{file.parent.name},{name}{row // 2}" for row, file in enumerate(files)]
        (table := tmp_path / f"{name}.csv").write_text("\n".join(["path,label,patient", *rows]))
        near.connect(root / name, data_path=str(table))
    runs = ["method=fedquad_plus privacy.unit=group", "method=triplet model.whiten=true"]
    for number, line in enumerate([*runs, "method=fedper privacy.unit=client local.epochs=1"]):
        near.output = tmp_path / f"run{number}"
        near.run(f"privacy.epsilon=3 rounds=1 {line}")
    replies = [reply for _, task, reply in near.computed if task.kind == "private"]
    names = {re.sub(r"/\d+/", "/*/", key) for r in replies for key in (*r.details, *r.tensors)}
    assert names == listed()["private"].keys()


def corrupt(folder):
    (write_site(folder, {"cat": 9}) / "train/cat/patient-3.png").write_bytes(b"no image")


def explode(*args):
    raise RuntimeError("cannot open hospital/patient-3.png")


@pytest.mark.parametrize("prepare", [lambda folder: None, Path.mkdir, corrupt])
def test_unreadable_data_is_not_named_and_not_replaced(near, root, tmp_path, caplog, prepare):
    prepare(tmp_path / "hospital")
    near.connect(root / "east"), near.connect(root / "west")
    near.connect(tmp_path / "hospital").name = "third"
    summary = near.run(f"rounds=0 data=custom data.path={root / 'north'}")
    assert summary["left_out"] == {"third": "its data cannot be read; the site's log says why"}
    assert summary["site_names"] == ["east", "west"]
    assert str(tmp_path / "hospital") in caplog.text


@pytest.mark.parametrize(
    "where", ["client.answers.train", "deployment.site.embed", "flower.records.decode_task"]
)
def test_an_errors_text_stays_at_the_site(near, root, monkeypatch, caplog, where):
    monkeypatch.setattr(f"fedquad_flwr.{where}", explode)
    with pytest.raises(FedQuadError) as raised:
        near.connect_all(root).run(QUICK)
    at_server = [each.getMessage() for each in caplog.records if not each.exc_info]
    assert re.search("RuntimeError; the site's log has|task is not one that", "".join(at_server))
    assert "patient" not in "".join([*at_server, str(raised.value)])
    assert "patient" in caplog.text or "decode_task" in where


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({}, "needs --node-config"),
        ({"partition-id": 0, "num-partitions": 3}, "needs --node-config"),
        ({"data-path": ""}, "data-path in its --node-config must be text"),
        ({"data-path": "x", "min_class_count": 20}, "'min-class-count' must be meant"),
        ({"data-path": "x", "min-class-count": "20"}, "must be a whole number"),
    ],
)
def test_a_wrong_node_config_is_refused(near, root, config, reason):
    near.connect_all(root).nodes["east"].config = config
    with pytest.raises(FedQuadError, match=f"'east': .*{reason}"):
        near.run("clients=3 data=digits")
