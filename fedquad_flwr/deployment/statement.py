"""A page for a site's privacy officer, from its log, its file, its pins and the declared queries.

Text that a server or a user wrote is quoted and indented, so it cannot pass for the page's own.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from rich.filesize import decimal

from fedquad_flwr import __version__
from fedquad_flwr.data.dataset import some
from fedquad_flwr.data.splits.calibration_images import SITE_MIN_CLASS_COUNT
from fedquad_flwr.deployment.acceptance import RECOMMENDED_BACKBONES
from fedquad_flwr.deployment.history import History, Sent, Span
from fedquad_flwr.deployment.node_config import SITE_FILE, SiteSettings
from fedquad_flwr.deployment.noising import MOST_FOR_A_RUN
from fedquad_flwr.deployment.plain_words import PROTOCOL, WORDS, field_in_words
from fedquad_flwr.deployment.site_file import read_site_file
from fedquad_flwr.deployment.site_log import LOG_FILE
from fedquad_flwr.deployment.storage import SiteStorage
from fedquad_flwr.privacy.accounting import Spending, epsilon_of
from fedquad_flwr.privacy.keys import fingerprint
from fedquad_flwr.privacy.pins import Roster, majority, pinned
from fedquad_flwr.privacy.spending import ACCOUNT_FILE, Account
from fedquad_flwr.queries.catalogue import QUERIES
from fedquad_flwr.queries.declaration import Combine, Field
from fedquad_flwr.queries.masking import CONFIRMING, MASKED_FIELDS, PROTOCOL_FIELDS, REVEALING
from fedquad_flwr.queries.private import PRIVATE, UNCHARGED
from fedquad_flwr.terminal import printable

WIDTH = 88
MOST_ROWS = 20  # of a list that grows with the log
MOST_CLASSES = 100

_PROTOCOL_FIELDS = {
    each.name for each in (*MASKED_FIELDS, *PROTOCOL_FIELDS, *CONFIRMING.fields, *REVEALING.fields)
}

IN_SHORT = (
    "Several sites train one model to sort images into named classes. Each trains on its own "
    "images, and a server adds up the results.",
    "FedQuad sends no image, file name or path. It sends what the model has learnt here (the "
    "site's update), statistics of the images, and the names of their classes.",
    "That is not anonymous: the model and the sums reveal something of the images. Read "
    '"What is not protected".',
)

NOT_PROTECTED = (
    "The model itself. It is learnt from the images, and the server and every site get it. It can "
    "show whether an image was used, and something of what the images look like.",
    "Differences between runs without differential privacy. No limit (an epsilon) is set on what "
    "their sums together reveal. A server can subtract two runs that differ by one site or one "
    "image, and so get that site's or that image's part. A round that this site misses can be "
    "subtracted too.",
    "A server that crafts what it sends. It cannot run code here, but it chooses the model and the "
    "settings. With some, a sum shows single images or one site's part, and counts of right "
    "answers say something about one image.",
    "A sum of two sites. Each can subtract its own part, and so derive the other's.",
    "A class that one site has alone. What a sum holds about it, such as its count or its mean, "
    "is that site's.",
    "Collusion. A site that works with the server is not defended against.",
    "The site's class names, its number of images and its test score. The server reads these, and "
    'all else that is listed under "unmasked", as this site\'s own. Every site gets the names of '
    "all sites' classes.",
    "One image among a few. The thresholds put it in a group, which makes it harder to pick out "
    "but not impossible. They count images, and five images may be of one patient.",
    "Disks. The site's cache of decoded images and their features, its models, its keys and its "
    "log are not encrypted. Whoever can use its account can read them, and can alter the log.",
)


def statement(folder: Path, server: str | None = None) -> str:
    """Plain text. `server` is the address that the site connects to."""
    settings = read_site_file(folder)
    history, roster = History(settings.home), pinned(settings.home)
    sections = {
        f"PRIVACY STATEMENT OF THE SITE {settings.name or settings.home.name!r}": _basis(history),
        "IN SHORT": map(_item, IN_SHORT),
        "WHO TAKES PART": _who(settings, server, roster, history),
        "WHAT THE SITE ALLOWS TODAY": _rules(settings, roster),
        "HOW ITS REPLIES WERE PROTECTED": _protection(history),
        "DIFFERENTIAL PRIVACY": _epsilon(settings, history),
        "WHAT IS NOT PROTECTED": _not_protected(settings, roster, history),
        "WHAT WAS REFUSED OR FAILED": _refusals(history),
        "WHAT HAS LEFT THIS SITE": _what_left(history),
    }
    pages = ("\n".join([title, "", *lines]) for title, lines in sections.items())
    return printable("\n\n".join(pages))


def _basis(history: History) -> Iterator[str]:
    yield _text(
        f"Written on {datetime.now(UTC):%Y-%m-%d} by FedQuad {__version__}, from the site's own "
        f"settings ({SITE_FILE}) and its log ({LOG_FILE}). A reply is in the log before it leaves. "
        "Times are in UTC."
    )
    if history.torn_lines:
        yield _text(
            f"{_count(history.torn_lines, 'line')} of the log cannot be read. A crash or a full "
            "disk leaves such a line, and its reply is then not sent."
        )


def _who(
    settings: SiteSettings, server: str | None, roster: Roster, history: History
) -> Iterator[str]:
    yield _item(f"This site's images are at {str(settings.data_path)!r}.")
    if server:
        yield _item(
            f"It sends its replies only to the server at {server!r}, over an encrypted connection. "
            "The server also sees the site's network address and its version of Flower, the "
            "software that carries the messages."
        )
    if not settings.weights:
        yield _item(
            "If a run needs a pretrained network that this machine lacks, the site downloads it "
            "from Hugging Face, which sees the site's address and gets nothing of its images."
        )
    if roster:
        yield _item(
            f"It adds up its results only with these sites: {_names(sorted(roster))}. Their keys "
            f"have the fingerprint {fingerprint(roster)}. The masks protect nothing unless the "
            "other sites' operators have confirmed that they see the same fingerprint."
        )
    else:
        yield _item("It has not yet been shown any other site.")
    if requests := history.requests.count:
        runs = f" in {_count(len(history.runs), 'run')}" if history.runs else ""
        yield _item(f"It has had {_count(requests, 'request')}{runs}, {_when(history.requests)}.")
    models = SiteStorage(settings.output).model_folders()
    labelled = {
        f"Run {run!r}" + (f", whose model is {models[run].name!r}" if run in models else ""): span
        for run, span in history.runs.items()
    }
    yield from _latest(labelled, "request", 1)
    if labelled and (outside := requests - sum(span.count for span in labelled.values())):
        yield _item(f"Before or between runs, as on joining one: {_count(outside, 'request')}", 1)


def _what_left(history: History) -> Iterator[str]:
    yield _text(
        "A site sends only replies to the kinds of request below. None has an image, a file's name "
        'or a path. The server can read a "masked" value only in a sum over several sites.'
        if history.sent
        else "Nothing."
    )
    if history.classes:
        yield ""
        yield _text(f"The class names that it has sent: {some([*history.classes], MOST_CLASSES)}.")
    for kind, sent in history.sent.items():
        occasion = WORDS[kind].occasion if kind in WORDS else repr(kind)
        yield ""
        yield _text(f"{occasion}: {_count(sent.replies, 'reply')}, {decimal(sent.bytes.total())}")
        for masked, heading in ((True, "masked"), (False, "unmasked")):
            if rows := list(_field_rows(kind, sent, masked)):
                yield from (f"    {heading}", *rows)
    if unsent := {kind: rest for kind in QUERIES if (rest := _unsent_fields(kind, history))}:
        yield ""
        yield _text("The server may also ask for the following, of which nothing has left yet.")
        for kind, declared in unsent.items():
            yield from ("", _text(WORDS[kind].occasion))
            for masked, heading in ((True, "masked"), (False, "unmasked")):
                fields = (f for f in declared if (f.combine is not Combine.EACH) == masked)
                if names := dict.fromkeys(each.name for each in fields):
                    yield f"    {heading}"
                    yield from (_item(str(field_in_words(kind, name)), 2) for name in names)


def _unsent_fields(kind: str, history: History) -> list[Field]:
    """Those that it may send for the query's own purpose, and not for the masks, but hasn't."""
    fields = QUERIES[kind].fields
    keys = [key for key, _ in history.sent.get(kind, Sent()).times]
    # A key belongs to the first field that it matches: `reported/loss` isn't `reported/*`.
    sent = {next((f.name for f in fields if f.matches(key)), None) for key in keys}
    return [f for f in fields if f.only != "simulation" and f.name not in _PROTOCOL_FIELDS | sent]


def _field_rows(kind: str, sent: Sent, masked: bool) -> Iterator[str]:
    keys = [key for key in sent.times if key[1] == masked]
    protocol = [key for key in keys if key[0] in _PROTOCOL_FIELDS]
    for key in (key for key in keys if key not in protocol):
        name = key[0].removeprefix("update/")
        label = name if re.fullmatch(r"[\w/]+", name) else repr(name)
        if sent.times[key] < sent.replies:
            label += f", in {sent.times[key]:,} of them"
        if sent.bytes[key] >= 1000:
            label += f", {decimal(sent.bytes[key])}"
        yield _item(f"{_about(kind, key[0])} ({label})", 2)
    if protocol:
        yield _item(f"{PROTOCOL} ({decimal(sum(sent.bytes[key] for key in protocol))})", 2)


def _about(kind: str, key: str) -> str:
    """A log can be older than the FedQuad that reads it."""
    fields = QUERIES[kind].fields if kind in QUERIES else ()
    words = (field_in_words(kind, each.name) for each in fields if each.matches(key))
    return next(filter(None, words), "not declared in this version of FedQuad")


def _protection(history: History) -> Iterator[str]:
    yield _item(
        f"{_count(history.masked_replies, 'reply')} held masked values. Masks are random numbers "
        "that the sites agree on. They hide one site's values, and cancel in a sum."
    )
    sums = _count(history.opened.total(), "sum")
    yield _item(f"The site helped the server to open {sums}{':' if history.opened else '.'}")
    smallest_first = sorted(history.opened.items(), key=lambda each: len(each[0]))
    for sites, count in smallest_first[:MOST_ROWS]:
        yield _item(f"{count:,} over {len(sites)} sites: {_names(sites)}", 1)
    if rest := smallest_first[MOST_ROWS:]:
        yield _item(f"{sum(count for _, count in rest):,} over as many sites or more", 1)
    if single := _single_updates(history):
        yield _item(f"Its own update left WITHOUT masks {_count(single, 'time')}.")
    else:
        yield _item("In this log, its own update has never left without masks.")


def _epsilon(settings: SiteSettings, history: History) -> Iterator[str]:
    spent, delta = Account(settings.home / ACCOUNT_FILE).spending(), settings.delta
    yield _text(
        "In a private run, noise limits what the sums and the model reveal of any one unit: an "
        "image, a group such as a patient, or a whole site (a client). Epsilon is that limit, and "
        f"smaller is safer. It is given here at delta {delta:g}."
    )
    yield _item(
        f"The site takes part only in private runs, by {settings.privacy_unit}, and up to epsilon "
        f"{settings.max_epsilon:g} for all of them together."
        if settings.max_epsilon
        else f"The site sets no total. It takes part in private runs of up to epsilon "
        f"{MOST_FOR_A_RUN:g} each, and in runs that are not private."
    )
    for unit in sorted({unit for _, unit in spent}):
        runs = {run: each for (run, its_unit), each in spent.items() if its_unit == unit}
        whole = epsilon_of(sum(runs.values(), Spending()), delta)
        yield _item(f"By {unit}, it has spent epsilon {whole:.3g} in {_count(len(runs), 'run')}.")
        for run, each in list(runs.items())[:MOST_ROWS]:
            yield _item(f"Run {run!r}: {epsilon_of(each, delta):.3g}", 1)
    if not spent:
        yield _item("It has been in no private run.")
        return
    if history.sent.keys() - {PRIVATE.kind, *UNCHARGED}:
        yield _item(
            "It has also been in runs WITHOUT differential privacy. No epsilon covers those."
        )
    yield _item(
        "Outside the epsilon are the names of its classes, the number and size of its images, the "
        "time that it takes, its test and validation images, and all scores on those. "
        "A patient who is also at another site is protected at each site separately."
    )


def _single_updates(history: History) -> int:
    """The replies in which something that is meant for a sum left in the clear."""
    return sum(
        max((n for (key, masked), n in sent.times.items() if _is_clear(key, masked)), default=0)
        for sent in history.sent.values()
    )


def _is_clear(key: str, masked: bool) -> bool:
    return key.startswith("update/") and not masked


def _rules(settings: SiteSettings, roster: Roster) -> Iterator[str]:
    least = max(SITE_MIN_CLASS_COUNT, settings.min_class_count)
    cover = least if settings.cover is None else settings.cover
    plugins = f", and the plug-ins {_names(settings.plugins)}" if settings.plugins else ""
    yield _item(f"It runs only the FedQuad that is installed here{plugins}. It takes no code.")
    backbones = _names([*RECOMMENDED_BACKBONES, *settings.backbones])
    yield _item(f"Besides FedQuad's own networks it accepts {backbones}.")
    fewest = max(majority(roster), settings.fewest_sites)
    yield _item(f"A sum must be over {fewest} sites or more, and over more than half of them.")
    if settings.single_updates:
        yield _item("The server may ask for this site's own update WITHOUT masks.")
    yield _item(
        f"A class with fewer than {least} images here is left out of statistics by class, unless "
        "the other sites add enough images of it to the same sum."
    )
    yield _item(
        f"It trains on a class only if it has at least {cover} images of it, or if the sum holds "
        f"at least {cover} besides those of any one site."
        if cover
        else "It trains on every class, even one of a single image that no other site has."
    )


def _refusals(history: History) -> Iterator[str]:
    if history.refusals:
        yield _text("In place of an answer, the server was told:")
        yield from _latest({f'"{why}"': span for why, span in history.refusals.items()}, "time", 0)
    if (unanswered := history.requests.count - history.replies) > 0:
        yield _text(
            f"{_count(unanswered, 'request')} got no reply: the site was stopped, or is at work."
        )
    elif not history.refusals:
        yield _text("Nothing.")


def _not_protected(settings: SiteSettings, roster: Roster, history: History) -> Iterator[str]:
    """What follows from this site's own log and settings comes first."""
    if settings.single_updates or _single_updates(history):
        yield _item(
            "This site's own update, when it leaves without masks. It can show which classes and "
            "images the site has, and images can be partly rebuilt from it."
        )
    if settings.cover is not None and settings.cover < SITE_MIN_CLASS_COUNT:
        yield _item("This site's rare classes. An update can point to the few images of one.")
    if settings.plugins:
        yield _item("Whatever the plug-ins do. They can read and send all that this account can.")
    if len(roster) == 2 or any(len(sites) == 2 for sites in history.opened):
        yield _item("This site's update from another site, in each sum that is over just the two.")
    yield from map(_item, NOT_PROTECTED)


def _latest(spans: dict[str, Span], unit: str, depth: int) -> Iterator[str]:
    ordered = sorted(spans.items(), key=lambda each: each[1].last)
    if earlier := ordered[:-MOST_ROWS]:
        yield _item(f"{len(earlier):,} earlier ones, which are in the log", depth)
    for label, span in ordered[-MOST_ROWS:]:
        yield _item(f"{label}: {_count(span.count, unit)}, {_when(span)}", depth)


def _when(span: Span) -> str:
    first, last = (time[:16].replace("T", " ") for time in (span.first, span.last))
    return f"at {first}" if first == last else f"from {first} to {last}"


def _count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {re.sub('y$', 'ie', noun)}s"


def _names(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _text(text: str, first: str = "  ", rest: str = "  ") -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def _item(text: str, depth: int = 0) -> str:
    indent = "  " * (depth + 1)
    return _text(text, f"{indent}- ", f"{indent}  ")
