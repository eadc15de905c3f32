"""The top k classes, and "unknown"."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedquad_flwr.evaluation.unknown import top_logit_counts, unknown_threshold
from fedquad_flwr.inference import load

RUN, TEST = "outputs/run", "scans/test"


def logits_of(model):
    with torch.no_grad():
        return model.network.head(torch.tensor(model.embed(TEST)[1]))


def test_the_top_classes_follow_the_released_columns(fedquad, table):
    model, rows = load(RUN, "cpu"), table(fedquad("predict", RUN, TEST, "--top", 9).out)
    plain = table(fedquad("predict", RUN, TEST).out)
    assert list(rows[0])[3:] == ["label_2", "confidence_2", "label_3", "confidence_3"]
    assert [dict(list(row.items())[:3]) for row in rows] == plain
    shares, order = logits_of(model).softmax(1).sort(descending=True)
    for row, share, places in zip(rows, shares, order, strict=True):
        cells = list(row.values())
        assert [each.lstrip("'") for each in cells[1::2]] == [model.classes[i] for i in places]
        assert list(map(float, cells[2::2])) == pytest.approx(share.tolist(), abs=1e-5)


def test_unknown_is_a_column_and_never_a_label(fedquad, table, tmp_path):
    assert "no threshold" in fedquad("predict", RUN, TEST, "--unknown", status=1).err
    model = load(RUN, "cpu")
    largest = logits_of(model).amax(1).numpy()
    cut = float(np.median(largest))
    model.network.spec = replace(
        model.network.spec, classes=("a", "unknown", "z"), unknown_below=cut
    )
    model.save(tmp_path)
    rows = table(fedquad("predict", tmp_path, TEST, "--unknown").out)
    assert ("unknown", "false") in {(row["label"], row["unknown"]) for row in rows}
    assert [row.pop("unknown") == "true" for row in rows] == (largest < cut).tolist()
    assert [float(row.pop("novelty")) for row in rows] == pytest.approx(cut - largest, abs=1e-5)
    assert rows == table(fedquad("predict", tmp_path, TEST).out)


@pytest.mark.parametrize("seed", range(12))
def test_the_threshold_lies_just_under_the_fifth_percentile_however_images_are_shared(seed):
    rng = np.random.default_rng(seed)
    count, scale = rng.integers(20, 2000), 10 ** rng.uniform(-2, 3)
    logits = torch.tensor(scale * (rng.normal(size=(count, 3)) + rng.uniform(-5, 5)))
    parts = logits.tensor_split(sorted(rng.integers(count, size=2).tolist()))
    found = unknown_threshold(sum(top_logit_counts(lambda z: z, 3, part) for part in parts))
    lowest = float(logits.amax(1).sort().values[(count + 1) // 20 - 1])
    assert lowest - 0.009 * (abs(lowest) + 0.01) <= found <= lowest
