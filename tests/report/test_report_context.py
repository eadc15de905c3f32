"""What a report says of its runs: their settings, their data and their positive class."""

import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file
from scipy.stats import binomtest

from fedquad_flwr.cli import main
from fedquad_flwr.report import study_tables
from fedquad_flwr.report.run_page import write_run_page
from fedquad_flwr.report.runs import find_runs
from fedquad_flwr.report.study import Study
from fedquad_flwr.report.table import as_text

OWN = {"data__name": "custom", "data__path": "/scans"}
SITE = {"train_images": 90, "test_images": 20, "accuracy": 85, "local_only": {"own": 60, "all": 40}}


def head_table(*folders):
    return next(study_tables.measure_tables(Study(find_runs(folders)), study_tables.ACCURACY))


def csv_of(folder):
    return list(csv.DictReader((folder / "report.csv").read_text().splitlines()))


def as_format_1(folder):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    for group, key in (("data", "rules"), ("eval", "calibrate"), ("eval", "scores")):
        config[group].pop(key, None)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


def two_classes(positive, sensitivity=70):
    binary = {"positive": positive, "auroc": 0.9, "sensitivity": sensitivity, "specificity": 60}
    return {"classes": ["ill", "well"], "summary": {"binary": binary}}


def test_every_table_figure_and_row_names_the_settings_that_were_not_swept(
    make_run, tmp_path, capsys
):
    for method in ("fedavg", "fedquad"):
        make_run(method, partition__alpha=0.37, local__lr=0.025, rounds=0)
    assert main(["report", str(tmp_path)]) == 0
    texts = [each for each in capsys.readouterr().out.split("\n\n") if "---" in each]
    texts += (tmp_path / "report.md").read_text().split("## ")[1:]
    texts += (tmp_path / "report.tex").read_text().split(r"\caption")[1:]
    figures = list((tmp_path / "report-figures").glob("*.svg"))
    texts += [" ".join(ElementTree.parse(each).getroot().itertext()) for each in figures]
    assert figures
    for text in texts:
        assert all(each in text for each in ("digits", "clients=10", "alpha=0.37", "lr=0.025"))
    assert {(row["partition.alpha"], row["local.lr"]) for row in csv_of(tmp_path)} == {
        ("0.37", "0.025")
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"summary": {"sites": {"east": SITE}}},
        {"summary": {"mode": "deployment"}, "partition__name": "pooled"},
        {"partition__name": "classes"},
        {"partition__name": "saved", "partition__path": "/split"},
        {"clients": 1},
    ],
)
def test_alpha_is_not_shown_where_no_split_used_it(make_run, settings):
    folder = make_run(rounds=0, output=None, **settings)
    (folder / "analysis.npz").unlink()
    write_run_page(folder)
    assert "alpha" not in (folder / "report.html").read_text() + as_text(head_table(folder))


def test_beside_a_split_by_site_alpha_stands_over_its_own_column(make_run):
    table = head_table(make_run(), make_run(summary={"sites": {"east": SITE}}))
    assert sorted(table.header[1:]) == ["dirichlet, alpha=0.5", "sites"]
    assert "alpha" not in table.context


def test_a_methods_own_settings_are_shown_whether_or_not_the_methods_agree(make_run):
    changed = make_run("fedquad", method__beta=2.0)
    assert "beta=2.0" in head_table(changed, make_run("fedavg")).context
    (table,) = study_tables.following_table(Study([changed, make_run("fedquad_no_ce")]))
    assert table.rows == [["fedquad", "2.0"], ["fedquad_no_ce", "0.5"]]


def test_a_site_has_both_scores_with_intervals(make_run, capsys):
    folder = make_run(summary={"sites": {"east": SITE}, "test_images": 50}, accuracy=80, rounds=0)
    (folder / "analysis.npz").unlink()
    assert main(["report", str(folder)]) == 0
    [line] = [each for each in capsys.readouterr().out.splitlines() if each.startswith("east")]
    for right, images in ((17, 20), (12, 20), (40, 50), (20, 50)):
        low, high = 100 * np.array(binomtest(right, images).proportion_ci(method="wilson"))
        assert f"{100 * right / images:.2f} [{low:.1f}, {high:.1f}]" in line
    [row] = [row for row in csv_of(folder) if row["measure"] == "sites.local_only.all"]
    assert (float(row["low"]), float(row["high"])) == pytest.approx((low, high))


def test_each_positive_class_has_its_own_tables_and_is_named_in_the_csv(make_run, tmp_path):
    make_run(**two_classes("well", 70), rounds=0)
    make_run(**two_classes("well", 80), rounds=0, seed=1, eval__positive_class="well")
    make_run(**two_classes("ill", 20), rounds=0, seed=2, eval__positive_class="ill")
    found = study_tables.measure_tables(Study(find_runs([tmp_path])), study_tables.BINARY[1:2])
    assert {table.title.rpartition(", ")[2]: [row[1] for row in table.rows] for table in found} == {
        "positive class: ill": ["20.00 (n=1)"],
        "positive class: well": ["75.00 ± 7.07 (n=2)"],
    }
    for path in tmp_path.rglob("analysis.npz"):
        path.unlink()
    assert main(["report", str(tmp_path)]) == 0
    rows = [row for row in csv_of(tmp_path) if row["measure"] == "binary.sensitivity"]
    assert {row["positive_class"]: row["mean"] for row in rows} == {"ill": "20.0", "well": "75.0"}


@pytest.mark.parametrize("method", ["fedavg", "fedquad"])
def test_runs_on_other_images_at_the_same_path_get_a_column_of_their_own(make_run, method):
    old = make_run("fedavg", 40, {"data_id": "a" * 32}, **OWN)
    new = make_run(method, 90, {"data_id": "b" * 32}, seed=1, **OWN)
    table = head_table(old, new)
    assert table.header[1:] == ["data.id=aaaaaaaa", "data.id=bbbbbbbb"]
    assert (table.rows[0][1], table.rows[-2][2]) == ("40.00 (n=1)", "90.00 (n=1)")


def test_other_images_are_named_even_where_another_setting_parts_the_columns(make_run):
    old = make_run(summary={"data_id": "a" * 32}, partition__alpha=1.0, **OWN)
    new = make_run(summary={"data_id": "b" * 32}, **OWN)
    header = head_table(old, new).header
    assert header[1:] == ["alpha=1.0, data.id=aaaaaaaa", "alpha=0.5, data.id=bbbbbbbb"]


def test_runs_on_a_moved_copy_are_averaged(make_run):
    same = {"data_id": "a" * 32}
    here = make_run(accuracy=40, summary=same, **OWN)
    there = make_run(accuracy=42, summary=same, seed=1, **OWN | {"data__path": "/moved"})
    assert head_table(here, there).rows[0] == ["fedavg", "41.00 ± 1.41 (n=2)"]


def test_format_1_runs_without_checkpoints_are_told_apart_by_their_pixels(make_run):
    folders = [as_format_1(make_run(seed=seed, **OWN)) for seed in range(3)]
    for folder, mean in zip(folders, (90.5, 90.5, 31.0), strict=True):
        header = json.dumps({"spec": {"mean": [mean], "std": [9.0]}})
        save_file({}, folder / "model.safetensors", {"fedquad": header})
    assert sorted(len(group.runs) for group in Study(folders).groups) == [1, 2]


@pytest.mark.parametrize(("method", "groups"), [("fedavg", 1), ("moon", 2)])
def test_formats_are_averaged_unless_the_method_changed(make_run, method, groups):
    old, new = {}, {}
    if method == "moon":
        term = {"type": "ModelContrast"}
        old = {"method__terms": {"contrast": term}}
        new = {
            "method__terms": {"contrast": term | {"first_visit": "x"}},
            "method__first_visit": "x",
        }
    folders = [as_format_1(make_run(method, **old))]
    folders.append(make_run(method, seed=1, summary={"data_id": "a" * 32}, **new))
    assert len({row[0] for row in head_table(*folders).rows[:-1]}) == groups
    assert len(Study(folders).groups) == groups


def test_a_score_that_was_not_asked_for_is_said_to_be_not_computed(make_run):
    summary = {"accuracy": {"head": None, "knn": 50, "probe": None}}
    knn_alone = make_run(summary=summary, eval__scores=["knn"])
    [only] = study_tables.measure_tables(Study([knn_alone]), study_tables.ACCURACY)
    assert "kNN" in only.title
    assert head_table(knn_alone, make_run("fedquad")).rows[0] == ["fedavg", "not computed"]


def test_calibration_error_is_shown_and_an_uncalibrated_model_is_marked(make_run):
    def calibrated(temperature):
        found = {"temperature": temperature, "source": "held-out images", "images": 70}
        return {"calibration_error": 2.5, "calibration": found}

    folders = [make_run(summary=calibrated(1.5)), make_run("moon", summary=calibrated(None))]
    [table] = study_tables.measure_tables(Study(folders), [study_tables.CALIBRATION])
    assert table.rows == [["fedavg", "2.50 (n=1)"], ["moon", "2.50 (n=1), uncalibrated"]]


def test_a_split_names_its_default_alpha_too(tmp_path, capsys):
    assert main(["partition", "clients=3", f"output={tmp_path}"]) == 0
    for text in (capsys.readouterr().out, (tmp_path / "split.html").read_text()):
        assert "digits, clients=3, dirichlet, alpha=0.5" in text
