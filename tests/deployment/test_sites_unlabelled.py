"""Real sites with unlabelled images, one of which has no label at all."""

import shutil

import pytest
import torch
from safetensors.torch import load
from site_images import simulate, write_site

from fedquad_flwr.errors import FedQuadError

QUICK = "rounds=2 local.epochs=1 local.batch_size=8 eval.untrained=false eval.every=0 "


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    for site in ("east", "north"):
        write_site(root / site, {"cat": 15, "dog": 10})
    for site in ("east", "west"):
        write_site(root / site, {"cat": 6, "dog": 6}, split="unlabelled")
    return root


@pytest.mark.parametrize("method", ["fedquad_semi method.warm_up=0.1", "fedsimclr", "fedmoco"])
@pytest.mark.usefixtures("no_noise", "no_page")
def test_they_equal_their_simulation(near, mixed, tmp_path, method):
    overrides = f"{QUICK} runtime.precision=fp32 method={method}"
    summary = near.connect_all(mixed).run(overrides)
    simulate(mixed, tmp_path / "simulated", overrides)
    ours, theirs = load(near.model()), load((tmp_path / "simulated/model.safetensors").read_bytes())
    torch.testing.assert_close(ours.pop("centres"), theirs.pop("centres"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert (summary["unlabelled_images"], summary["sites"]["west"]["train_images"]) == (24, 12)
    first = [0, 1] if "semi" in method else [0, 1, 2]  # there is no teacher yet
    assert [line["clients"] for line in near.lines()] == [first, [0, 1, 2]]
    assert near.model("west") == near.model()
    asked = {task.kind for node, task, _ in near.traffic if node.name == "west"}
    assert "train" in asked and not asked & {"moments", "cover", "read_out", "centres"}


def test_a_method_that_needs_labels_goes_without_that_site(near, mixed, no_page):
    summary = near.connect_all(mixed).run(QUICK + "method=fedavg")
    assert "it has no labels, and fedavg can't train" in summary["left_out"]["west"]
    assert (summary["train_images"], summary["unlabelled_images"]) == (40, 0)


def test_one_sites_labels_are_not_summed_alone(near, mixed, tmp_path):
    for site in ("east", "west"):
        near.connect(shutil.copytree(mixed / site, tmp_path / "two" / site))
    with pytest.raises(FedQuadError, match="only 1 of the 2 sites have labels"):
        near.run(QUICK + "method=fedquad_semi")


def test_a_round_that_would_have_one_site_with_labels_is_refused(near, mixed):
    with pytest.raises(FedQuadError, match=r"would have 1 of the 3 sites.*without labels"):
        near.connect_all(mixed).run(QUICK + "method=fedquad_semi participation=0.67 rounds=9")


def test_labels_are_hidden_only_in_a_simulation(near, mixed):
    with pytest.raises(FedQuadError, match=r"data\.labelled hides labels"):
        near.connect_all(mixed).run(QUICK + "data.labelled=0.5")
