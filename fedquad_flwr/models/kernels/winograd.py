"""A 3x3 convolution with fixed weights by Winograd's F(4x4, 3x3), for a CPU.

Each 6x6 tile of the input and each filter are evaluated as polynomials at a few points. There the
convolution is 36 products for each pair of channels, where the direct way has 144 for that tile.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

STEP, TILE = 4, 6
POINTS = (0, 1, -1, 0.5, -2)  # and infinity; these keep the rounding error near 1e-6


def _at_points(terms: int) -> Tensor:
    """The matrix that evaluates a polynomial of so many terms a side, in two dimensions."""
    rows = [[point**power for power in range(terms)] for point in POINTS]
    one_side = torch.tensor([*rows, [0] * (terms - 1) + [1]], dtype=torch.float64)
    return torch.kron(one_side, one_side)


class WinogradConv(nn.Module):
    """`conv2d(x, weight, bias, padding=1)` in fp32, with the channels last."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        outputs, inputs = weight.shape[:2]
        filters = _at_points(3) @ weight.double().permute(2, 3, 1, 0).reshape(9, -1)
        self.filters, self.bias = filters.view(-1, inputs, outputs).float(), bias
        self.into = _at_points(TILE).inverse().T.float().contiguous()
        self.back = _at_points(STEP).T.float().contiguous()

    def forward(self, x: Tensor) -> Tensor:
        count, inputs, height, width = x.shape
        padded = pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % STEP, 1, 1 + -height % STEP))
        tiles = padded.unfold(1, TILE, STEP).unfold(2, TILE, STEP).permute(4, 5, 0, 1, 2, 3)
        rows, columns = tiles.shape[3:5]
        spread = (self.into @ tiles.reshape(TILE**2, -1)).view(TILE**2, -1, inputs)
        found = self.back @ torch.bmm(spread, self.filters).view(TILE**2, -1)
        found = found.view(STEP, STEP, count, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
        # Adding the bias also puts the tiles' pixels in their places.
        result = torch.add(found, self.bias, out=x.new_empty(found.shape))
        result = result.view(count, rows * STEP, columns * STEP, -1)[:, :height, :width]
        return result.permute(0, 3, 1, 2)
