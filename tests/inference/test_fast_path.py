"""Prediction's shortcuts give what the network itself gives."""

import numpy as np
import pytest
import torch

from fedquad_flwr.inference import Model
from fedquad_flwr.models.kernels.winograd import WinogradConv
from fedquad_flwr.models.network import Network
from fedquad_flwr.models.spec import ModelSpec


@pytest.mark.parametrize("seed", range(8))
def test_winograd_is_a_convolution_at_any_size(seed):
    torch.manual_seed(seed)
    count, inputs, outputs, height, width = torch.randint(2, 12, (5,)).tolist()
    x, bias = torch.randn(count, inputs, height, width), torch.randn(outputs)
    weight = torch.randn(outputs, inputs, 3, 3)
    expected = torch.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    for pool, each in ((False, expected), (True, torch.max_pool2d(expected, 2))):
        found = WinogradConv(weight, bias, pool)(x)
        assert found.shape == each.shape and (found - each).norm() < 1e-5 * each.norm()


@pytest.mark.parametrize(
    ("backbone", "size", "readout"),
    [
        ("cnn", 4, "none"),
        ("cnn", 13, "none"),
        ("cnn", 20, "mirrored"),
        ("timm/test_vit", 32, "none"),
    ],
)
def test_a_model_embeds_as_its_network_does(backbone, size, readout):
    torch.manual_seed(0)
    spec = ModelSpec(backbone, 8, True, False, ("a", "b"), size, 1, (99.0,), (50.0,), readout)
    network = Network(spec, pretrained=False).place("cpu")
    pixels = np.random.default_rng(0).integers(256, size=(20, size, size, 1), dtype=np.uint8)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        network(torch.tensor(pixels))  # which moves BatchNorm's statistics
        expected = network.eval()(torch.tensor(pixels)).numpy()
    model = Model(network, None)
    before = model.embedding_id
    for count in (1, 20):
        found = model.embed(pixels[:count])[1]
        assert np.linalg.norm(found - expected[:count]) < 1e-5 * np.linalg.norm(expected[:count])
    ready, decoded = model.embed(pixels[::-1]), model.embed(list(pixels[::-1]))
    assert ready[0] == decoded[0] and np.array_equal(ready[1], decoded[1])
    assert Model(network, None).embedding_id == before
