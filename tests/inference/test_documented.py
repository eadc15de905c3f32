"""The pages on searching and enrolling, run as they are written."""

import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from PIL import Image

from fedquad_flwr.inference import load
from fedquad_flwr.runs.model_file import save_model

DOCS = Path(__file__).parents[2] / "docs"


def test_the_examples_run(fedquad, project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "copy"))
    model = load("outputs/run", "cpu")
    model.network.spec = replace(model.network.spec, unknown_below=1e9)
    save_model(Path("outputs/run/model.safetensors"), model.network, model.centres, "fp32")
    Path("new_classes/lark").mkdir(parents=True)
    for path in ("scan.png", "new_classes/lark/0.png"):
        Image.new("RGB", (9, 9), "yellow").save(path)

    text, names = (DOCS / "search.md").read_text() + (DOCS / "enrol.md").read_text(), {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            for line in code.splitlines():
                fedquad(*shlex.split(line)[1:])
    assert [each.rank for each in names["matches"]] == [1, 2, 3] and len(names["strangers"]) == 60
    for folder, label in (("outputs/enrolled", "lark"), ("outputs/with-owls", "owl")):
        assert load(folder).predict("scan.png")[0].label == label
