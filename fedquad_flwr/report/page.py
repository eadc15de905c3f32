"""One self-contained HTML page of tables and figures."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import jinja2
import yaml

from fedquad_flwr.report.canvas import Plot
from fedquad_flwr.report.table import Table, printable


@dataclass(frozen=True)
class Section:
    title: str
    tables: Sequence[Table] = ()
    plots: Sequence[Plot] = ()
    links: Sequence[tuple[str, str]] = ()
    folded: bool = False


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    sections: Sequence[Section]
    cards: Sequence[tuple[str, str, str]] = ()  # a name, a value and a remark
    alert: str | None = None

    @property
    def plots(self) -> list[Plot]:
        return [plot for section in self.sections for plot in section.plots]

    @cached_property
    def svgs(self) -> dict[str, bytes]:
        return {plot.name: plot.render("svg") for plot in self.plots}

    def standalone(self, context: str) -> "Page":
        """With figures that each say what they show, and of which settings."""
        sections = [
            replace(each, plots=[plot.standalone(context) for plot in each.plots])
            for each in self.sections
        ]
        return replace(self, sections=sections)

    def html(self) -> str:
        images = {name: b64encode(svg).decode() for name, svg in self.svgs.items()}
        return _template().render(page=self, images=images)


@cache
def _template() -> jinja2.Template:
    source = yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.CSafeLoader)["html"]
    return jinja2.Environment(autoescape=True, finalize=printable).from_string(source)
