"""Each site's accuracy with the federated model, beside what it would have had alone."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from statistics import fmean

from fedquad_flwr.data.dataset import canonical, sorted_names
from fedquad_flwr.evaluation.intervals import wilson_interval
from fedquad_flwr.report.runs import lookup
from fedquad_flwr.report.settings import label
from fedquad_flwr.report.study import Group, Stat, Study, arrange, shared
from fedquad_flwr.report.table import Table

SIZES = {"training images": "train_images", "test images": "test_images"}
# In a site's entry of summary.json.
FEDERATED, ALONE, ALONE_ON_ALL = ("accuracy",), ("local_only", "own"), ("local_only", "all")
GAIN, PERSONAL = ("local_only", "gain"), ("personal_accuracy",)
SITE_SCORES = (FEDERATED, ALONE, GAIN, PERSONAL, ALONE_ON_ALL)
NOTE = (
    "By the head, or by class centres for a method without one. In brackets, the 95% interval that "
    "this many test images allow."
)
GAIN_NOTE = " The gain is federated minus alone, in points, and its interval is paired by image."
TEST_SITES = "data.test_sites"


def site_accuracy(group: Group, site: str, path: tuple[str, ...]) -> Stat | None:
    """A score in `SITE_SCORES`, with its interval."""
    stat = group.stat("sites", site, *path)
    if path == GAIN:  # each seed has the same test images, so more seeds don't narrow it
        low, high = (group.stat("sites", site, "local_only", "gain_interval", i) for i in (0, 1))
        return replace(stat, interval=(low.mean, high.mean)) if stat and low and high else stat
    images = ("test_images",) if path == ALONE_ON_ALL else ("sites", site, "test_images")
    return _with_interval(stat, group.stat(*images))


def site_tables(study: Study) -> Iterator[Table]:
    yield from left_out_sites_table(study)
    for group in study.groups:
        yield from site_table(group, f"Accuracy by site (%), {study.name(group)}", study.swept)


def left_out_sites_table(study: Study) -> Iterator[Table]:
    """For a sweep that leaves one site out at a time: a column for each, and their mean."""
    tested = {group: json.loads(group.settings.get(TEST_SITES) or "[]") for group in study.groups}
    left_out = {group: canonical(names[0]) for group, names in tested.items() if len(names) == 1}
    if len(sites := sorted_names(left_out.values())) < 2:
        return
    keys = [key for key in study.approach_keys + study.scenario_keys if key != TEST_SITES]
    rows = []
    for groups in arrange(left_out, keys):
        found = {left_out[each]: site_accuracy(each, left_out[each], FEDERATED) for each in groups}
        stats = [found.get(site) for site in sites]
        mean = f"{fmean(each.mean for each in stats if each):.2f}" if all(stats) else "incomplete"
        cells = [_text(each) if each else "not run" for each in stats]
        rows.append([label(groups[0].settings, keys), *cells, mean])
    note = "Each site is tested on all its images, by a model that the other sites trained. " + NOTE
    title, context = "Leaving one site out: accuracy there (%)", shared(left_out, study.swept)
    yield Table(title, ["method", *sites, "mean"], rows, note, context=context)


def site_table(group: Group, title: str, titled: Collection[str] = ()) -> Iterator[Table]:
    """`titled` are the settings that the title names."""
    if not (sites := group.sites):
        return
    overall = group.stat("accuracy", "head") or group.stat("centres_accuracy")
    whole = _with_interval(overall, group.stat("test_images"))
    federated, alone, gain, personal, alone_on_all = (
        [site_accuracy(group, site, path) for site in sites] for path in SITE_SCORES
    )
    scores = {
        "federated, own test images": federated,
        "personal, own test images": personal,
        "alone, own test images": alone,
        "gain": gain,
        "federated, all test images": [each and whole for each in alone_on_all],
        "alone, all test images": alone_on_all,
    }
    sizes = {
        name: [group.stat("sites", site, key) for site in sites] for name, key in SIZES.items()
    }
    columns = {
        name: [f"{s.mean:,.0f}" if s else "" for s in stats] for name, stats in sizes.items()
    }
    columns |= {name: [_text(a) if a else "" for a in found] for name, found in scores.items()}
    columns["head"] = [_head(group, site) for site in sites]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    rows = [
        [each or "not available" for each in row]
        for row in zip(sites, *columns.values(), strict=True)
    ]
    note = NOTE + GAIN_NOTE * any(gain)
    note += f" The federated model on all test images: {_text(whole)}." if whole else ""
    yield Table(title, ["site", *columns], rows, note, context=shared([group], titled))


def _head(group: Group, site: str) -> str:
    """Which one the site keeps under `model.own_heads`."""
    kept = [lookup(run.summary, "sites", site, "own_head", "kept") for run in group.runs]
    if len(choices := set(kept) - {None}) > 1:
        return f"own for {kept.count(True)} of {len(kept)} seeds"
    return "" if not choices else "own" if True in choices else "federated"


def _with_interval(accuracy: Stat | None, images: Stat | None) -> Stat | None:
    if accuracy and images and images.mean:
        return replace(accuracy, interval=wilson_interval(accuracy.mean, images.mean))
    return accuracy


def _text(stat: Stat) -> str:
    """It says "seeds: 3", because beside counts of images "n=3" would read as another."""
    mean = f"{stat.mean:.2f}" if stat.sd is None else stat.text().replace("n=", "seeds: ")
    return mean + (" [{:.1f}, {:.1f}]".format(*stat.interval) if stat.interval else "")
