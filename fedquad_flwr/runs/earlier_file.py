"""`model.init`: the settings that follow the earlier model, and the run's own copy of its file."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedquad_flwr.config.compose import typed_settings
from fedquad_flwr.config.keys import flat, with_values
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.errors import CannotResume, FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.models.spec import ModelSpec, names_a_class
from fedquad_flwr.runs.folder import INIT, RunFolder, model_path

if TYPE_CHECKING:
    from fedquad_flwr.federation.earlier import EarlierModel

# The earlier weights mean nothing under another value of these.
_FIXED = ("model.backbone", "model.embedding", "model.unit_length", "data.channels", "model.whiten")


def with_earlier_model(job: Job) -> Config:
    """The job's settings, with each that nobody chose taken from the earlier model."""
    if not job.cfg.model.init:
        return job.cfg
    from fedquad_flwr.runs.model_file import read_weights  # loads PyTorch

    spec, _ = read_weights(earlier_path(job.cfg))
    asked, defaults, typed = flat(job.cfg), flat(Config()), typed_settings(job.overrides)
    # A method's file chooses its network too. A data set's file only gives its own shape, and
    # fedquad_plus whitens only for want of a better start.
    chosen = typed | {
        key for key in asked if key.startswith("model.") and asked[key] != defaults[key]
    } - {"model.whiten"}
    values = _settings_of(spec)
    if spec.own_backbone:  # a file never chooses what is imported, and the class may have moved
        if not names_a_class(asked["model.backbone"]):
            raise FedQuadError(
                f"model.init needs the class {spec.backbone}, and a model file can't make FedQuad "
                f"import code. If you trust it, add model.backbone={spec.backbone}"
            )
        del values["model.backbone"]
    if asked["data.rules"] == 1:
        del values["data.range"]
    elif any(replace(job.cfg.data, rules=1).conflicts()):  # it asks for what those rules lack
        del values["data.rules"]
    for key in chosen.intersection(_FIXED, values):
        if asked[key] not in (None, values[key]):
            why = f"whose model has {key}={values[key]}"
            why = "whose first layer it would replace" if key == "model.whiten" else why
            raise FedQuadError(f"{key}={asked[key]} conflicts with model.init, {why}")
    cfg = with_values(
        job.cfg, {key: x for key, x in values.items() if key not in chosen or asked[key] is None}
    )
    cfg.check()
    return cfg


def earlier_path(cfg: Config) -> Path:
    """The model file that `model.init` names."""
    try:
        return model_path(str(cfg.model.init))
    except FedQuadError as error:
        raise FedQuadError(f"model.init: {error}") from error


def keep_copy(cfg: Config, folder: RunFolder) -> None:
    """A run reads the earlier model from its own folder, so it can resume without the original."""
    if cfg.model.init:
        write_atomically(folder.path / INIT, earlier_path(cfg).read_bytes())


def read_copy(folder: RunFolder) -> tuple["EarlierModel", str]:
    """The earlier model, and its `model_id`."""
    from fedquad_flwr.federation.earlier import EarlierModel
    from fedquad_flwr.runs.model_file import read_weights

    path = folder.path / INIT
    if not path.is_file() or folder.summary().get("init_id", found := model_id(path)) != found:
        raise CannotResume(
            f"{path} is missing or damaged: put a copy of the model that this run began with there"
        )
    return EarlierModel(*read_weights(path)), found


def began_with(folder: RunFolder, cfg: Config) -> bool:
    """Whether a stored run's earlier model is the one that `model.init` names now."""
    stored = folder.summary().get("init_id") or (folder.has(INIT) and model_id(folder.path / INIT))
    return stored == model_id(earlier_path(cfg))


def model_id(path: Path) -> str:
    """What a run knows its earlier model by, since a path may come to hold another."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _settings_of(spec: ModelSpec) -> dict[str, Any]:
    values: dict[str, Any] = {
        "model.backbone": spec.backbone,
        "model.frozen": spec.has_frozen_part,
        "model.tuned_blocks": spec.tuned_blocks,
        "model.unit_length": spec.unit_length,
        "model.readout": spec.readout,
        "model.whiten": False,
        "data.size": spec.size,
        "data.channels": spec.channels,
        "data.range": list(spec.range) if spec.range else None,
        "data.rules": 1 if spec.range is None else 2,
    }
    # A solved embedding has a width of its own, and training begins a new one.
    return values | ({} if spec.solved_embedding else {"model.embedding": spec.embedding})
