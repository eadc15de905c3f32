"""`model.init`: the settings that follow the earlier model, and the run's own copy of its file."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedquad_flwr.config.compose import typed_settings
from fedquad_flwr.config.keys import flat, with_values
from fedquad_flwr.config.private import FIXED, form_of
from fedquad_flwr.config.schema import Config, Job
from fedquad_flwr.data.splits.history import NOT_PUBLIC, History
from fedquad_flwr.errors import CannotResume, FedQuadError
from fedquad_flwr.files import write_atomically
from fedquad_flwr.models.spec import ModelSpec, names_a_class
from fedquad_flwr.runs.folder import (
    CONFIG,
    HISTORY,
    INIT,
    INIT_HISTORY,
    MODEL,
    RunFolder,
    model_path,
)

if TYPE_CHECKING:
    from fedquad_flwr.federation.earlier import EarlierModel

log = logging.getLogger(__name__)

# The earlier weights mean nothing under another value of these.
_FIXED = ("model.backbone", "model.embedding", "model.unit_length", "data.channels", "model.whiten")
_TUNING_LR = 0.00005  # as fedquad_pretrained has for tuned blocks


def with_earlier_model(job: Job) -> Config:
    """The job's settings, with each that nobody chose taken from the earlier model."""
    if not job.cfg.model.init:
        return with_values(job.cfg, {"model.init_id": None})
    from fedquad_flwr.runs.model_file import model_id, read_weights  # loads PyTorch

    spec, _ = read_weights(path := earlier_path(job.cfg))
    asked, defaults, typed = flat(job.cfg), flat(Config()), typed_settings(job.overrides)
    # A method's file chooses its network too. A data set's file only gives its own shape, and
    # fedquad_plus whitens only for want of a better start.
    chosen = typed | {
        key for key in asked if key.startswith("model.") and asked[key] != defaults[key]
    } - {"model.whiten"}
    values = _settings_of(spec)
    if form := form_of(job.cfg):  # whose other settings are chosen already
        _check_counts_as_public(job.cfg, spec, typed)
        chosen |= {"model.readout"} | ({"model.tuned_blocks"} if form == FIXED else set())
    if spec.own_backbone:  # a file never chooses what is imported, and the class may have moved
        if not names_a_class(asked["model.backbone"]):
            raise FedQuadError(
                f"model.init needs the class {spec.backbone}, and a model file can't make FedQuad "
                f"import code. If you trust it, add model.backbone={spec.backbone}"
            )
        del values["model.backbone"]
    if spec.tuned_blocks and "model.tuned_blocks" not in chosen:  # the method's file can't know
        values["local.lr"] = min(asked["local.lr"], _TUNING_LR)
    if asked["data.rules"] == 1:
        del values["data.range"]
    elif any(replace(job.cfg.data, rules=1).conflicts()):  # it asks for what those rules lack
        del values["data.rules"]
    if spec.range and spec.windows and "data.range" not in typed:
        values["data.windows"] = True  # which a range would otherwise turn off
    for key in chosen.intersection(_FIXED, values):
        if asked[key] not in (None, values[key]):
            why = f"whose model has {key}={values[key]}"
            why = "whose first layer it would replace" if key == "model.whiten" else why
            raise FedQuadError(f"{key}={asked[key]} conflicts with model.init, {why}")
    cfg = with_values(
        job.cfg, {key: x for key, x in values.items() if key not in chosen or asked[key] is None}
    )
    cfg.model.init_id = model_id(path.read_bytes())
    cfg.check()
    _warn_unless_recognised(cfg, spec)
    return cfg


def earlier_path(cfg: Config) -> Path:
    """The model file that `model.init` names."""
    try:
        return model_path(str(cfg.model.init))
    except FedQuadError as error:
        raise FedQuadError(f"model.init: {error}") from error


def earlier_history(cfg: Config) -> History | None:
    """That of the model which `model.init` names now, if it lies in a simulation's folder."""
    if not cfg.model.init or (path := earlier_path(cfg)).name != MODEL:
        return None
    return History.read(path.with_name(HISTORY))


def keep_copy(cfg: Config, folder: RunFolder) -> None:
    """A run reads the earlier model from its own folder, so it can resume without the original."""
    if cfg.model.init:
        write_atomically(folder.path / INIT, earlier_path(cfg).read_bytes())
    if history := earlier_history(cfg):
        write_atomically(folder.path / INIT_HISTORY, history.content())
    else:  # a run that failed here before its first round may have left one
        (folder.path / INIT_HISTORY).unlink(missing_ok=True)


def read_copy(cfg: Config, folder: RunFolder) -> "EarlierModel":
    from fedquad_flwr.federation.earlier import EarlierModel
    from fedquad_flwr.runs.model_file import model_id, read_weights

    path = folder.path / INIT
    if not path.is_file() or cfg.model.init_id not in (None, model_id(path.read_bytes())):
        raise CannotResume(
            f"{path} is missing or damaged: put a copy of the model that this run began with there"
        )
    return EarlierModel(*read_weights(path))


def _check_counts_as_public(cfg: Config, spec: ModelSpec, typed: set[str]) -> None:
    """Under an epsilon. A history that knows the images is checked once they are read."""
    folder = RunFolder(str(earlier_path(cfg).parent))
    if cfg.data.name != "custom":
        same = folder.has(CONFIG) and folder.config().data.name == cfg.data.name
    else:  # at another size or range, the history would know none of them
        changed = "data.size" in typed and cfg.data.size != spec.size
        same = (
            (changed or bool(spec.range))
            and folder.has(CONFIG)
            and folder.config().data.path == cfg.data.path
        )
    if same:
        raise FedQuadError(NOT_PUBLIC)
    log.warning("privacy.epsilon doesn't cover whatever the model of model.init has learnt")


def _warn_unless_recognised(cfg: Config, spec: ModelSpec) -> None:
    """A history knows images by their decoded pixels. Real sites each keep their own."""
    if cfg.data.name != "custom":  # a published data set has one split
        return
    if cfg.data.size != spec.size or (spec.range and tuple(cfg.data.range or ()) != spec.range):
        why = "they are now decoded at another size or range"
    elif cfg.data.path and not earlier_history(cfg):
        why = f"no {HISTORY} lies beside it"
    else:
        return
    log.warning(
        "The images that trained the model of model.init can't be recognised, since %s. If this "
        "run tests on any of them, its scores are too high: give a test split of other images", why
    )  # fmt: skip


def _settings_of(spec: ModelSpec) -> dict[str, Any]:
    values: dict[str, Any] = {
        "model.backbone": spec.backbone,
        "model.frozen": spec.has_frozen_part,
        "model.tuned_blocks": spec.tuned_blocks,
        "model.unit_length": spec.unit_length and not spec.solved_embedding,
        "model.readout": spec.readout,
        "model.whiten": False,
        "data.size": spec.size,
        "data.channels": spec.channels,
        "data.range": list(spec.range) if spec.range else None,
        "data.rules": 1 if spec.range is None else 2,
    }
    # A solved embedding has a width of its own, and training begins a new one.
    width = 0 if spec.identity_embedding else spec.embedding
    return values | ({} if spec.solved_embedding else {"model.embedding": width})
