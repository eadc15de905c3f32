"""A site's process is killed in each phase of a secure sum."""

import os
from pathlib import Path

import pytest
from real_sites import Services, ends_well, missing_programs
from site_images import SITES, simulate_without, write_sites

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}"),
]

# Sites confirm only after a dropout, and it takes five to outlast a second one. A site deals in a
# message of its own only if it has missed the sum before.
DIE_AT = {"a": "reveal 1", "b": "train 2,deal 3", "c": "confirm 2", "d": "", "e": ""}
ARRIVED = {1: [0, 1, 2, 3, 4], 2: [0, 2, 3, 4], 3: [0, 2, 3, 4]}
OVERRIDES = "rounds=3 eval.every=0 server=momentum"


def test_the_model_is_that_of_the_sites_whose_update_arrived(tmp_path, monkeypatch, read_run):
    root = write_sites(tmp_path / "images", dict(zip(DIE_AT, [*SITES.values()] * 2, strict=False)))
    doomed = str(Path(__file__).with_name("doomed"))
    path = os.pathsep.join(filter(None, [doomed, os.environ.get("PYTHONPATH")]))
    with Services(tmp_path) as services:
        services.start_server()
        for name, steps in DIE_AT.items():
            services.add_site(name, root / name)
            services.connect(name, DIE_AT=steps, PYTHONPATH=path)
        for name in DIE_AT:
            services.supervisor.says(f"site {name!r} is connected")
        ends_well(services.train(f"{OVERRIDES} output=run"))
    deaths = sorted(mark.name for mark in tmp_path.glob("*/died *"))
    assert deaths == ["died confirm 2", "died deal 3", "died reveal 1", "died train 2"]
    run = read_run(tmp_path / "server/run")
    assert {line["round"]: line["clients"] for line in run.lines} == ARRIVED
    gone, overrides = {2: [1], 3: [1]}, f"{OVERRIDES} eval.untrained=false"
    assert run.model == simulate_without(gone, monkeypatch, root, tmp_path / "sim", overrides)
