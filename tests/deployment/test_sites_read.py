"""How real sites read their images: one pixel range, and their manifests' own columns."""

import numpy as np
import pytest
from PIL import Image
from site_images import simulate, write_site

from fedquad_flwr.errors import FedQuadError
from fedquad_flwr.runs.model_file import load_model

pytestmark = pytest.mark.usefixtures("no_page")

QUICK = "rounds=1 local.epochs=1 runtime.threads=1 eval.untrained=false "


def write_scans(folder, low, high):
    """16-bit images, in each of which some pixels are `low` and some are `high`."""
    rng = np.random.default_rng(high)
    for i in range(16):
        path = folder / ("cat", "dog")[i % 2] / f"{i}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(low - 200, high + 200, (12, 12)).clip(low, high)
        Image.fromarray(pixels.astype(np.uint16)).save(path)
    return folder


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [("", (0, 4095)), ("data.range=[0,2000]", (0, 2000)), ("data.rules=1", None)],
)
def test_sites_agree_on_one_range(near, tmp_path, overrides, expected):
    root = tmp_path / "images"
    write_scans(root / "dim", 0, 1000), write_scans(root / "bright", 500, 4095)
    write_site(root / "photos", {"cat": 8, "dog": 8}, grey=True)
    near.connect_all(root).run(QUICK + overrides)
    simulate(root, tmp_path / "simulated", QUICK + overrides)
    assert load_model(near.output / "model.safetensors")[0].spec.range == expected
    assert near.model("dim") == (tmp_path / "simulated/model.safetensors").read_bytes()


def test_a_late_site_cannot_bring_a_range_of_its_own(near, root, tmp_path):
    late = write_scans(tmp_path / "images/late", 0, 1000)
    near.connect(root / "east"), near.connect(root / "north")
    near.before_round[2] = lambda: near.connect(late)
    assert "aren't 8-bit" in near.run(QUICK + "rounds=2")["left_out"]["late"]


def write_table(folder, heading):
    """Its images lie in a folder beside it."""
    images = write_site(folder.with_suffix(".images"), {"cat": 8, "dog": 8})
    rows = [
        f"{path.relative_to(images)},{path.parent.name},Person {i}"
        for i, path in enumerate(sorted(images.rglob("*.png")))
    ]
    folder.mkdir()
    table = folder / f"{folder.name}.csv"
    table.write_text("\n".join([f"where,{heading},who", *rows]))
    return {"folder": table, "images_path": str(images)}


def test_a_site_names_its_own_columns_and_the_run_the_rest(near, root, tmp_path):
    near.connect(**write_table(tmp_path / "a", "verdict"))
    near.connect(**write_table(tmp_path / "b", "Befund"), label_column="Befund")
    near.connect(root / "east")  # it has no manifest
    summary = near.run("rounds=0 clients=3 data.columns.path=where data.columns.label=verdict")
    assert summary["classes"] == ("cat", "dog")


def test_the_server_cannot_ask_for_a_column_of_names(near, tmp_path):
    near.connect(**write_table(tmp_path / "a", "verdict"))
    near.connect(**write_table(tmp_path / "b", "verdict"), label_column="verdict")
    with pytest.raises(FedQuadError, match="too rare to be sent as classes"):
        near.run("rounds=0 data.columns.path=where data.columns.label=who")
    assert "Person" not in repr(near.traffic)


def test_a_site_refuses_a_step_that_its_memory_cannot_hold(near, root):
    near.connect_all(root, memory=1)
    with pytest.raises(FedQuadError, match=r"needs about .* memory=GB in its --node-config"):
        near.run("rounds=1 data.size=256")


def test_the_log_names_a_site_whose_code_is_not_the_apps(near, root, said):
    def with_other_code(task, reply):
        if task.kind == "hello":
            reply.details["code"] = "0123456789abcdef"

    near.connect_all(root).nodes["west"].tamper = with_other_code
    assert len(near.run(QUICK + "rounds=0")["sites"]) == 3
    lines = {line for line in said.messages if "code differs" in line}
    assert len(lines) == 1 and "'west'" in lines.pop()
