"""A site's log, added up in one pass. Its memory follows the runs, and not the lines."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from fedquad_flwr.deployment.site_log import Line, read_log


@dataclass
class Span:
    """How often something happened, and when it first and last did."""

    count: int = 0
    first: str = ""
    last: str = ""

    def add(self, time: str) -> None:
        self.count, self.first, self.last = self.count + 1, self.first or time, time


@dataclass
class Sent:
    """The replies to one kind of query. A field is known by its name and whether it was masked."""

    replies: int = 0
    times: Counter[tuple[str, bool]] = field(default_factory=Counter)
    bytes: Counter[tuple[str, bool]] = field(default_factory=Counter)


class History:
    def __init__(self, home: Path) -> None:
        self.requests, self.replies, self.torn_lines = Span(), 0, 0
        self.runs = defaultdict[str, Span](Span)
        self.refusals = defaultdict[str, Span](Span)  # by the reason that the server was given
        self.sent = defaultdict[str, Sent](Sent)  # by the kind of query
        self.masked_replies = 0
        self.opened = Counter[tuple[str, ...]]()  # the sums that it helped to open, by their sites
        self.classes: dict[str, None] = {}  # every class name that has left, in order
        for line in read_log(home):
            if line is None:
                self.torn_lines += 1
            elif line["event"] == "request":
                self.requests.add(line["time"])
                if line["run"] is not None:
                    self.runs[str(line["run"])].add(line["time"])
            else:
                self._add_reply(line)

    def _add_reply(self, line: Line) -> None:
        self.replies += 1
        if "refused" in line:
            self.refusals[line["refused"]].add(line["time"])
            return
        self.masked_replies += "sites" in line
        if "opened_for" in line:
            self.opened[tuple(line["opened_for"])] += 1
        sent = self.sent[line["query"]]
        sent.replies += 1
        for each in line["fields"]:
            key = each["name"], each["masked"]
            sent.times[key] += 1
            sent.bytes[key] += each["bytes"]
            if each["name"] == "classes":
                self.classes |= dict.fromkeys(each["value"])
