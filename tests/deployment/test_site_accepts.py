"""A site with a file refuses by name what the file doesn't list, and nothing of it runs."""

import copy
import re
import sys
from dataclasses import fields, is_dataclass
from typing import get_type_hints

import pytest
from filed_sites import SPEC, ask, connect_filed, make_site, task_of
from site_images import write_site

from fedquad_flwr.config.schema import Config
from fedquad_flwr.deployment.acceptance import check_task
from fedquad_flwr.deployment.masking import Masking
from fedquad_flwr.deployment.site_file import read_site_file, set_key
from fedquad_flwr.errors import FedQuadError

pytestmark = pytest.mark.usefixtures("no_page")

MARKING = """
from pathlib import Path
from fedquad_flwr.methods import CrossEntropy

Path(__file__).with_name("mark").touch()

class Part(CrossEntropy):
    pass
"""


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """The file that the module `marking` makes when it is imported."""
    (tmp_path / "marking.py").write_text(MARKING)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "mark"
    sys.modules.pop("marking", None)


@pytest.fixture
def home(tmp_path, root):
    return make_site(tmp_path / "east", root / "east")


@pytest.fixture(scope="module")
def usual():
    return task_of("method=fedavg")


def changed(task, key, value, kind="hello"):
    """Sets a dotted key of a copy of the task, past the checks that our own server makes."""
    task = copy.deepcopy(task)
    task.kind, task.spec = kind, copy.copy(SPEC)
    *parents, last = key.split(".")
    place = task
    for parent in parents:
        place = place[parent] if isinstance(place, dict) else getattr(place, parent)
    (place if isinstance(place, dict) else vars(place))[last] = value
    return task


@pytest.mark.parametrize("kind", ["hello", "train", "score"])
@pytest.mark.parametrize(
    ("key", "value", "listing"),
    [
        ("cfg.method.terms.other", {"type": "marking.Part"}, "plugins"),
        ("cfg.method.terms.other", {"type": "SupCon", "of": [{"x": "marking.Part"}]}, "plugins"),
        ("cfg.aggregator", "marking.Part", "plugins"),
        ("cfg.aggregator_settings", {"marking.Part": 1}, "plugins"),
        ("cfg.transforms", ["top_k", "marking.Part"], "plugins"),
        ("cfg.transform_settings", {"inner": "marking.Part"}, "plugins"),
        ("cfg.model.backbone", "marking.Part", "backbones"),
        ("spec.backbone", "marking.Part", "backbones"),
    ],
)
def test_another_module_is_refused_and_never_imported(home, usual, mark, key, value, listing, kind):
    reply = ask(home, changed(usual, key, value, kind))
    assert reply.error.endswith(f'site.toml: {listing} = ["marking.Part"]')
    assert not (reply.details or reply.tensors or mark.exists())


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("cfg.aggregator", "fedquad_flwr.flower.launch.os.system"),
        ("cfg.aggregator", "fedquad_flwr_plus.Part"),
        ("cfg.aggregator", "our.Part2"),
        ("cfg.aggregator", "our.Part\n"),
        ("cfg.transform_settings.file", "/etc/passwd"),
        ("cfg.transform_settings.url", "https://example.org/weights"),
        ("spec.backbone", "timm/resnet18.a2_in1k"),
        ("spec.backbone", "timm/resnet18"),
        ("spec.backbone", "timm/hf-hub:someone/model"),
        ("spec.backbone", "our.Part"),
    ],
)
def test_a_name_must_be_listed_whole(home, usual, key, name):
    set_key(home, "plugins", ["our.Part"])
    assert f"={name!r}" in ask(home, changed(usual, key, name)).error


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("cfg.method.sampler", "marking.Part", "method.sampler must be one of"),
        ("cfg.aggregator", ["marking.Part"], "does not accept aggregator"),
        ("details.poisoned", [0], "only for a simulation"),
        ("cfg.data.test_fraction", 0.95, "data.test_fraction=0.95 leaves it too few"),
        ("cfg.eval.validation", 0.95, "eval.validation=0.95 leaves it too few"),
        ("cfg.runtime.threads", 1024, "runtime.threads=1024"),
        ("cfg.transforms", ["top_k"] * 99, "at most 16"),
        ("spec.size", 100_000, "data.size must be"),
        ("spec.embedding", 10**9, "embedding must be"),
        ("spec.classes", ("cat", "dog") * 9000, "number of classes must be"),
    ],
)
def test_settings_that_expose_or_exhaust_it_are_refused(home, usual, key, value, reason):
    assert reason in ask(home, changed(usual, key, value)).error


def test_it_accepts_all_that_we_ship(home, request):
    for method in (request.config.rootpath / "conf/method").glob("*.yaml"):
        check_task(task_of(f"method={method.stem}"), read_site_file(home))
    usual = "aggregator=median transforms=[top_k,quantise] model.backbone=timm/resnet50.a1_in1k"
    assert ask(home, task_of(usual)).details["classes"] == ["cat", "dog"]


def test_the_server_sees_the_line_to_add_and_then_it_runs(near, root, mark, monkeypatch):
    homes = connect_filed(near, root, monkeypatch)
    overrides = "clients=3 rounds=1 local.epochs=1 +method.terms.other.type=marking.Part"
    with pytest.raises(FedQuadError, match="only 0 of 3 sites can join") as raised:
        near.run(overrides)
    assert {task.kind for _, task, _ in near.traffic} == {"hello"}
    line = re.search(r"site.toml: (plugins = .*?\])", str(raised.value))[1]
    for home in homes.values():
        with (home / "site.toml").open("a") as file:
            file.write(line)
    near.output = near.home / "second"
    near.run(overrides)
    assert mark.exists() and (homes["east"] / "outputs/second/model.safetensors").exists()


def test_its_file_outranks_a_stored_run(near, root, mark, monkeypatch, caplog):
    """The run began while every site allowed its plug-in, and a sum of two."""
    homes = connect_filed(near, root, monkeypatch, plugins=["marking.Part"])
    near.run("clients=3 rounds=1 local.epochs=1 +method.terms.other.type=marking.Part")
    set_key(homes["east"], "plugins", [])
    near.traffic.clear()
    near.resume("rounds=2")
    assert [len(line["clients"]) for line in near.lines()] == [3, 2]
    from_east = [reply for node, _, reply in near.traffic if node.name == "east"]
    assert from_east and all("does not accept" in reply.error for reply in from_east)

    set_key(homes["north"], "fewest-sites", 3)
    with pytest.raises(FedQuadError, match="round 3: 1 of 3 clients delivered"):
        near.resume("rounds=3")
    assert "'north' is left out: it takes part only in sums of 3 sites or more" in caplog.text


def test_single_updates_need_every_sites_file(near, root, monkeypatch):
    homes = connect_filed(near, root, monkeypatch, single_updates=True)
    set_key(homes["north"], "single-updates", False)
    with pytest.raises(FedQuadError, match=r"aggregator=median .*'north'.*single-updates = true"):
        near.run("clients=3 aggregator=median")
    assert "train" not in {task.kind for _, task, _ in near.traffic}


def test_a_server_that_asks_for_no_sum_gets_no_update(home, usual):
    reply = ask(home, changed(usual, "round", 1, "train"))
    assert "single-updates = true" in reply.error and not reply.tensors


def write_manifest(folder):
    """The folders are named for people, and only the table has the classes."""
    write_site(folder, {"cat": 10, "dog": 10})
    rows = ["path,label,ward"]
    for kind, person in (("cat", "part Smith"), ("dog", "part Jones")):
        files = sorted((folder / "train" / kind).rename(folder / person).iterdir())
        rows += [f"{person}/{file.name},{kind},ward of {person}" for file in files]
    (folder / "train").rmdir()
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


@pytest.mark.parametrize("column", ["label=ward", "label=absent", "group=label", "group=none"])
def test_the_server_chooses_no_column(tmp_path, column):
    home = make_site(tmp_path / "site", write_manifest(tmp_path / "images"))
    role, name = column.split("=")
    reply = ask(home, task_of(f"data.columns.{column}"))
    assert reply.error.endswith(f'site.toml: {role}-column = "{name}"') and not reply.details


def test_its_own_column_outranks_the_servers(tmp_path, home):
    own = make_site(tmp_path / "site", write_manifest(tmp_path / "images"), label_column="label")
    for site in (own, home):  # the second has class folders, and so no columns at all
        assert ask(site, task_of("data.columns.label=ward")).details["classes"] == ["cat", "dog"]


def test_older_rules_cannot_turn_folders_into_classes(tmp_path, home):
    site = make_site(tmp_path / "site", write_manifest(tmp_path / "images"))
    assert ask(site, task_of()).details["classes"] == ["cat", "dog"]
    assert "data.rules=1" in ask(site, task_of("data.rules=1")).error
    assert ask(home, task_of("data.rules=1")).details["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("kind", ["train", "whiten", "read_out"])
def test_the_server_cannot_exhaust_its_memory(home, usual, kind, monkeypatch):
    monkeypatch.setattr(Masking, "protect", lambda _, task, threshold, answer: answer(threshold))
    set_key(home, "memory", 1)
    task = changed(usual, "spec.size", 256, kind)
    assert re.search("needs about .* GB.*memory.* in its site.toml", ask(home, task).error)


def test_the_server_cannot_fill_its_disk(home, tmp_path, monkeypatch):
    """Its 25 images take 0.3 MB at a size of 64, and 1.2 MB at 128."""
    monkeypatch.setenv("FEDQUAD_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr("fedquad_flwr.deployment.acceptance.GB", 10**6)
    set_key(home, "disk", 1)
    assert not ask(home, task_of("data.size=64")).error
    assert "raise `disk` in its site.toml" in ask(home, task_of("data.size=128")).error
    assert sum(file.stat().st_size for file in cache.rglob("*") if file.is_file()) < 400_000

    (home / "outputs").mkdir(exist_ok=True)
    (home / "outputs/model.safetensors").write_bytes(bytes(800_000))
    assert "more than 1 GB" in ask(home, task_of("data.size=64")).error
    set_key(home, "disk", 3)
    assert not ask(home, task_of("data.size=128")).error


def test_the_server_cannot_have_the_other_sites_add_nothing(tmp_path, root):
    site, task = make_site(tmp_path / "site", root / "west"), task_of("privacy.min_class_count=9")
    assert ask(site, task).error.endswith("site.toml: min-class-count = 9")
    set_key(site, "min-class-count", 9)
    assert ask(site, task).details["min_class_count"] == 9
    assert "images at most" in ask(site, task_of(details={"planned": 10**15})).error
    assert ask(site, task_of(details={"tested": True})).details["train_images"] == 28


def texts(section, prefix=""):
    for each in fields(section):
        if is_dataclass(each.type):
            yield from texts(each.type, f"{prefix}{each.name}.")
        elif re.search(r"\b(str|Any)\b", str(get_type_hints(section)[each.name])):
            rules = getattr(each.type, "__metadata__", ())
            if not any(getattr(rule, "wording", "").startswith("one of") for rule in rules):
                yield prefix + each.name


def test_every_setting_that_holds_free_text_has_been_reviewed():
    """A new one could name a module, a file or a column. See to it in acceptance.py or host.py."""
    refused_by_name = {
        "method", "model.backbone", "aggregator", "aggregator_settings", "transforms",
        "transform_settings", "data.columns.path", "data.columns.label", "data.columns.site",
        "data.columns.split", "data.columns.group",
    }  # fmt: skip
    never_read_at_a_site = {
        "data.name", "data.path", "data.cache", "data.images", "partition.path", "output", "resume",
        "eval.positive_class", "eval.scores", "runtime.ray_address", "model.init", "model.weights",
    }  # fmt: skip
    only_hashed_or_compared = {"model.init_id", "data.test_sites"}
    assert set(texts(Config)) == refused_by_name | never_read_at_a_site | only_hashed_or_compared
    assert set(texts(type(SPEC))) == {
        "backbone", "classes", "readout", "local_layers", "frozen_layers", "target", "weights",
        "unit",  # which is only written into the model file
    }  # fmt: skip
