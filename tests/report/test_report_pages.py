import base64
import csv
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from fedquad_flwr.cli import main
from fedquad_flwr.report.run_page import write_run_page

ODD_NAMES = ["<script>", r"$\oops{$", "=1+1", "_other", "猫", "a\x01b"]


def figure_texts(page):
    """Parsing also shows that each figure is well-formed."""
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    trees = [ElementTree.fromstring(base64.b64decode(image)) for image in images]
    return [{text.strip() for text in tree.itertext()} for tree in trees]


def test_a_sweep_ends_in_tables_figures_and_a_page(make_run, tmp_path, capsys):
    for method in ("fedquad", "supcon"):
        for alpha in (0.1, 1.0):
            for seed in (0, 1):
                make_run(method, 40 + 2 * seed + alpha, partition__alpha=alpha, seed=seed)
    assert main(["report", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    for text in (capsys.readouterr().out, page, (tmp_path / "report.md").read_text()):
        assert "41.10 ± 1.41 (n=2)" in text
    assert r"41.10 $\pm$ 1.41" in (tmp_path / "report.tex").read_text()
    first = next(csv.DictReader((tmp_path / "report.csv").read_text().splitlines()))
    assert (first["measure"], first["mean"], first["seeds"]) == ("accuracy.head", "42.0", "2")
    drawn = {path.stem for path in (tmp_path / "report-figures").glob("*.pdf")}
    assert drawn >= {"learning-knn", "skew-alpha", "inter-intra", "embeddings", "confusion"}
    assert drawn >= {"split", "participation"}
    assert len(figure_texts(page)) == len(drawn)
    assert {"fedquad", "supcon", "untrained"} <= figure_texts(page)[0]


def test_names_stay_text_in_the_page_its_figures_and_the_csv(make_run):
    folder = make_run("<b>mine", classes=ODD_NAMES)
    assert main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert "<script" not in page and "<b>mine" not in page and "&lt;script&gt;" in page
    assert sum(set(ODD_NAMES[:-1]) <= texts for texts in figure_texts(page)) == 3
    assert ",'=1+1," in (folder / "report.csv").read_text()


def test_only_an_earlier_report_is_overwritten(make_run, tmp_path, capsys):
    folder, output = make_run(rounds=0), tmp_path / "paper"
    output.mkdir()
    (output / "report.tex").write_text("my thesis")
    command = ["report", str(folder), "--output", str(output)]
    assert main(command) == 1
    assert "report.tex" in capsys.readouterr().err
    assert [path.read_text() for path in output.iterdir()] == ["my thesis"]
    (output / "report.tex").unlink()
    assert main(command) == 0
    (output / "report-figures" / "mine.pdf").touch()
    (folder / "analysis.npz").unlink()
    assert main(command) == 0
    assert [path.name for path in (output / "report-figures").iterdir()] == ["mine.pdf"]


def test_no_finished_run_is_an_error_that_says_why(make_run, tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 1
    assert "there is no run" in capsys.readouterr().err
    make_run(summary={"status": "failed", "error": "no disk"})
    assert main(["report", str(tmp_path)]) == 1
    assert "failed: no disk" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "figures"),
    [({"rounds": 0}, 3), ({"clients": 3000, "classes": list(map(str, range(200)))}, 6)],
)
def test_a_runs_page_is_the_same_from_two_threads_at_once(make_run, settings, figures):
    folders = [make_run(output=None, **settings) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write_run_page, folders))
    first, second = ((folder / "report.html").read_text() for folder in folders)
    assert first == second
    assert len(figure_texts(first)) == figures


def test_reports_need_neither_torch_nor_pyplot():
    code = "import sys, fedquad_flwr.report.study_report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "matplotlib.pyplot"} & set(loaded)


def test_real_sites_without_a_head_show_their_class_centres(make_run, capsys):
    nothing = {"accuracy": dict.fromkeys(("head", "knn", "probe")), "embedding": None}
    nothing |= {"untrained": None, "per_class_accuracy": None, "balanced_accuracy": None}
    summary = nothing | {"mode": "deployment", "centres_accuracy": 61.25}
    folder = make_run("supcon", summary=summary, rounds=0)
    assert main(["report", str(folder)]) == 0
    for text in (capsys.readouterr().out, (folder / "report.html").read_text()):
        assert "61.25" in text and "not available" in text
