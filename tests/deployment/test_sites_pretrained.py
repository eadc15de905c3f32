"""A pretrained backbone at real sites, each of which names its own copy of the weights."""

import shutil

import pytest
from site_images import simulate

from fedquad_flwr.errors import FedQuadError

SMALL = "method=fedquad_pretrained model.backbone=timm/test_vit data.size=16 rounds=2 "
SMALL += "eval.untrained=false runtime.precision=fp32 "


@pytest.mark.parametrize(
    "overrides", ["", pytest.param("model.tuned_blocks=1", marks=pytest.mark.slow)]
)
@pytest.mark.usefixtures("no_noise")
def test_sites_equal_their_simulation(near, root, tmp_path, no_page, vit_weights, overrides):
    """Each has a cache of its own, so that no features are handed from one to the other."""
    own = shutil.copy(vit_weights(0), tmp_path / "own-copy")
    overrides = f"{SMALL} model.weights={vit_weights(0)} {overrides}"
    near.connect_all(root, weights=str(own)).run(overrides)
    simulate(root, tmp_path / "simulated", f"{overrides} data.cache={tmp_path / 'cache'}")
    assert near.model("east") == (tmp_path / "simulated/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("seed", "reason"), [(1, "are not the run's"), (None, "can't download timm/test_vit")]
)
def test_a_site_without_the_servers_weights_cannot_join(
    near, root, vit_weights, no_hub, seed, reason
):
    """The server's file is on this machine too, but a site never opens a path that it is sent."""
    near.connect_all(root, **({} if seed is None else {"weights": str(vit_weights(seed))}))
    with pytest.raises(FedQuadError, match=f"only 0 of .* sites can join.*{reason}") as raised:
        near.run(f"{SMALL} model.weights={vit_weights(0)}")
    assert ".safetensors" not in str(raised.value)
