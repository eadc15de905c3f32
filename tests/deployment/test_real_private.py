"""A private run on real processes, in which a site is killed after it has added its noise."""

import os
from pathlib import Path

import pytest
from real_sites import Services, ends_well, missing_programs
from site_images import SITES, write_sites
from test_private_sites import spent

from fedquad_flwr.deployment.site_file import set_key

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(missing_programs()), reason=f"needs {missing_programs()}"),
]


def test_no_site_pays_twice_and_none_past_its_total(tmp_path, read_run):
    root, doomed = write_sites(tmp_path / "images"), str(Path(__file__).with_name("doomed"))
    path = os.pathsep.join(filter(None, [doomed, os.environ.get("PYTHONPATH")]))
    with Services(tmp_path) as services:
        services.start_server()
        for name in SITES:
            set_key(services.add_site(name, root / name).folder / "site", "max-epsilon", 3)
            services.connect(name, DIE_AT="private 2" * (name == "west"), PYTHONPATH=path)
        for name in SITES:
            services.supervisor.says(f"site {name!r} is connected")
        ends_well(services.train("privacy.epsilon=3 rounds=3 output=run"))
        services.train("privacy.epsilon=1 rounds=3 output=more").says("has max-epsilon = 3")
        said = services.sites["east"].do("statement", "fedquad site statement site")
    run = read_run(tmp_path / "server/run")
    assert (tmp_path / "west/died private 2").exists() and run.lines[1]["clients"] == [0, 1]
    assert 2.98 < run.summary["privacy"]["epsilon"] <= 3
    assert spent(tmp_path / "east/site") == pytest.approx(
        run.summary["privacy"]["epsilon"], abs=1e-3
    )
    assert spent(tmp_path / "west/site") <= 3
    assert "By image, it has spent epsilon 3 in 1 run" in said
