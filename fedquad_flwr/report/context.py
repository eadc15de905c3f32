"""What a table or figure is of: the settings that all its runs share."""

from collections.abc import Collection, Sequence
from dataclasses import asdict

from fedquad_flwr.config.schema import Config
from fedquad_flwr.report.runs import flatten
from fedquad_flwr.report.settings import HEADLINE, Settings, is_published, priority

DEFAULTS = flatten(asdict(Config())) | {
    "method.sampler": "batch",
    "method.mining": "random",
    "method.distance": "euclidean",
    "mode": "simulation",
}
ALWAYS = (*HEADLINE, "model.backbone", "local.epochs")  # shown even at their defaults
# Never shown: these choose what is measured without changing its value, or are shown elsewhere.
UNSAID = (
    *("eval.full", "eval.scores", "eval.untrained", "eval.local_models", "eval.local_only"),
    *("eval.positive_class", "runtime.precision", "runtime.device", "classes", "sites"),
    *("model.own_heads", "eval.personal"),
)


def context(all_settings: Sequence[Settings], besides: Collection[str] = ()) -> Settings:
    """Those that are worth saying, in order. `besides` are keys that are shown elsewhere."""
    values: dict[str, set[object]] = {}
    for settings in all_settings:
        for key, value in settings.items():
            values.setdefault(key, set()).add(value)
    keys = [
        key
        for key in sorted(values, key=_place)
        if key not in besides
        and len(values[key]) == 1
        # A key that only some runs have, like beta, counts too, unless their names show it.
        and (key not in HEADLINE or all(key in each for each in all_settings))
        and any(worth_saying(each, key) for each in all_settings if key in each)
    ]
    return {key: values[key].pop() for key in keys}


def _place(key: str) -> tuple[object, ...]:
    return key not in HEADLINE, not key.startswith("method."), priority(key)


def worth_saying(settings: Settings, key: str) -> bool:
    if key.startswith("method.terms."):  # most are copies of the method's own settings
        own = [v for k, v in settings.items() if k.startswith("method.") and k.count(".") == 1]
        return not key.endswith(".type") and settings[key] not in own
    if key in UNSAID or (key == "data.id" and is_published(settings)):
        return False
    if key == "eval.every" and not settings["eval.patience"]:
        return False
    return key in ALWAYS or settings[key] != DEFAULTS.get(key)
