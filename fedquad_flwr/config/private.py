"""How a run trains under `privacy.epsilon`, and the settings that it chooses for that."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedquad_flwr.config.schema import Config

FIXED, GRADIENTS, UPDATES = "fixed features", "DP-SGD", "clipped updates"
BEST_METHOD = "method=fedquad_plus"  # for a run that names an epsilon and no method

_ALWAYS = {
    "data.private": True,
    "eval.calibration_share": 0.0,
    "eval.scores": ["head"],  # kNN and the probe read the training images themselves
    "eval.untrained": False,
}
_ONE_STEP = {"local.epochs": 1, "local.weight_decay": 0.0, "eval.every": 10}
_FORMS: dict[str, dict[str, Any]] = {
    FIXED: _ONE_STEP | {
        "model.frozen": True, "model.whiten": False, "rounds": 40, "privacy.clip": 0.5,
        "local.optimizer": "sgd", "local.lr": 1.0, "local.schedule": "constant",
        "local.augment": "none",
    },
    GRADIENTS: _ONE_STEP | {
        "model.readout": "none", "rounds": 200, "privacy.clip": 1.0, "local.batch_size": 512,
        "local.lr": 0.002, "local.schedule": "decay", "eval.every": 50,
    },
    UPDATES: {"model.readout": "none"},
}  # fmt: skip


def form_of(cfg: "Config") -> str | None:
    if cfg.privacy.epsilon is None:
        return None
    if cfg.model.frozen and not cfg.model.tuned_blocks and cfg.model.readout != "none":
        return FIXED
    return UPDATES if cfg.privacy.unit == "client" else GRADIENTS


def private_settings(cfg: "Config", typed: Collection[str]) -> dict[str, Any]:
    """The values that replace the method's own. What was `typed` stays."""
    if cfg.privacy.epsilon is None:
        return {}
    model = cfg.model
    left_to_us = model.backbone == "cnn" and "model.backbone" not in typed and not model.init
    knows_images = left_to_us or model.init or model.backbone.startswith(("timm/", "scattering"))
    freezes = model.frozen or (knows_images and "model.frozen" not in typed)
    if model.readout != "none" and freezes and not (model.tuned_blocks or cfg.data.unlabelled):
        values = dict(_FORMS[FIXED])
        if left_to_us:  # which is its own mirror image's already
            values |= {"model.backbone": "scattering", "model.readout": "plain"}
    elif cfg.privacy.unit == "client":
        values = dict(_FORMS[UPDATES])
    else:
        values = dict(_FORMS[GRADIENTS])
        if left_to_us and not model.frozen:
            values["model.backbone"] = "cnn_gn"
        if model.tuned_blocks:
            del values["local.lr"]
    if not cfg.eval.every:
        values.pop("eval.every", None)
    return {key: value for key, value in (_ALWAYS | values).items() if key not in typed}


def conflicts(cfg: "Config") -> Iterator[str]:
    """Whatever would let something reach the model, or leave a client, without being charged."""
    if not (form := form_of(cfg)):
        return
    against = {
        "data.private=false holds images out by what the others are": not cfg.data.private,
        "rounds=0 trains nothing": not cfg.rounds,
        "privacy.min_class_count lets one image bring in others": cfg.privacy.min_class_count,
        "eval.patience chooses the model by exact scores": cfg.eval.patience,
        "eval.calibration_share holds out images for no purpose": cfg.eval.calibration_share,
        "eval.local_only scores models that had no noise": cfg.eval.local_only,
        "eval.local_models measures models that had no noise": cfg.eval.local_models,
        "model.own_heads scores heads that had no noise": cfg.model.own_heads,
        f"aggregator={cfg.aggregator} is no sum": cfg.aggregator != "mean",
        "transforms can't compress a sum with noise": cfg.transforms,
        "faults.poisoned is for aggregators that are no sum": cfg.faults.poisoned,
        "model.readout needs model.frozen=true": form != FIXED and cfg.model.readout != "none",
        f"{cfg.method['name']} trains in stages or keeps layers local, which needs "
        "privacy.unit=client and model.readout=none": form != UPDATES
        and (cfg.personalised or "stages" in cfg.method),
        "unlabelled images need privacy.unit=client and model.readout=none": form != UPDATES
        and cfg.data.unlabelled,
        f"local.augment={cfg.local.augment} needs privacy.unit=client": form == GRADIENTS
        and cfg.local.augment not in ("none", "flip", "flip_crop"),
    }
    yield from (f"under privacy.epsilon, {why}" for why, is_so in against.items() if is_so)
    if form != UPDATES and cfg.privacy.clip is None:
        yield f"under privacy.epsilon, {form} needs a privacy.clip"


def unused(cfg: "Config") -> Iterator[tuple[str, str]]:
    """Each key that this form doesn't read, and why."""
    if not (form := form_of(cfg)):
        for key in ("privacy.delta", "privacy.unit", "privacy.clip"):
            yield key, "it is for privacy.epsilon, which is not set"
    if form not in (FIXED, GRADIENTS):
        return
    keys = ["local.batching", "local.keep_optimizer", "method.sampler", "method.mining"]
    keys += [f"server.{name}" for name in vars(cfg.server)]
    keys += ["local.epochs"] * (cfg.local.epochs != 1)
    yield from ((key, f"with {form}, a round is one step on a noisy gradient") for key in keys)
    if form == FIXED:
        keys = ["local.batch_size", "local.augment", "model.embedding"]
        keys += [f"method.{name}" for name in cfg.method if name != "name"]
        yield from ((key, f"{form} train a linear head, on all images at once") for key in keys)
