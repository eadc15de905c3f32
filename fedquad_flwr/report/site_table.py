"""Each site's accuracy with the federated model, beside what it would have had alone."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from fedquad_flwr.evaluation.intervals import wilson_interval
from fedquad_flwr.report.study import Group, Stat, Study, shared
from fedquad_flwr.report.table import Table

SIZES = {"training images": "train_images", "test images": "test_images"}
# In a site's entry of summary.json.
FEDERATED, ALONE, ALONE_ON_ALL = ("accuracy",), ("local_only", "own"), ("local_only", "all")
NOTE = (
    "By the head, or by class centres for a method without one. In brackets, the 95% interval that "
    "this many test images allow."
)


def site_accuracy(group: Group, site: str, path: tuple[str, ...]) -> Stat | None:
    images = ("test_images",) if path == ALONE_ON_ALL else ("sites", site, "test_images")
    return _with_interval(group.stat("sites", site, *path), group.stat(*images))


def site_tables(study: Study) -> Iterator[Table]:
    for group in study.groups:
        yield from site_table(group, f"Accuracy by site (%), {study.name(group)}", study.swept)


def site_table(group: Group, title: str, titled: Collection[str] = ()) -> Iterator[Table]:
    """`titled` are the settings that the title names."""
    if not (sites := group.sites):
        return
    overall = group.stat("accuracy", "head") or group.stat("centres_accuracy")
    whole = _with_interval(overall, group.stat("test_images"))
    federated, alone, alone_on_all = (
        [site_accuracy(group, site, path) for site in sites]
        for path in (FEDERATED, ALONE, ALONE_ON_ALL)
    )
    scores = {
        "federated, own test images": federated,
        "personal, own test images": [
            site_accuracy(group, site, ("personal_accuracy",)) for site in sites
        ],
        "alone, own test images": alone,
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
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    rows = [
        [each or "not available" for each in row]
        for row in zip(sites, *columns.values(), strict=True)
    ]
    note = NOTE + (f" The federated model on all test images: {_text(whole)}." if whole else "")
    yield Table(title, ["site", *columns], rows, note, context=shared([group], titled))


def _with_interval(accuracy: Stat | None, images: Stat | None) -> Stat | None:
    if accuracy and images and images.mean:
        return replace(accuracy, interval=wilson_interval(accuracy.mean, images.mean))
    return accuracy


def _text(stat: Stat) -> str:
    """It says "seeds: 3", because beside counts of images "n=3" would read as another."""
    mean = f"{stat.mean:.2f}" if stat.sd is None else stat.text().replace("n=", "seeds: ")
    return mean + (" [{:.1f}, {:.1f}]".format(*stat.interval) if stat.interval else "")
