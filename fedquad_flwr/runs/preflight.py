"""Mistakes that take more than the settings to see, refused before Ray starts.

PyTorch is imported only where a check needs it, since it otherwise loads while Ray starts.
"""

import re
from importlib.util import find_spec
from pathlib import Path

from fedquad_flwr.config.compose import CONF, typed_groups, typed_settings
from fedquad_flwr.config.schema import GROUPS, Config, Job
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.models.spec import names_a_class
from fedquad_flwr.runs.loggers import check_installed


def preflight(job: Job) -> None:
    cfg = job.cfg
    check_installed(cfg)
    if cfg.resume:
        return
    if not _has_our_terms(job):
        from fedquad_flwr.methods.build import check_terms

        check_terms(cfg.method)
    if cfg.aggregator != "mean" or cfg.aggregator_settings:
        from fedquad_flwr.federation.aggregators import build_aggregator

        build_aggregator(cfg)
    if cfg.transforms or cfg.transform_settings:
        from fedquad_flwr.client.transforms import build_transforms

        build_transforms(cfg)
    if cfg.model.backbone.startswith("timm/") and not _in_timms_source(cfg.model.backbone):
        from fedquad_flwr.models.backbones import pretrained_normalisation

        pretrained_normalisation(cfg.model.backbone, 3)  # which looks the name up
    if names_a_class(cfg.model.backbone) or "parameters" in cfg.method:
        _check_network(cfg)


def _check_network(cfg: Config) -> None:
    """Where the images' shape is left to the data, `model_spec` does the rest once it is known."""
    from fedquad_flwr.federation.model import model_spec
    from fedquad_flwr.models.own_backbone import own_class

    name, size, channels = cfg.model.backbone, cfg.data.size, cfg.data.channels
    if name.startswith("__main__."):
        raise FedQuadError(f"Ray's workers can't import {name}: move it into a module of its own")
    if names_a_class(name):
        own_class(name)
    if size and channels:
        model_spec(cfg, ("a", "b"), size, channels, None, None)


def _in_timms_source(backbone: str) -> bool:
    """Whether timm lists the model. Its files are read in far less time than it is imported."""
    if not (spec := find_spec("timm")):
        return False
    listed = re.compile(rf"""['"]{re.escape(backbone.removeprefix("timm/"))}(\.[\w-]+)?['"]:""")
    sources = Path(str(spec.origin)).parent.glob("models/*.py")
    return any(listed.search(path.read_text("utf-8")) for path in sources)


def _has_our_terms(job: Job) -> bool:
    """Whether they are as a file of ours gives them, from keys that `Config.check` has seen."""
    options = {f"{path.parent.name}={path.stem}" for path in CONF.glob("*/*.yaml")}
    chosen = {each.lstrip("+") for each in job.overrides if typed_groups([each]).difference(GROUPS)}
    return chosen | {f"method={job.cfg.method['name']}"} <= options and not any(
        key.startswith("method.terms") for key in typed_settings(job.overrides)
    )
