import numpy as np
import torch

from fedquad_flwr.config.compose import compose
from fedquad_flwr.data.load import load_dataset
from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.inference import load
from fedquad_flwr.runs.model_file import save_model


def test_a_runs_vit_sees_the_last_corner_of_an_image(tmp_path, vit_weights):
    cfg = compose(
        ["model.backbone=timm/test_vit", f"model.weights={vit_weights(0)}", "data.size=28"]
    )
    network = Federation(cfg, load_dataset(cfg.data)).replica.network
    save_model(tmp_path / "m.safetensors", network, None, "fp32")
    images = np.zeros((2, 28, 28), np.uint8)
    images[1, -1, -1] = 255
    blank, marked = torch.tensor(load(tmp_path / "m.safetensors", "cpu").embed(images)[1])
    assert (blank - marked).abs().max() > 1e-3
