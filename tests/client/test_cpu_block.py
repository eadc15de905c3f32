"""The path that is tuned for the CPU, against the layers written out plainly."""

import copy

import pytest
import torch
from torch import nn

from fedquad_flwr.models.cnn import PaperCNN
from fedquad_flwr.models.kernels.cpu_block import Patches, first_block


def plain(cnn):
    twin = copy.deepcopy(cnn)
    blocks = [twin.conv1, twin.norm1, nn.ReLU(), nn.MaxPool2d(2), twin.conv2, twin.norm2, nn.ReLU()]
    blocks += [nn.MaxPool2d(2), twin.conv3, twin.norm3, nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*blocks, nn.Flatten()).train(cnn.training)


def network(channels, dtype):
    torch.manual_seed(channels)
    cnn = PaperCNN(channels).to(dtype)
    for norm in (cnn.norm1, cnn.norm2, cnn.norm3):
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            tensor.data.normal_()  # negative gains too, under which a maximum becomes a minimum
        norm.running_var.uniform_(0.5, 2)
    return cnn


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(5, 3, 12, 12), (2, 1, 8, 8), (3, 4, 4, 16), (2, 3, 7, 10)])
def test_outputs_gradients_and_running_statistics(shape, training):
    cnn = network(shape[1], torch.float64).train(training)
    reference = plain(cnn)
    images = torch.randn(shape, dtype=torch.float64) + 0.5
    images[0, :, : shape[2] * 3 // 4] = 1  # a flat background, whose windows tie
    ours, theirs = cnn(cnn.prepare(images, bf16=False)), reference(images)
    torch.testing.assert_close(ours, theirs)
    push = torch.randn_like(ours)
    for model, output in ((cnn, ours), (reference, theirs)):
        (output * push).sum().backward()
        model.found = [each.grad for each in model.parameters()] + list(model.buffers())
    torch.testing.assert_close(cnn.found, reference.found)
    with torch.no_grad():
        torch.testing.assert_close(cnn.eval()(cnn.prepare(images, False)), reference.eval()(images))


def test_bf16_keeps_the_variance_of_edge_filters_on_smooth_images():
    cnn = network(3, torch.float32)
    cnn.conv1.weight.data -= cnn.conv1.weight.mean((2, 3), keepdim=True)
    cnn.norm1.momentum = 1.0
    images = torch.randn(16, 3, 1, 1) + 0.05 * torch.randn(16, 3, 64, 64)
    reference = plain(cnn)[:4]
    ours = first_block(Patches(images, torch.bfloat16), cnn.conv1, cnn.norm1)
    theirs = reference(images)
    torch.testing.assert_close(cnn.norm1.running_var, reference[1].running_var, rtol=0.005, atol=0)
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
