"""A run at a glance: the report.html in its folder."""

from collections.abc import Iterator
from pathlib import Path

from fedquad_flwr.files import write_atomically
from fedquad_flwr.report import draw, run_figures
from fedquad_flwr.report.canvas import Plot, add_legend, drawing, panels
from fedquad_flwr.report.label_table import label_table
from fedquad_flwr.report.page import Page, Section
from fedquad_flwr.report.runs import Run, lookup, read_run
from fedquad_flwr.report.settings import applicable, settings_of
from fedquad_flwr.report.site_table import site_table
from fedquad_flwr.report.study import GEOMETRY, PROTOCOLS, Group, absence, shared
from fedquad_flwr.report.study_tables import (
    ACCURACY,
    ALL_RIGHT,
    BINARY,
    CALIBRATION,
    CENTRES,
    MEAN_AUROC,
    PERSONAL,
    RETRIEVAL,
    Measure,
    privacy_in_words,
)
from fedquad_flwr.report.table import Table


def write_run_page(folder: Path) -> None:
    """Safe to call from any thread, and for a run in any state."""
    with drawing():
        write_atomically(folder / "report.html", run_page(read_run(folder)).html())


def run_page(run: Run) -> Page:
    group, alone = Group(settings_of(run), [run]), [("", run)]
    scores = [*run_figures.embeddings(alone), *run_figures.confusion(alone)]
    clients = [*run_figures.split(alone), *run_figures.participation(alone)]
    sections = [
        Section("Labels", [label_table([group], ["AUROC"])] if run.several_labels else []),
        Section("Sites", list(site_table(group, "Accuracy by site (%)"))),
        Section("Training", plots=[*_training(group), *_geometry(group)]),
        Section("The final model", plots=scores),
        Section("Clients", plots=clients),
        Section("Accuracy by class", list(_by_class(run)), folded=len(run.classes) > 20),
        Section("Settings", _settings(run), folded=True),
    ]
    title = f"{run.config['method.name']} on {run.config['data.name']}"
    subtitle = f"{shared([group], besides=['data.name', 'method.name'])}, seed={run.seed}"
    if (best := run.summary.get("best_round")) is not None:
        subtitle += f". Scored at round {best}, the best on the validation images."
    cards = [] if run.problem else list(_cards(run))
    if group.privacy:
        epsilon, delta, unit = privacy_in_words(group)
        cards.append(("Epsilon spent", epsilon, f"at delta {delta}, for each {unit}"))
    return Page(title, subtitle, sections, cards, run.problem)


def _number(run: Run, *path: str | int, digits: int = 2) -> str:
    value = lookup(run.summary, *path)
    return absence(run, path) if value is None else f"{value:.{digits}f}"


def _cards(run: Run) -> Iterator[tuple[str, str, str]]:
    all_right = Measure("Images with all labels right (%)", ("accuracy", "head"))
    scores = [MEAN_AUROC, all_right] if run.several_labels else ACCURACY
    for each in (*scores, Measure("Inter/intra ratio", ("embedding", "separation"))):
        floor = lookup(run.summary, "untrained", *each.path)
        remark = "" if floor is None else f"untrained: {floor:.{each.digits}f}"
        yield each.title, _number(run, *each.path, digits=each.digits), remark
    if lookup(run.summary, *CENTRES.path) is not None:
        yield CENTRES.title, _number(run, *CENTRES.path), "in place of a head"
    if clients := run.summary.get("personal_clients"):
        mean, worst = (_number(run, *each.path) for each in PERSONAL)
        yield "On own test images (%)", mean, f"mean of {clients:,} clients; worst tenth: {worst}"
    if binary := run.summary.get("binary"):
        for measure in BINARY:
            value = _number(run, *measure.path, digits=measure.digits)
            yield measure.title, value, f"positive class: {binary['positive']}"
    if lookup(run.summary, *CALIBRATION.path) is not None:
        yield CALIBRATION.title, _number(run, *CALIBRATION.path), _calibration(run)
    for measure in RETRIEVAL:
        if lookup(run.summary, *measure.path) is not None:
            yield measure.title, _number(run, *measure.path), _retrieval(run, measure.path)
    if (share := run.summary.get("quadruplet_share")) is not None:
        yield "Full quadruplets (%)", f"{100 * share:.1f}", "of all anchors"


def _retrieval(run: Run, path: tuple[str, ...]) -> str:
    unseen, floor = run.summary.get("unseen_classes"), lookup(run.summary, "untrained", *path)
    among = f"among {len(unseen):,} unseen classes" if unseen else "among the test images"
    return among if floor is None else f"{among}; untrained: {floor:.2f}"


def _calibration(run: Run) -> str:
    found = run.summary.get("calibration") or {}
    if found.get("temperature") is None:
        return "uncalibrated"
    return f"temperature {found['temperature']:.3g}, from {found['source']} ({found['images']:,})"


def _training(group: Group) -> Iterator[Plot]:
    if not group.runs[0].metrics:
        return
    several = bool(group.curve(*MEAN_AUROC.path))
    figure, (accuracy, loss, *auroc) = panels(2 + several, size=(3 if several else 4.5, 2.1))
    for axes in auroc:
        draw.line(axes, group.curve(*MEAN_AUROC.path), "head", 0)
        draw.describe(axes, "mean AUROC", "round")
    for index, (key, name) in enumerate(PROTOCOLS.items()):
        draw.line(accuracy, group.curve("accuracy", key), name, index)
    draw.line(accuracy, group.curve("validation"), "validation" + " (mean AUROC)" * several, 3)
    draw.line(accuracy, group.curve(*CENTRES.path), "class centres", 4)
    draw.describe(accuracy, "accuracy (%)", "round")
    draw.line(loss, group.curve("loss"), "training loss", 9)
    draw.describe(loss, "loss", "round")
    add_legend(figure)
    caption = "Scored every eval.every rounds, and after the last." + f" {ALL_RIGHT}" * several
    if any(0 in group.curve("accuracy", key) for key in PROTOCOLS):
        caption += " Round 0 is the untrained network."
    yield Plot("learning", "Learning curves", caption, figure)


def _geometry(group: Group) -> Iterator[Plot]:
    if keys := [key for key in GEOMETRY if group.curve("embedding", key)]:
        figure, all_axes = panels(len(keys), 5, (1.55, 1.5), (0.5, 0.5))
        for axes, key in zip(all_axes, keys, strict=True):
            draw.line(axes, group.curve("embedding", key), "global model", 0)
            local = group.curve("local_embedding", key)
            draw.line(axes, local, "local models before aggregation", 1)
            draw.describe(axes, GEOMETRY[key], "round")
        add_legend(figure)
        caption = "On test images."
        if "centre_shift" in keys:
            caption += " The shift is from one evaluation to the next."
        yield Plot("embedding-rounds", "The embeddings over the rounds", caption, figure)


def _by_class(run: Run) -> Iterator[Table]:
    if not run.summary.get("per_class_accuracy") or run.several_labels:
        return
    rows = [
        [name, *(_number(run, "per_class_accuracy", key, index) for key in PROTOCOLS)]
        for index, name in enumerate(run.classes)
    ]
    rows.append(["balanced", *(_number(run, "balanced_accuracy", key) for key in PROTOCOLS)])
    yield Table("Test accuracy (%)", ["class", *PROTOCOLS.values()], rows, footer=1)


def _settings(run: Run) -> list[Table]:
    keys = ("mode", "device", "precision", "train_images", "test_images", "data_id", "seconds")
    facts = {key: run.summary.get(key) for key in keys} | (run.summary.get("versions") or {})
    config = applicable(run.config, run.by_site)
    return [
        Table(title, ["key", "value"], [[key, str(each[key])] for key in each], labels=2)
        for title, each in (("Configuration", config), ("This run", facts))
    ]
