"""Each site's entry in the summary, its line in the log, and the file of a head of its own."""

import re
from pathlib import Path
from typing import Any

from fedquad_flwr.evaluation.intervals import wilson_interval
from fedquad_flwr.evaluation.personal import personal_summary
from fedquad_flwr.federation.server import FinalModel
from fedquad_flwr.runs.model_file import save_model

Row = dict[str, Any]  # under `sites` in summary.json

_OWN_MODEL = "personal-{}.safetensors"


def add_intervals(row: Row) -> None:
    images, alone = row.get("test_images"), row.get("local_only")
    if "accuracy" in row:
        row["interval"] = _interval(row["accuracy"], images)
    if alone:
        alone["own_interval"] = _interval(alone["own"], images)


def add_own_heads(results: dict[str, Any], final: FinalModel) -> None:
    sites, files = results["sites"], _files(final)
    for name, (counts, *_) in final.own_heads.items():
        row, images, kept = sites[name], int(counts["validation_images"]), "right" in counts
        row["own_head"] = {
            "kept": kept,
            "validation_images": images,
            **{k: _percent(counts[k], images) for k in ("own", "federated")},
        } | ({"file": files[name]} if name in files else {})
        chosen = _percent(counts["right"], row["test_images"]) if kept else row["accuracy"]
        row["personal_accuracy"] = chosen
    results |= personal_summary(row.get("personal_accuracy") for row in sites.values())


def save_own_models(final: FinalModel, folder: Path) -> None:
    """Those of a simulation. Real sites store their own."""
    for name, file in _files(final).items():
        save_model(folder / file, *final.own_heads[name].on(final.network, final.centres), "fp32")


def remove_outdated_models(before: dict[str, Any], final: FinalModel, folder: Path) -> None:
    """A run that has gone on may keep fewer own heads than its summary named `before`."""
    named = {row.get("own_head", {}).get("file") for row in before.get("sites", {}).values()}
    outdated = named - set(_files(final).values())
    for path in folder.glob(_OWN_MODEL.format("*")):
        if path.name in outdated:
            path.unlink()


def site_in_words(row: Row, summary: dict[str, Any]) -> str:
    """The federated model beside the site's alone on the same images, and the head it keeps."""
    alone, whole = row.get("local_only") or {}, summary["accuracy"]["head"]
    whole = summary.get("centres_accuracy") if whole is None else whole
    parts = []
    if images := row.get("test_images"):
        parts.append(_compared("its own", images, alone.get("own"), row["accuracy"]))
    if alone.get("gain") is not None:
        parts[0] += ", a gain of {:+.1f} points (95% CI {:+.1f} to {:+.1f})".format(
            alone["gain"], *alone["gain_interval"]
        )
    if alone.get("all") is not None:
        parts.append(_compared("all", summary["test_images"], alone["all"], whole))
    parts = parts or ["no test images were scored"]
    return "; ".join([*parts, _head_in_words(row)] if "own_head" in row else parts)


def _compared(whose: str, images: int, alone: float | None, federated: float | None) -> str:
    beside = "" if alone is None else f"alone {_with_interval(alone, images)} and "
    return (
        f"on {whose} {images:,} test images, {beside}federated {_with_interval(federated, images)}"
    )


def _head_in_words(row: Row) -> str:
    head = row["own_head"]
    if not head["validation_images"]:
        return "it keeps the federated head: its own takes two classes and validation images"
    evidence = (
        f"on {head['validation_images']:,} validation images, its own head {head['own']:.1f}% and "
        f"the federated one {head['federated']:.1f}%"
    )
    if not head["kept"]:
        return f"{evidence}, which it keeps"
    tested = _with_interval(row["personal_accuracy"], row["test_images"])
    return f"{evidence}, so it keeps its own: {tested} on its test images"


def _with_interval(percent: float | None, images: int) -> str:
    if percent is None:
        return "not scored"
    return "{:.1f}% (95% CI {:.1f} to {:.1f})".format(percent, *wilson_interval(percent, images))


def _interval(percent: float | None, images: int | None) -> list[float] | None:
    return list(wilson_interval(percent, images)) if images and percent is not None else None


def _percent(right: Any, images: int) -> float | None:
    return 100 * int(right) / images if images else None


def _files(final: FinalModel) -> dict[str, str]:
    """By site. A name that no file can have, or that two would share, is mended and numbered."""
    files: dict[str, str] = {}
    for number, (name, head) in enumerate(final.own_heads.items(), 1):
        if head.layers:
            plain = re.sub(r"[^\w .-]", "_", name)[:50]
            taken = _OWN_MODEL.format(plain).casefold() in map(str.casefold, files.values())
            files[name] = _OWN_MODEL.format(f"{plain}~{number}" if taken or plain != name else name)
    return files
