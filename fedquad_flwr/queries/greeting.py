"""The first query: a node says what hardware it has, and a real site also what images."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from fedquad_flwr.config import limits
from fedquad_flwr.data.images.pixel_range import check_range
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.privacy import PUBLIC_KEY
from fedquad_flwr.queries.declaration import Combine, Field, Query
from fedquad_flwr.queries.messages import Task


def _whole(low: int, high: int = limits.MAX_IMAGES) -> Callable[[Any], bool]:
    return lambda value: type(value) is int and low <= value <= high


def _is_name(value: Any) -> bool:
    """JSON can carry half of a surrogate pair, which no file can hold."""
    whole = isinstance(value, str) and value.encode(errors="replace").decode() == value
    return whole and 0 < len(value) <= 1000


def _are_classes(value: Any) -> bool:
    listed = isinstance(value, list) and len(value) <= limits.MAX_CLASSES
    return listed and all(map(_is_name, value))


def _is_range(value: Any) -> bool:
    try:
        check_range(value)
    except (FedQuadError, TypeError):
        return False
    return isinstance(value, list)


def _is_key(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(PUBLIC_KEY, value))


def _contradiction(task: Task, said: dict[str, Any]) -> str | None:
    if "name" not in said:  # a simulation's worker, which describes no images
        return None
    asked = task.spec or task.cfg.data
    agrees = {
        "size": asked.size in (None, said["size"]),
        "channels": asked.channels in (None, said["channels"]),
        "classes": said["classes"] or 0 < said["unlabelled_images"] == said["train_images"],
        "unlabelled_images": said["unlabelled_images"] <= said["train_images"],
        "spare_images": said["spare_images"]
        < max(said["train_images"] - said["unlabelled_images"], 1),
    }
    return next((name for name in agrees if not agrees[name]), None)


_plain = partial(Field, combine=Combine.EACH)
_site = partial(_plain, only="site")

GREETING = Query("hello", "greeting", (
    _plain("device", accepts=("cpu", "cuda").__contains__),
    _plain("precision", accepts=("fp32", "bf16").__contains__),
    _plain("cores", accepts=_whole(1, 1 << 20)),
    _plain("code", accepts=_is_name),  # a digest of its package
    _site("name", accepts=_is_name),
    _site("machine", accepts=_is_name),
    _site("data", accepts=_is_name),
    _site("classes", accepts=_are_classes),
    _site("size", accepts=_whole(limits.MIN_SIZE, limits.MAX_SIZE)),
    _site("channels", accepts=_whole(1, limits.MAX_CHANNELS)),
    _site("range", accepts=_is_range),
    _site("target", accepts=("one", "several").__contains__),
    _site("train_images", accepts=_whole(0)),  # none, at a site that is only tested on
    _site("unlabelled_images", accepts=_whole(0)),  # among those
    _site("test_images", accepts=_whole(0)),
    _site("validation_images", accepts=_whole(0)),
    _site("reserved_images", accepts=_whole(0)),
    _site("spare_images", accepts=_whole(0)),
    _site("min_class_count", accepts=_whole(1)),
    _site("key", accepts=_is_key),
    _site("single_updates", accepts=lambda value: type(value) is bool),
), quorum=False, failure="cannot join", contradiction=_contradiction)  # fmt: skip
