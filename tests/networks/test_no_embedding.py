"""`model.embedding=0`, with NIID-Bench's LeNet."""

import torch
from torch.nn.functional import max_pool2d

from benchmarks.niid_bench import MEAN, STD, LeNet
from fedquad_flwr.runs.model_file import load_model


def test_the_head_reads_the_features_and_an_earlier_model_keeps_that(drive):
    first = drive("method=fedavg", "model.embedding=0", "eval.scores=[head]")
    second = drive("method=fedavg", f"model.init={first.path}", "eval.scores=[head]")
    assert second.model != first.model
    for run in (first, second):
        network = load_model(run.path / "model.safetensors")[0]
        size, channels = network.spec.size, network.spec.channels
        pixels = torch.randint(256, (3, size, size, channels), dtype=torch.uint8)
        assert network(pixels).equal(network.features_of(pixels))


def test_the_benchmarks_lenet_is_the_plain_one_on_pixels_from_0_to_1():
    net, pixels = LeNet(3, 32).double(), torch.rand(2, 3, 32, 32, dtype=torch.float64)
    mean, std = (pixels.new_tensor(each)[:, None, None] for each in (MEAN, STD))
    maps = max_pool2d(net.second(max_pool2d(net.first(pixels).relu(), 2)).relu(), 2)
    torch.testing.assert_close(net((255 * pixels - mean) / std), net.dense(maps.flatten(1)))
    assert sum(map(torch.numel, net.parameters())) + 84 * 10 + 10 == 62_006
