"""Everything that `fedquad report` makes of a study."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from fedquad_flwr.report.baseline import baseline_tables, compare, interval_tables
from fedquad_flwr.report.canvas import drawing
from fedquad_flwr.report.label_table import label_tables
from fedquad_flwr.report.output import FIGURES, write_files
from fedquad_flwr.report.page import Page, Section
from fedquad_flwr.report.paper import paper_tables
from fedquad_flwr.report.run_page import run_page
from fedquad_flwr.report.site_table import site_tables
from fedquad_flwr.report.study import Study, shared
from fedquad_flwr.report.study_csv import csv_rows
from fedquad_flwr.report.study_figures import Figures
from fedquad_flwr.report.study_tables import (
    ACCURACY,
    BALANCED,
    BINARY,
    CALIBRATION,
    CENTRES,
    EMBEDDING,
    MEAN_AUROC,
    PERSONAL,
    RETRIEVAL,
    VALIDATION,
    following_table,
    left_out_table,
    measure_tables,
    privacy_table,
)
from fedquad_flwr.report.table import Table, as_latex, as_markdown
from fedquad_flwr.report.target import target_tables
from fedquad_flwr.spreadsheets import write_rows

LEGEND = "Scores are on the test images: the mean ± the sample sd over n seeds."


class StudyReport:
    def __init__(
        self,
        study: Study,
        whole_paper: bool,
        baseline: str | None = None,
        targets: Sequence[float] = (),
    ) -> None:
        self.study, self.targets = study, targets
        self.comparisons = [] if baseline is None else compare(study, baseline)
        self.asked = [*baseline_tables(study, self.comparisons), *target_tables(study, targets)]
        self.intervals = list(interval_tables(study))
        self.accuracy = [
            *measure_tables(study, [MEAN_AUROC]),
            *label_tables(study),
            *measure_tables(study, [*ACCURACY, CENTRES, *BINARY, *PERSONAL]),
            *privacy_table(study),
            *measure_tables(study, [CALIBRATION]),
            *site_tables(study),
        ]
        self.paper = list(paper_tables(study, whole_paper))
        self.ratio = list(measure_tables(study, [*RETRIEVAL, EMBEDDING[0]]))
        self.more = list(measure_tables(study, [VALIDATION, *BALANCED, *EMBEDDING[1:]]))
        self.cautions = [*following_table(study), *left_out_table(study)]

    def headline_tables(self) -> list[Table]:
        """What the terminal shows."""
        return [*self.accuracy, *self.ratio, *self.paper, *self.asked, *self.cautions]

    def write(self, folder: Path) -> None:
        study = self.study
        every = self.accuracy + self.asked + self.intervals + self.paper + self.ratio
        every += self.more + self.cautions
        spreadsheet = io.StringIO()
        write_rows(spreadsheet, csv_rows(study, self.comparisons, self.targets))
        files: dict[str, bytes | str] = {
            "report.csv": spreadsheet.getvalue().encode(errors="replace"),
            "report.md": "\n".join([f"{LEGEND}\n", *map(as_markdown, every)]),
            "report.tex": "\n".join([f"% Needs booktabs. {LEGEND}\n", *map(as_latex, every)]),
        }
        with drawing():
            page = self._run_page() if len(study.runs) == 1 else self._page(folder)
            page = page.standalone(shared(study.groups))
            files["report.html"] = page.html()
            for plot in page.plots:
                files[f"{FIGURES}/{plot.name}.svg"] = page.svgs[plot.name]
                files[f"{FIGURES}/{plot.name}.pdf"] = plot.render("pdf")
        write_files(folder, files)

    def _run_page(self) -> Page:
        page = run_page(self.study.runs[0])
        more = [
            Section("Comparisons", self.asked),
            Section("The paper", self.paper),
            Section("Other runs", self.cautions),
        ]
        return replace(page, sections=[*more, *page.sections])

    def _page(self, folder: Path) -> Page:
        study, figures = self.study, Figures(self.study)
        accuracy = [*figures.against_skew(), *figures.against_epsilon(), *figures.learning_curves()]
        geometry = [*figures.inter_intra(), *figures.geometry_curves()]
        sections = [
            Section("Accuracy", self.accuracy, accuracy),
            Section("Comparisons", self.asked),
            Section("Intervals over the seeds", self.intervals, folded=True),
            Section("The paper", self.paper),
            Section("Embeddings", self.ratio, [*geometry, *figures.final_models()]),
            Section("Clients", plots=list(figures.clients())),
            Section("Validation, balanced accuracy, distances and rank", self.more, folded=True),
            Section("Runs", self.cautions, links=list(self._links(folder))),
        ]
        title = f"{len(study.runs)} runs over {', '.join(study.swept) or 'seeds'}"
        subtitle = f"{shared(study.groups)}. {LEGEND}".removeprefix(". ")
        alert = f"{len(study.left_out)} more left out: see Runs." if study.left_out else None
        return Page(title, subtitle, sections, alert=alert)

    def _links(self, folder: Path) -> Iterator[tuple[str, str]]:
        for group in self.study.groups:
            for run in group.runs:
                if (page := run.folder / "report.html").exists():
                    address = quote(os.fsencode(os.path.relpath(page, folder.resolve())))
                    yield f"{self.study.name(group)}, seed={run.seed}", address
