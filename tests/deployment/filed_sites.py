"""Sites that read a site.toml, as those of `fedquad site` do, in this process."""

from pathlib import Path

from fedquad_flwr.config.compose import compose
from fedquad_flwr.deployment.site import Site
from fedquad_flwr.deployment.site_file import read_site_file, set_key, write_site_file
from fedquad_flwr.flower.records import decode_task, encode_config, encode_task
from fedquad_flwr.models.spec import ModelSpec
from fedquad_flwr.queries.messages import Task

SPEC = ModelSpec("cnn", 8, True, False, ("cat", "dog"), 12, 3, (128.0,) * 3, (64.0,) * 3)


def make_site(home, data, **keys):
    write_site_file(home, home.name, data)
    for key, value in keys.items():
        set_key(home, key.replace("_", "-"), value)
    return home


def connect_filed(near, root, monkeypatch, **keys):
    """Connects each site under `root`, and returns their folders by name."""
    monkeypatch.setattr(
        "fedquad_flwr.flower.client.read_node_config",
        lambda config: read_site_file(Path(config["output"])),
    )
    near.connect_all(root)
    return {data.name: make_site(near.home / data.name, data, **keys) for data in root.iterdir()}


def task_of(overrides="", kind="hello", details=None):
    cfg = compose(["data=custom", "data.path=.", "runtime.device=cpu", *overrides.split()])
    return Task(kind, cfg, clients=[0], details=details or {})


def ask(home, task):
    """The site's reply, to the task as it arrives through Flower's records."""
    content = encode_task(task, task.cfg)
    content["config"] = encode_config(task.cfg, None)
    return Site(read_site_file(home)).handle(decode_task(content))
