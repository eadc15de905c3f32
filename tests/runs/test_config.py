import re
import subprocess
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import fedquad_flwr
from fedquad_flwr.cli import main
from fedquad_flwr.config.compose import CONF, command_line, compose, split_overrides
from fedquad_flwr.config.keys import dotted, flat
from fedquad_flwr.config.schema import GROUPS, Config
from fedquad_flwr.report.paper import cells

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())


def test_the_defaults_are_the_papers_and_the_schemas():
    cfg = compose(["data=cifar10"])
    assert replace(cfg, method=Config().method, data=Config().data) == Config()
    assert (cfg.rounds, cfg.local.epochs, cfg.local.batch_size, cfg.local.lr) == (20, 5, 128, 1e-3)
    assert [cfg.method[key] for key in ("beta", "m1", "m2")] == [0.5, 1.0, 0.5]


@pytest.mark.parametrize(("data", "mu"), [("cifar10", 5), ("cifar100", 1)])
def test_moons_weight_follows_the_data(data, mu):
    assert compose(["method=moon", f"data={data}"]).method["terms"]["contrast"]["weight"] == mu


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("round=3", "'round'"),
        ("local.epoch=3", "local.epoch"),
        ("+local.epoch=3", "local.epoch"),
        ("method=fedquod", "fedquod"),
        ("method.mu=1", "method.mu"),
        ("method.beta=-1", "method.beta"),
        ("method.m1=wide", "method.m1"),
        ("method.sampler=online", "method.sampler"),
        ("participation=0", "participation"),
        ("participation=1.5", "participation"),
        ("partition.alpha=nan", "partition.alpha"),
        ("clients=2000000", "clients"),
        ("data.size=2", "data.size"),
        ("data.range=[9,1]", "data.range"),
        ("partition=saved", "partition.path"),
        ("rounds=2.5", "rounds"),
        ("eval.patience=2", "eval.validation"),
        ("seed=0,1", "-m"),
        ("rounds", "KEY=VALUE"),
        ("data.path=.", "data=custom"),
        ("data=custom data.path=imgaes", "imgaes does not exist"),
    ],
)
def test_a_mistake_gets_one_line_and_starts_nothing(override, named, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedquad_flwr.cli.train.simulate", lambda runs: pytest.fail("it started"))
    assert main(["train", *override.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert named in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["my scans (2026)", "胸部", "St Mary's", "skew/seed=0", "007"])
def test_a_path_needs_no_quotes_for_hydra(name):
    assert compose([f"data.path=/{name}"]).data.path == f"/{name}"


def test_the_recipe_whitens_only_what_it_can():
    others = ([], ["model.frozen=true"], ["model.backbone=resnet18"])
    whitens = [compose(["method=fedquad_plus", *each]).model.whiten for each in others]
    assert whitens == [True, False, False]


def test_help_and_mistakes_import_neither_torch_nor_ray():
    code = (
        "import sys; from fedquad_flwr.cli import main; main(['train', 'rounds=-1']);"
        "main(['train', '--cfg', 'job']); assert not {'torch', 'ray', 'flwr'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_a_timm_backbone_is_not_imported_before_ray_starts(tmp_path):
    pytest.importorskip("timm")
    code = (
        "import sys; from fedquad_flwr.cli import main, train;"
        "train.simulate = lambda runs: ['finished'] * len(runs);"
        "names = 'timm/resnet18,timm/resnet18.a1_in1k,timm/vit_tiny_patch16_224';"
        "assert main(['train', '-m', 'model.backbone=' + names]) == 0;"
        "assert not {'torch', 'timm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_help_explains_every_setting_with_its_value(capsys):
    with pytest.raises(SystemExit):
        main(["train", "method=moon", "local.lr=0.5", "data.path='/a$b'", "--help"])
    rows = dict(re.findall(r"^([\w.]+)=(.*)", capsys.readouterr().out, re.MULTILINE))
    cfg = compose(["method=moon"])
    assert rows.keys() == flat(cfg).keys()
    assert [key for key, row in rows.items() if " " not in row and ".terms." not in key] == []
    values = [rows[key].split()[0] for key in ("local.lr", "local.epochs", "data.path", "clients")]
    assert values == ["0.5", "5", "/a$b", "null"] and "adam, sgd" in rows["local.optimizer"]


def test_no_file_repeats_a_default():
    defaults = flat(Config())
    for path in (path for group in GROUPS for path in (CONF / group).iterdir()):
        written = yaml.safe_load(path.read_text())
        if "@package _global_" not in path.read_text():
            written = {path.parent.name: written}
        repeated = {
            key for key, value in dotted(written).items() if defaults.get(key, ...) == value
        }
        assert repeated <= {f"{path.parent.name}.name"}, path


def test_one_string_of_overrides_splits_outside_quotes():
    assert split_overrides(" a=1  b='x y' c=[1,2] ") == ["a=1", "b='x y'", "c=[1,2]"]


def test_flowers_uv_has_nothing_to_install():
    project = PROJECT["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    names = {re.split(r"[^\w-]", each)[0] for group in groups for each in group}
    assert names - {"fedquad"} == set(PROJECT["tool"]["uv"]["exclude-dependencies"])
    assert project["version"] == fedquad_flwr.__version__


def test_the_core_imports_with_torch_and_numpy_alone():
    absent = "flwr ray hydra omegaconf yaml sklearn PIL safetensors torchvision scipy matplotlib"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent.split()} + ['rich', 'filelock']));"
        "import fedquad_flwr.federation.in_process, benchmarks.cuda"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("table", "narrowed", "count"),
    [
        (1, [], 12),
        (3, ["seed=0", "clients=50"], 18),
        (5, ["seed=0", "data=cifar10", "clients=2000"], 12),
        (6, [], 7),
    ],
)
def test_each_run_of_a_named_sweep_is_another_cell_of_the_papers_table(table, narrowed, count):
    runs = [flat(job.cfg) for job in command_line([f"experiment=table{table}", *narrowed])]
    wanted = [cell for cell in cells() if cell.table == table]
    found = [cell for run in runs for cell in wanted if cell.settings.items() <= run.items()]
    assert len(found) == len(set(found)) == count
