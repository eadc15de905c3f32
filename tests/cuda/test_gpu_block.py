"""The fused kernels against the layers written out plainly, in fp64.

Without a GPU they run in Triton's interpreter, which must be chosen before Triton is imported.
"""

import copy
import os
import subprocess
import sys
import unittest
from importlib.util import find_spec

import torch

from fedquad_flwr.models.cnn import PaperCNN
from fedquad_flwr.models.kernels.gpu_block import Fusable


def errors(shape, training, device, dtype=torch.float32, fused=True):
    """The relative error of the output, of each gradient and of each buffer."""
    torch.manual_seed(0)
    cnn = PaperCNN(shape[1]).train(training)
    for norm in (cnn.norm1, cnn.norm2, cnn.norm3):
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            tensor.data.normal_()  # negative gains too, under which a maximum becomes a minimum
        norm.running_var.uniform_(0.5, 2)
    images, push = torch.randn(shape) + 0.5, torch.randn(shape[0], 256)
    images[0, :, : shape[2] * 3 // 4] = 1  # a flat background, whose windows tie
    reference = copy.deepcopy(cnn).double()
    theirs = reference(images.double())
    cnn, images = cnn.to(device, memory_format=torch.channels_last), images.to(device)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        torch.autocast(device, torch.bfloat16, dtype == torch.bfloat16),
    ):
        ours = cnn(Fusable(images, dtype) if fused else images).cpu()
        found = []
        for model, output in ((cnn, ours), (reference, theirs)):
            gradients = torch.autograd.grad((output * push).sum(), list(model.parameters()))
            everything = (output, *gradients, *model.buffers())
            found.append([each.detach().cpu().double() for each in everything])
    return torch.stack([(a - b).norm() / (b.norm() + 1e-9) for a, b in zip(*found, strict=True)])


def check(shapes, device):
    for shape in shapes:
        for training in (True, False):
            found = errors(shape, training, device)
            assert found.max() < 2e-3 and found[0] < 1e-4, (shape, training, found)


class Kernels(unittest.TestCase):
    @unittest.skipIf(torch.cuda.is_available() or not find_spec("triton"), "no need, or no Triton")
    def test_in_the_interpreter(self):
        subprocess.run(
            [sys.executable, __file__], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True
        )

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_in_fp32(self):
        check([(5, 3, 16, 16), (70, 3, 16, 16), (7, 1, 8, 12), (3, 4, 16, 16)], "cuda")

    @unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")
    def test_in_bf16_they_round_no_worse_than_the_layers(self):
        given = ((37, 3, 32, 32), True, "cuda", torch.bfloat16)
        ours, layers = errors(*given), errors(*given, fused=False)
        self.assertTrue((ours < 1.5 * layers + 2e-3).all(), (ours, layers))


if __name__ == "__main__":
    check([(3, 3, 8, 12), (5, 1, 4, 4), (2, 4, 4, 8)], "cpu")
