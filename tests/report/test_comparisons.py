"""Intervals, tests against a baseline, the cost of a target, and privacy."""

import csv
import json

import numpy as np
import pytest
from scipy import stats

from fedquad_flwr.cli import main
from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.report.baseline import compare
from fedquad_flwr.report.canvas import drawing
from fedquad_flwr.report.run_page import run_page
from fedquad_flwr.report.runs import find_runs, read_run
from fedquad_flwr.report.significance import holm
from fedquad_flwr.report.study import Study
from fedquad_flwr.report.study_csv import csv_rows
from fedquad_flwr.report.study_figures import Figures
from fedquad_flwr.report.study_tables import privacy_table
from fedquad_flwr.report.target import cost_of, target_tables

SCORES = {
    "fedavg": [50, 55, 61, 47],
    "fedquad": [52, 57.5, 62.8, 49.1],
    "moon": [49, 58, 60, 46, 99],  # whose last seed has no pair
}


def study_of(make_run, scores, **settings):
    return Study(
        [
            make_run(method, accuracy, seed=seed, **settings)
            for method, by_seed in scores.items()
            for seed, accuracy in enumerate(by_seed)
        ]
    )


def rewrite_lines(folder, changes):
    path = folder / "metrics.jsonl"
    lines = zip(path.read_text().splitlines(), changes, strict=True)
    path.write_text("".join(json.dumps(json.loads(old) | new) + "\n" for old, new in lines))
    return folder


def test_the_command_agrees_with_scipy(make_run, tmp_path, capsys):
    study_of(make_run, SCORES)
    assert main(["report", str(tmp_path), "--baseline", "fedavg", "--target", "24"]) == 0
    printed = capsys.readouterr().out
    assert "higher" in printed and "not shown to differ" in printed and "3 of 4" in printed
    with (tmp_path / "report.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["measure"] == "accuracy.head"]
    rows = {(row["method.name"], row["of"]): row for row in rows}

    def numbers(method, of, *columns):
        return pytest.approx([float(rows[method, of][column]) for column in columns])

    ours = SCORES["fedquad"]
    expected = stats.t.interval(0.95, 3, np.mean(ours), stats.sem(ours))
    assert list(expected) == numbers("fedquad", "trained", "low", "high")
    assert "[{:.2f}, {:.2f}]".format(*expected) in (tmp_path / "report.html").read_text()
    for method, tests_left in (("fedquad", 2), ("moon", 1)):
        test = stats.ttest_rel(SCORES[method][:4], SCORES["fedavg"])
        expected = [*test.confidence_interval(), test.pvalue, tests_left * test.pvalue]
        assert expected == numbers(method, "minus fedavg", "low", "high", "p", "holm_p")


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert holm([0.7, 0.6]) == [1, 1]


def test_there_is_no_test_without_three_seeds_and_a_spread(make_run):
    scores = {"fedavg": [50, 51, 52], "fedquad": [60, 61.01], "moon": [49.9, 50.9, 51.9]}
    found = compare(study_of(make_run, scores | {"same": [50, 51, 52]}), "fedavg")[:3]
    assert [(each.verdict, each.p) for each in found] == [
        ("too few seeds", None),
        ("no spread to test", None),
        ("not shown to differ", 1),
    ]


def test_a_baseline_is_paired_within_the_other_settings(make_run, tmp_path):
    for lr, alpha, floor in ((0.1, 0.5, 10), (0.2, 0.5, 20), (0.1, 0.1, 30), (0.2, 0.1, 40)):
        scores = {"fedavg": [floor], "fedquad": [floor + 1]}
        study_of(make_run, scores, local__lr=lr, partition__alpha=alpha)
    study = Study(find_runs([tmp_path]))
    assert {each.difference.mean for each in compare(study, "fedavg")} == {1}
    assert {each.difference.mean for each in compare(study, "fedavg, local.lr=0.1")} == {1, 10, 11}
    with pytest.raises(FedQuadError, match="The rows are 'fedavg, local"):
        compare(study, "fedprox")
    make_run("fedquad", local__lr=0.1, method__beta=9)
    with pytest.raises(FedQuadError, match="several rows"):
        compare(Study(find_runs([tmp_path])), "fedquad")


def test_rounds_and_bytes_to_a_target(make_run):
    folders = []
    for seed, curve in enumerate([[None, 40, 20, 60], [None, 10, 45, 50]]):
        lines = [{"accuracy": {"head": x}, "bytes": {"down": 10**6, "up": 10**6}} for x in curve]
        summary = {"bytes": {"down": 4 * 10**6, "up": 9 * 10**6}}  # with a read-out
        folders.append(rewrite_lines(make_run(seed=seed, rounds=4, summary=summary), lines))
    study = Study(folders)
    assert [table.rows[0][1:] for table in target_tables(study, [40, 50, 55])] == [
        ["2 of 2", "2.5 ± 0.7 (n=2)", "5.0 ± 1.4 (n=2)"],
        ["2 of 2", "4.0 ± 0.0 (n=2)", "13.0 ± 0.0 (n=2)"],
        ["1 of 2", "not reached", ""],
    ]
    headless = rewrite_lines(make_run("supcon"), [{"centres_accuracy": x} for x in (30, 50)])
    assert cost_of(Study([headless]).groups[0], 40).rounds.mean == 2


def test_the_epsilon_spent_is_shown_and_drawn(make_run):
    folders = [make_run("fedavg", 80)]
    for unit, asked, spent in (("image", 1, 0.9901), ("image", 8, 7.5), ("client", 8, 7.0)):
        summary = {"privacy": {"epsilon": spent, "delta": 1e-5, "unit": unit}}
        # The learning rate follows epsilon, and must not stand for it.
        settings = {"privacy__epsilon": asked, "privacy__unit": unit, "local__lr": asked / 10}
        run = make_run("fedavg", 50 + spent, summary, **settings)
        folders.append(rewrite_lines(run, [{"clients": [], "images": None, "loss": None}] * 2))
    study = Study(folders)
    [table] = privacy_table(study)
    assert [row[1:] for row in table.rows] == [
        ["no guarantee", "", ""],
        ["0.991", "1e-05", "image"],
        ["7", "1e-05", "client"],
        ["7.5", "1e-05", "image"],
    ]
    header, *rows = csv_rows(study)
    at = header.index("epsilon")
    assert {tuple(row[at : at + 3]) for row in rows} >= {(0.9901, 1e-5, "image"), (None,) * 3}
    with drawing():
        [plot] = Figures(study).against_epsilon()
        assert not list(Figures(Study(folders[2:])).against_epsilon())
        page = run_page(read_run(folders[1]))
        assert "at delta 1e-05, for each image" in page.html()
    lines = {line.get_label(): line.get_xydata().tolist() for line in plot.figure.axes[0].lines}
    assert lines == {
        " fedavg, no privacy": [[0, 80], [1, 80]],
        " fedavg, privacy.unit=client": [[7, 57]],
        " fedavg, privacy.unit=image": [[0.9901, 50.9901], [7.5, 57.5]],
    }
