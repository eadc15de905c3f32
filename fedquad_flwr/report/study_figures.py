"""Figures that compare a study's runs, each with its mean and sd over seeds."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from matplotlib.axes import Axes

from fedquad_flwr.report import draw, run_figures
from fedquad_flwr.report.canvas import Plot, add_legend, colour, entry, panels, shorten
from fedquad_flwr.report.settings import label
from fedquad_flwr.report.study import GEOMETRY, PROTOCOLS, Group, Study, arrange, untrained
from fedquad_flwr.report.study_tables import ACCURACY, CENTRES, networks, privacy_in_words

MOST_PANELS = 12
EPSILON = "privacy.epsilon"
SPREAD = "Mean and one sd over seeds."


class Figures:
    """A study's figures. An approach (a row of its tables) has the same colour in each."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.approaches = arrange(study.groups, study.approach_keys)
        self.index = {group: n for n, groups in enumerate(self.approaches) for group in groups}
        self.scenarios = arrange(study.groups, study.scenario_keys)
        # For figures of one scenario: the most skewed of those with the most approaches.
        self.featured = max(reversed(self.scenarios), key=len)

    def learning_curves(self) -> Iterator[Plot]:
        shown = self.scenarios[:MOST_PANELS]
        for key, name in PROTOCOLS.items():
            if not any(len(g.curve("accuracy", key)) > 1 for groups in shown for g in groups):
                continue
            figure, all_axes = panels(len(shown), size=(2.75, 1.9) if shown[1:] else (4.2, 2.6))
            for axes, groups in zip(all_axes, shown, strict=True):
                self._curves(axes, groups, "accuracy", key)
                draw.describe(axes, self.study.scenario(groups[0]), "round", "accuracy (%)")
            limits = [axes.get_ylim() for axes in all_axes if axes.lines]
            for axes in all_axes:
                axes.set_ylim(np.min(limits), np.max(limits))
            add_legend(figure)
            caption = SPREAD + _part(len(shown), len(self.scenarios))
            yield Plot(f"learning-{key}", f"Learning curves, by {name}", caption, figure)

    def against_skew(self) -> Iterator[Plot]:
        for key in ("partition.alpha", "partition.classes_per_client"):
            others = [each for each in self.study.scenario_keys if each != key]
            skewed = [group for group in self.study.groups if key in group.settings]
            rows = [row for row in arrange(skewed, others) if len(arrange(row, [key])) > 1]
            protocols = [p for p in PROTOCOLS if any(g.stat("accuracy", p) for g in skewed)]
            if not rows or not protocols:
                continue
            shown = rows[:MOST_PANELS]
            figure, all_axes = panels(len(shown) * len(protocols), len(protocols))
            each_axes = iter(all_axes)
            for groups in shown:
                for protocol in protocols:
                    axes, name = next(each_axes), PROTOCOLS[protocol]
                    self._skew_panel(axes, groups, key, protocol)
                    title = f"{name}, {label(groups[0].settings, others)}".removesuffix(", ")
                    draw.describe(axes, title, key.removeprefix("partition."), "accuracy (%)")
            add_legend(figure)
            caption = f"Skew grows to the right. {SPREAD}{_part(len(shown), len(rows))}"
            yield Plot(f"skew-{key.split('.')[1]}", "Accuracy against skew", caption, figure)

    def against_epsilon(self) -> Iterator[Plot]:
        """For the scenarios whose runs asked for several epsilons, counting no privacy as one."""
        rows = [row for row in self.scenarios if len(arrange(row, [EPSILON])) > 1]
        private = [group for row in rows for group in row if group.privacy]
        measures = [m for m in (*ACCURACY, CENTRES) if any(g.stat(*m.path) for g in private)]
        if not measures:
            return
        shown = rows[:MOST_PANELS]
        figure, all_axes = panels(len(shown) * len(measures), len(measures), (3.6, 2.3))
        for axes, (groups, measure) in zip(all_axes, product(shown, measures), strict=True):
            self._epsilon_panel(axes, groups, measure.path)
            draw.describe(axes, self.study.scenario(groups[0]), "epsilon spent", measure.title)
        add_legend(figure)
        deltas = ", ".join(sorted({privacy_in_words(group)[1] for group in private}))
        caption = f"At delta {deltas}. Level lines have no privacy. {SPREAD}"
        caption += _part(len(shown), len(rows))
        yield Plot("epsilon", "Accuracy against epsilon", caption, figure)

    def inter_intra(self) -> Iterator[Plot]:
        scenarios = [g for g in self.scenarios if any(e.stat("embedding", "intra") for e in g)]
        if not scenarios:
            return
        shown = scenarios[:MOST_PANELS]
        names = [self.study.scenario(groups[0]).split(", ") for groups in shown]
        names = [[shorten(part, 14) for part in name[:4]] for name in names]
        narrow = len(shown) <= 3
        size, below = (2.75, 1.9) if narrow else (9.9, 1.6), 0.2 + 0.15 * max(map(len, names))
        figure, all_axes = panels(3, 3 if narrow else 1, size, (0.7, below))
        for axes, key in zip(all_axes, GEOMETRY, strict=False):
            self._bars(axes, shown, key)
            axes.set_xticks(range(len(shown)), ["\n".join(name) for name in names], fontsize=8)
            draw.describe(axes, GEOMETRY[key])
        add_legend(figure)
        caption = f"Distances between the final test embeddings. {SPREAD}"
        caption += _part(len(shown), len(scenarios))
        yield Plot("inter-intra", "Inter-class and intra-class distance", caption, figure)

    def geometry_curves(self) -> Iterator[Plot]:
        groups = self.featured
        for source, title in (
            ("embedding", "The global model's embeddings over the rounds"),
            ("local_embedding", "Local models' embeddings just before aggregation"),
        ):
            if keys := [key for key in GEOMETRY if any(g.curve(source, key) for g in groups)]:
                figure, all_axes = panels(len(keys))
                for axes, key in zip(all_axes, keys, strict=True):
                    self._curves(axes, groups, source, key)
                    draw.describe(axes, GEOMETRY[key], "round")
                add_legend(figure)
                caption = f"For {self.study.scenario(groups[0])}. {SPREAD}"
                yield Plot(f"{source.replace('_', '-')}-rounds", title, caption, figure)

    def final_models(self) -> Iterator[Plot]:
        groups = self.featured
        runs = [(self.study.approach(group), group.runs[0]) for group in groups[:MOST_PANELS]]
        which = f"The first seed of {self.study.scenario(groups[0])}."
        which += _part(len(runs), len(groups))
        yield from run_figures.embeddings(runs, which)
        yield from run_figures.confusion(runs, which)

    def clients(self) -> Iterator[Plot]:
        runs = [(self.study.scenario(g[0]), g[0].runs[0]) for g in self.scenarios[:6]]
        which = "One run of each setting." + _part(len(runs), len(self.scenarios))
        yield from run_figures.split(runs, which)
        yield from run_figures.participation(runs, which)

    def _curves(self, axes: Axes, groups: list[Group], *path: str) -> None:
        for group in groups:
            draw.line(axes, group.curve(*path), self.study.approach(group), self.index[group])

    def _skew_panel(self, axes: Axes, groups: list[Group], key: str, protocol: str) -> None:
        values = sorted({group.settings[key] for group in groups}, reverse=True)
        for approach in arrange(groups, self.study.approach_keys):
            stats = {values.index(g.settings[key]): g.stat("accuracy", protocol) for g in approach}
            points = {x: stat for x in sorted(stats) if (stat := stats[x])}
            draw.line(axes, points, self.study.approach(approach[0]), self.index[approach[0]])
        for name, network in networks(self.study, groups):
            if floor := untrained(network, "accuracy", protocol):
                ends = [0, len(values) - 1]
                axes.plot(ends, [floor.mean] * 2, "--", color="grey", lw=1, label=entry(name))
        axes.set_xticks(range(len(values)), ["IID" if v == math.inf else f"{v:g}" for v in values])

    def _epsilon_panel(self, axes: Axes, groups: list[Group], path: tuple[str, ...]) -> None:
        keys = [key for key in self.study.approach_keys if key not in (EPSILON, "privacy.delta")]
        keys = list(dict.fromkeys([*keys, "privacy.unit"]))
        ticks: set[float] = set()
        for index, approach in enumerate(arrange(self.study.groups, keys)):
            name, points = label(approach[0].settings, keys), {}
            for group in (group for group in approach if group in groups):
                if (stat := group.stat(*path)) and group.privacy:
                    points[group.privacy["epsilon"]] = stat
                    ticks.add(group.settings[EPSILON])
                elif stat:
                    words = entry(f"{name}, no privacy")
                    axes.axhline(stat.mean, ls="--", lw=1, color=colour(index), label=words)
            draw.line(axes, dict(sorted(points.items())), name, index)
        axes.set_xscale("log")
        axes.set_xticks(sorted(ticks), [f"{each:g}" for each in sorted(ticks)])
        axes.minorticks_off()

    def _bars(self, axes: Axes, scenarios: list[list[Group]], key: str) -> None:
        width = 0.8 / len(self.approaches)
        for index, approach in enumerate(self.approaches):
            bars = [
                (place - 0.4 + (index + 0.5) * width, stat.mean, stat.sd or math.nan)
                for place, groups in enumerate(scenarios)
                for group in groups
                if group in approach and (stat := group.stat("embedding", key))
            ]
            if bars:
                x, mean, sd = np.array(bars).T
                name = entry(self.study.approach(approach[0]))
                axes.bar(x, mean, width * 0.9, color=colour(index), label=name)
                axes.vlines(x, mean - sd, mean + sd, color="black", lw=0.9)
        for place, groups in enumerate(scenarios):
            for name, network in networks(self.study, groups):
                if floor := untrained(network, "embedding", key):
                    ends = [place - 0.45, place + 0.45]
                    axes.plot(ends, [floor.mean] * 2, "--", c="black", lw=0.9, label=entry(name))
        axes.grid(True, axis="y")


def _part(shown: int, total: int) -> str:
    return f" The first {shown} of {total} settings." if shown < total else ""
