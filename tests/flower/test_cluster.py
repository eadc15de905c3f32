"""A simulation on two Ray nodes, started here. Each declares a GPU that it doesn't have."""

import os
import shutil
import subprocess
import sys
import tempfile

import pytest

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.flower import cluster

GPUS_OF_WORKERS = """
import os, sys, ray
from fedquad_flwr.flower.cluster import start_ray
from fedquad_flwr.flower.actors import Needs, ActorPool
start_ray(sys.argv[1], {})
pool = ActorPool(Needs(sys.argv[1], gpus=True, clients=100), {"num_cpus": 2, "num_gpus": 0})
where = lambda: (ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"])
places = ray.get([actor.call.remote(where) for actor in pool._actors])
print("places", len(set(places)), sorted(gpu for _, gpu in places))
"""


def test_a_start_that_times_out_says_what_to_do(monkeypatch):
    def init(*_, **__):
        raise Exception("The current node timed out during startup. This could happen because")

    monkeypatch.setattr(cluster.ray, "init", init)
    with pytest.raises(FedQuadError, match="busy machine: try again"):
        cluster._start_here({})


def test_two_ray_nodes(tmp_path, command, read_run, drive, quick, free_port, offspring):
    hidden = tmp_path / "hidden"
    hidden.mkdir()
    # The second node gets a mount namespace, in which that folder is empty.
    blind = ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs none {hidden} && exec "$@"', "sh"]
    if not shutil.which("unshare") or command(*blind, "true")[0]:
        pytest.skip("needs mount namespaces")
    port, scratch = free_port(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    address = f"127.0.0.1:{port}"
    node = ["ray", "start", "--block", "--num-cpus=1", "--disable-usage-stats"]
    head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={scratch.name}"]
    for words in (
        [*node, *head, "--num-gpus=1"],
        [*blind, *node, f"--address={address}", "--num-gpus=2"],
    ):
        started = subprocess.Popen(
            words, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONUNBUFFERED": "1"}
        )
        assert any("--block" in line for line in started.stdout)

    settings = [*quick, "participation=0.2", "method=moon"]
    join = f"runtime.ray_address='{address}'"
    code, log = command(
        "fedquad",
        "train",
        *settings,
        join,
        f"data.cache={tmp_path}/shared",
        "output=a",
        cwd=tmp_path,
    )
    assert code == 0, log
    assert read_run(tmp_path / "a").model == drive(*settings).model

    code, log = command("fedquad", "train", *settings, join, f"data.cache={hidden}", cwd=tmp_path)
    assert code == 1 and "cannot see the data" in log and "data.cache" in log

    log = command(sys.executable, "-c", GPUS_OF_WORKERS, address)[1]
    assert "places 3 ['0', '0', '1']" in log
