import math

import pytest

from fedquad_flwr.report import study_tables
from fedquad_flwr.report.paper import cells, paper_tables
from fedquad_flwr.report.runs import find_runs
from fedquad_flwr.report.site_table import site_tables
from fedquad_flwr.report.study import Study
from fedquad_flwr.report.table import Table, as_latex, as_markdown, as_text

PAPER = {"data__name": "cifar10", "rounds": 20}


def accuracy_tables(*folders):
    return list(study_tables.measure_tables(Study(find_runs(folders)), study_tables.ACCURACY))


def test_mean_and_sample_sd_by_protocol_over_the_untrained_floor(make_run, tmp_path):
    for seed, accuracy in enumerate([50, 52, 57]):
        make_run("fedquad", accuracy, seed=seed, runtime__threads=seed)
    make_run("supcon", 40)
    make_run("fedquad", 70, partition__name="iid")
    head, knn, _ = accuracy_tables(tmp_path)
    assert head.header == ["method", "IID", "alpha=0.5"]
    assert head.rows == [
        ["fedquad", "70.00 (n=1)", "53.00 ± 3.61 (n=3)"],
        ["supcon", "not run", "none"],
        ["untrained", "10.00 (n=1)", "12.00 ± 2.00 (n=3)"],
    ]
    assert knn.rows[1] == ["supcon", "not run", "41.00 (n=1)"]
    assert knn.rows[2][2] == "13.00 ± 2.00 (n=3)"


def test_keys_that_follow_from_the_method_are_not_swept(make_run, tmp_path):
    for method in ("fedavg", "fedquad", "moon"):
        make_run(method)
    assert Study(find_runs([tmp_path])).swept == ["method.name"]
    make_run("fedquad", method__beta=1.0)
    assert Study(find_runs([tmp_path])).swept == ["method.name", "method.beta"]


def test_an_unfair_setting_is_shown_even_if_it_follows_from_the_method(make_run):
    study = Study([make_run("fedavg", local__lr=0.1), make_run("fedquad")])
    (table,) = study_tables.following_table(study)
    assert [table.header, *table.rows] == [
        ["runs", "local.lr"],
        ["fedavg", "0.1"],
        ["fedquad", "0.001"],
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"local__lr": 0.1},
        {"data__path": "/other"},
        {"method__terms": {"mine": {"weight": 2}}},
        {"classes": "xyz"},
        {"summary": {"sites": {"east": {"accuracy": 1}}}},
        {"summary": {"precision": "bf16"}},
        {"summary": {"mode": "deployment"}},
    ],
)
def test_runs_that_differ_in_more_than_the_seed_stay_apart(make_run, change):
    study = Study([make_run(), make_run(seed=1, **change)])
    assert len({study.name(group) for group in study.groups}) == 2


def test_nothing_counts_twice_and_what_is_left_out_is_listed(make_run, tmp_path):
    first = make_run(accuracy=50)
    make_run(accuracy=99, runtime__nodes=8)
    make_run(seed=1, summary={"status": "failed", "error": "no disk"})
    running = make_run(seed=2, summary={"status": "running"})
    (running / "metrics.jsonl").write_text('{"round": 1}\n{"rou')
    (make_run(seed=3) / "config.yaml").write_text("!!python/object/apply:os.getcwd []")
    make_run(seed=4, summary={"format": 99})
    (tmp_path / "loop").symlink_to(tmp_path)
    study = Study(find_runs([tmp_path, first, tmp_path / "loop"]))
    assert [group.cell("accuracy", "head") for group in study.groups] == ["50.00 (n=1)"]
    reasons = ["repeats", "no disk", "1 of 2 rounds", "not a readable run", "newer"]
    for expected, reason in zip(reasons, study.left_out.values(), strict=True):
        assert expected in reason


def test_a_deployment_shows_its_sites_and_what_it_cannot_know(make_run):
    site = {"train_images": 9, "test_images": 4, "accuracy": 75, "local_only": {"own": 50}}
    summary = {"mode": "deployment", "untrained": None, "embedding": None, "sites": {"x": site}}
    summary |= {"accuracy": {"head": 80, "knn": None, "probe": None}}
    summary |= {"binary": {"positive": "b", "auroc": 0.9, "sensitivity": 70, "specificity": 60}}
    folder = make_run(summary=summary, classes="ab")
    assert accuracy_tables(folder)[1].rows == [["fedavg", "not available"]]
    (sites,) = site_tables(Study([folder]))
    assert sites.rows == [["x", "9", "4", "75.00 [30.1, 95.4]", "50.00 [15.0, 85.0]"]]
    auroc = next(study_tables.measure_tables(Study([folder]), study_tables.BINARY))
    assert auroc.rows == [["fedavg", "0.900 (n=1)"]]


@pytest.mark.parametrize(
    ("method", "settings", "published"),
    [
        ("fedquad", {"partition__alpha": 0.3}, ["79.45 ± 0.67"]),
        ("fedavg", {"partition__name": "iid", "clients": 50}, ["70.53 ± 0.09"]),
        ("fedquad", {"clients": 2000, "participation": 0.01}, ["50.39 ± 0.17"]),
        ("fedavg", {"clients": 1}, ["82.57"]),
        ("fedquad_no_ce", {"partition__alpha": math.inf, "rounds": 5, "method__m1": 2}, ["60.99"]),
        ("fedquad", {"clients": 2000, "participation": 0.01, "partition__alpha": 0.3}, []),
        ("fedquad", {"method__beta": 1.0}, []),
        ("fedquad", {"method__mining": "hard"}, []),
        ("fedavg", {"local__epochs": 1}, []),
        ("fedavg", {"rounds": 3}, []),
    ],
)
def test_the_paper_stands_only_beside_its_own_settings(make_run, method, settings, published):
    found = paper_tables(Study([make_run(method, **PAPER | settings)]), whole=False)
    assert [row[2:4] for table in found for row in table.rows] == [
        ["sampler=batch", figure] for figure in published
    ]


def test_the_whole_table_says_what_was_not_run(make_run):
    (table,) = paper_tables(Study([make_run(**PAPER)]), whole=True)
    assert len(table.rows) == sum(cell.table == 2 for cell in cells()) == 54
    assert sum(row[-1] == "not run" for row in table.rows) == 53


def test_names_stay_text():
    table = Table("t", ["name", "x"], [["[a]_b|<i>\\input $5\x1b\n", "1 ± 2"]])
    assert r"| \[a\]\_b\|&lt;i&gt;\\input \$5\\x1b  | 1 ± 2 |" in as_markdown(table)
    escaped = r"{[}a{]}\_b\textbar{}\textless{}i\textgreater{}\textbackslash{}input \$5"
    assert escaped + r"\textbackslash{}x1b  & 1 $\pm$ 2 \\" in as_latex(table)
    assert "\x1b" not in as_text(table)


def test_a_run_from_before_a_setting_existed_had_its_default(make_run, tmp_path):
    make_run("fedquad", 50)
    [stored] = tmp_path.rglob("config.yaml")
    assert "  schedule: constant\n" in stored.read_text()
    stored.write_text(stored.read_text().replace("  schedule: constant\n", ""))
    make_run("fedquad", 52, seed=1)
    assert accuracy_tables(tmp_path)[0].rows[0][1] == "51.00 ± 1.41 (n=2)"
