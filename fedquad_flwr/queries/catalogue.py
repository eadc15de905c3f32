"""Every query, and so all that can leave a client. docs/privacy.md explains each field."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from fedquad_flwr.evaluation.calibration import ERROR_BINS, ONE, POWERS, TEMPERATURES
from fedquad_flwr.evaluation.metrics import BINS
from fedquad_flwr.evaluation.unknown import LOGIT_BINS
from fedquad_flwr.objectives.targets import TARGETS
from fedquad_flwr.privacy.noise import SAMPLES
from fedquad_flwr.queries.declaration import Combine, Field, Query
from fedquad_flwr.queries.greeting import GREETING
from fedquad_flwr.queries.masking import CONFIRMING, DEALING, REVEALING
from fedquad_flwr.queries.messages import Task
from fedquad_flwr.queries.private import PRIVATE
from fedquad_flwr.tensors import under

MEAN, SUM, EACH = Combine.MEAN, Combine.SUM, Combine.EACH


def axes(task: Task) -> dict[str, int]:
    """The lengths of the axes that fields name."""
    if task.spec is None:
        return {"channels": task.cfg.data.channels or 0}
    classes, features = len(task.spec.classes), task.details.get("features", 0)
    target = TARGETS[task.spec.target]
    truths, predictions = target.confusion_shape(classes)
    return {name: len(vector) for name, vector in under("weights", task.tensors).items()} | {
        "classes": classes,
        "released": task.details.get("length", 0),
        "truths": truths,
        "predictions": predictions,
        "sets of images": target.sum_rows(classes),
        "embedding": task.spec.embedding,
        "patch": 9 * task.spec.channels,
        "features": features,
        "pairs of features": features * (features + 1) // 2,
    }


def _is_bool(value: object) -> bool:
    return isinstance(value, bool)


def _is_duration(value: object) -> bool:
    return isinstance(value, float) and 0 <= value < math.inf


def _is_encoded(task: Task) -> bool:
    return bool(task.details.get("encoded"))


def _is_final(task: Task) -> bool:
    return "final" in task.details


def _is_final_and_binary(task: Task) -> bool:
    return _is_final(task) and _has_one_label(task) and axes(task)["classes"] == 2


def _has_several_labels(task: Task) -> bool:
    return task.spec is not None and task.spec.target == "several"


def _has_one_label(task: Task) -> bool:
    return not _has_several_labels(task)


_covered = partial(Field, thresholded=True)
_counts = partial(_covered, sensitivity=1)

# For each of a task's clients, its number of images or else why it failed.
_OUTCOMES = Field("outcomes", EACH, accepts=lambda value: isinstance(value, list))
_SECONDS = Field("seconds", EACH, accepts=_is_duration)

TRAINING = Query("train", "training", (
    _OUTCOMES,
    _SECONDS,
    Field("weights/parameters", MEAN, ("parameters",), when=lambda task: not _is_encoded(task)),
    Field("encoded/*", MEAN, when=_is_encoded),  # their change, as the run's transforms leave it
    Field("weights/buffers", MEAN, ("buffers",)),
    Field("weights/counters", MEAN, ("counters",)),
    Field("reported/loss", MEAN, ()),
    Field("reported/quadruplet_share", MEAN, (), optional=True),
    # What terms pass to `visit.report` and to `visit.report_by_class`.
    Field("reported/*", MEAN, optional=True),
    _covered("class_sums/*", MEAN, ("classes", None), optional=True),
    _covered("class_counts/*", MEAN, ("classes", 1), sensitivity=1, optional=True),
    # A real site keeps its state, and the server keeps that of virtual clients.
    Field("state/*/ticket", EACH, (), optional=True, only="site"),
    Field("lost_state", EACH, accepts=_is_bool, only="site"),
    Field("state/*", EACH, optional=True, only="simulation"),
    Field("senders/*", MEAN, optional=True, only="simulation"),  # see `WeightedSum.partial`
    Field("apart/*", EACH, optional=True, only="simulation"),  # see `PartialSum`
), each_round=True)  # fmt: skip

WHITENING = Query("whiten", "the sums of patches", (
    _OUTCOMES,
    _SECONDS,
    _covered("patch", MEAN, ("patch",)),
    _covered("products", MEAN, ("patch", "patch")),
    _covered("share", MEAN, (), sensitivity=1),
))  # fmt: skip

READ_OUT = Query("read_out", "the sums of features", (
    _OUTCOMES,
    _SECONDS,
    _covered("class_sums", MEAN, ("sets of images", "features")),
    _counts("class_counts", MEAN, ("sets of images", 1), when=_has_one_label),
    _counts("class_counts", MEAN, ("sets of images", 1), norm=math.inf, when=_has_several_labels),
    _covered("products", MEAN, ("pairs of features",)),
    _covered("noise", MEAN, (SAMPLES,), only="site"),
), noised=True)  # fmt: skip

LOCAL_LAYERS = Query("local_layers", "the mean of the local layers", (
    _OUTCOMES,
    _SECONDS,
    Field("local/parameters", MEAN, (None,)),
    Field("local/buffers", MEAN, (None,)),
    Field("local/counters", MEAN, (None,)),
), each_round=True)  # fmt: skip

# What terms give in `describe`. Nothing bounds what such rows show, so no real site sends them.
DESCRIBING = Query("describe", "the means for the method's last step", tuple(
    replace(each, only="simulation") for each in (
        _OUTCOMES,
        _SECONDS,
        _covered("class_sums/*", MEAN, ("classes", None)),
        _covered("class_counts/*", MEAN, ("classes", 1), sensitivity=1),
    )
))  # fmt: skip


def _counts_contradict(_task: Task, said: dict[str, Any]) -> str | None:
    images, alone, federated, both = (said[k] for k in ("images", "alone", "federated", "both"))
    return "both" if both > min(alone, federated) or alone + federated - both > images else None


_count = partial(Field, combine=EACH, shape=(), sensitivity=1, over="images")

# The client's own test images, and how many of them each model gets right.
ALONE = Query("alone", "training alone", (
    _OUTCOMES,
    _SECONDS,
    Field("images", EACH, ()),
    _count("alone"),
    _count("federated"),
    _count("both"),
    Field("alone_on_all", EACH, (), only="simulation"),
    Field("apart/*", EACH, optional=True, only="simulation"),  # see `PartialSum`
), quorum=False, failure="could not train alone", contradiction=_counts_contradict)  # fmt: skip

CENTRES = Query("centres", "the class centres", (
    _OUTCOMES,
    _SECONDS,
    _covered("class_sums/centres", MEAN, ("classes", "embedding")),
    _covered("class_counts/centres", MEAN, ("classes", 1), sensitivity=1),
), quorum=False)  # fmt: skip

# The rest are for real sites. A simulation's server has the images, and computes the same itself.

MOMENTS = Query("moments", "the pixels' mean", (
    Field("moments", SUM, (3, "channels")),
), quorum=False)  # fmt: skip

COVER = Query("cover", "counting the classes", (
    Field("capped", SUM, ("classes",), sensitivity=1),
    Field("rare", SUM, ("classes",), sensitivity=1),
), quorum=False)  # fmt: skip

_WAYS = (len(POWERS), len(TEMPERATURES))
CALIBRATION = Query("calibrate", "calibration", (
    _covered("images", SUM, (), sensitivity=1),
    _covered("right", SUM, (), sensitivity=1, over="images"),
    _covered("confidences", SUM, _WAYS, sensitivity=ONE, norm=math.inf, over="images"),
    _covered("errors", SUM, _WAYS, sensitivity=ONE, norm=math.inf, over="images"),
    _counts("top_logits", SUM, (LOGIT_BINS,), over="images"),
), quorum=False)  # fmt: skip

SCORING = Query("score", "scoring", (
    Field("right", EACH, (), sensitivity=1, over="tested"),
    Field("tested", EACH, (), sensitivity=1),
    Field("confusion", SUM, ("truths", "predictions"), sensitivity=1),
    _covered("images", SUM, (), sensitivity=1, when=_is_final),
    _covered(
        "gaps", SUM, (ERROR_BINS,), sensitivity=ONE, signed=True, over="images", when=_is_final
    ),
    _covered("histograms", SUM, (2, BINS), sensitivity=1, when=_is_final_and_binary),
    _counts("histograms", SUM, ("classes", 2, BINS), norm=math.inf, when=_has_several_labels),
    Field("stored", EACH, accepts=_is_bool, when=_is_final),
))  # fmt: skip

PERSONAL = Query("personal", "scoring the personal models", (
    Field("right", EACH, (), sensitivity=1, only="site"),
    # A simulation's server scores them itself.
    replace(_OUTCOMES, only="simulation"),
    replace(_SECONDS, only="simulation"),
    Field("state/*", EACH, only="simulation"),
), quorum=False)  # fmt: skip


def _choice_contradicts(_task: Task, said: dict[str, Any]) -> str | None:
    return None if ("right" in said) == (said["own"] > said["federated"]) else "right"


# How many of its validation images each head gets right, and of its test images a kept head.
OWN_HEAD = Query("own_head", "choosing a head", (
    Field("validation_images", EACH, (), sensitivity=1),
    _count("own", over="validation_images"),
    _count("federated", over="validation_images"),
    _count("right", over=None, optional=True),
), quorum=False, failure="keeps the federated head", contradiction=_choice_contradicts)  # fmt: skip

STORING = Query("store", "sending the model", (), quorum=False, failure="still lacks it")

QUERIES = {
    query.kind: query
    for query in (
        GREETING,
        MOMENTS,
        COVER,
        TRAINING,
        WHITENING,
        READ_OUT,
        LOCAL_LAYERS,
        DESCRIBING,
        ALONE,
        CENTRES,
        CALIBRATION,
        SCORING,
        PERSONAL,
        OWN_HEAD,
        STORING,
        PRIVATE,
        DEALING,
        CONFIRMING,
        REVEALING,
    )
}
