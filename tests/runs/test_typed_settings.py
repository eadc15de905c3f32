"""What is typed wins, and nothing that is typed is ignored."""

import logging
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import Field

from fedquad_flwr import methods
from fedquad_flwr.cli import main
from fedquad_flwr.config.compose import command_line, compose
from fedquad_flwr.errors import FedQuadError


@dataclass
class Own(methods.Term):
    steps: Annotated[int, Field(gt=0)] = 1


OWN = f"+method.terms.own.type={__name__}.Own +method.terms.own"


@pytest.mark.parametrize("server", ["average", "momentum", "adam"])
def test_a_typed_server_is_the_same_under_any_method(server):
    typed = f"server={server}"
    assert compose(["method=fedquad_plus", typed]).server == compose([typed]).server
    assert compose(["method=fedquad_plus"]).server.momentum == 0.7


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("method.terms.quadruplet.distance=sqaured", "quadruplet.distance"),
        ("method.terms.quadruplet.m1=-1", "quadruplet.m1"),
        ("+method.terms.quadruplet.m3=1", "m3"),
        (f"{OWN}.steps=0", "own.steps"),
        (f"{OWN}.steps=1.5", "own.steps"),
        ("+method.typo=1", "method.typo"),
        ("method.m1=2 method.terms.quadruplet.m1=3", "method.m1"),
        ("method.name=fedavg", "method=fedavg"),
        ("method=fedavg method.mining=hard", "method.mining"),
        ("server=momentum server.tau=0.1", "server.tau"),
        ("partition.path=split.npz", "partition=saved"),
        ("-m partition=iid,classes partition.alpha=0.1", "partition.alpha"),
        ("hydra.run.dir=here", "output"),
        ("model.backbone=resnet81", "model.backbone"),
        ("model.backbone=timm/resnet81", "timm"),
        ("model.backbone=timm/resnet18.a1", "timm"),
        ("-m seed=range(1000000000) rounds=1,2", "at most 1,000"),
        ("data=custom data.path=a\x1b[2Jb", r"a\x1b[2Jb"),
    ],
)
def test_it_is_refused_before_ray_starts(overrides, named, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedquad_flwr.cli.train.simulate", lambda runs: pytest.fail("it started"))
    assert main(["train", *overrides.split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert named in line and not list(tmp_path.iterdir())


def test_a_sweep_gives_a_setting_to_the_runs_that_read_it():
    jobs = command_line(["-m", "server=average,momentum", "server.momentum=0.5", "method.m1=1,2"])
    assert [job.cfg.server.momentum for job in jobs] == [0, 0, 0.5, 0.5]
    assert jobs[3].cfg == compose(["server=momentum", "server.momentum=0.5", "method.m1=2"])


def test_the_terms_that_draw_partners_are_known_by_name():
    from fedquad_flwr.config.unused import TERMS_WITH_PARTNERS

    drawing = {name for name, kind in vars(methods).items() if getattr(kind, "partners", 0)}
    assert drawing == set(TERMS_WITH_PARTNERS)


def test_resuming_ignores_no_override(drive):
    run = drive("rounds=1")
    for typed in (
        "method.terms.quadruplet.m1=3",
        "~method.terms.quadruplet",
        "+variant=table6_m2_1",
    ):
        with pytest.raises(FedQuadError, match="cannot change on resume"):
            drive(f"resume={run.path}", "rounds=2", typed)


def test_escape_codes_in_the_log_are_spelled_out(capsys):
    main(["train", "rounds=-1"])
    logging.getLogger("fedquad_flwr.data").info("class %s", "猫\x1b]0;title\x07\r\x9b")
    assert capsys.readouterr().err.endswith("class 猫\\x1b]0;title\\x07\\r\\x9b\n")
