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
    """`conv2d(x, weight, bias, padding=1)` in fp32, and with `pool` then 2x2 max pooling.

    It needs oneDNN. The small products are NumPy's, whose BLAS has kernels for their size.
    """

    def __init__(self, weight: Tensor, bias: Tensor, pool: bool) -> None:
        super().__init__()
        outputs, inputs = weight.shape[:2]
        filters = _at_points(3) @ weight.double().permute(2, 3, 0, 1).reshape(9, -1)
        # The products at all the points are one 1x1 convolution, with a group for each point.
        self.settings = ([0, 0], [1, 1], [1, 1], TILE**2)  # padding, stride, dilation, groups
        self.filters = torch.ops.mkldnn._reorder_convolution_weight(
            filters.float().view(-1, inputs, 1, 1), *self.settings, [1, TILE**2 * inputs, 1, 256]
        )
        self.bias, self.pool, self.outputs = bias, pool, outputs
        self.into = _at_points(TILE).inverse().T.float().contiguous().numpy()
        self.back = _at_points(STEP).T.float().contiguous().numpy()

    def forward(self, x: Tensor) -> Tensor:
        count, inputs, height, width = x.shape
        padded = pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % STEP, 1, 1 + -height % STEP))
        tiles = padded.unfold(1, TILE, STEP).unfold(2, TILE, STEP).permute(0, 1, 2, 4, 5, 3)
        rows, columns = tiles.shape[1:3]
        spread = torch.from_numpy(self.into @ tiles.reshape(-1, TILE**2, inputs).numpy())
        in_a_row = spread.reshape(1, 1, -1, TILE**2 * inputs).permute(0, 3, 1, 2)
        products = torch.ops.mkldnn._convolution_pointwise(
            in_a_row, self.filters, None, *self.settings, "none", [], ""
        )
        products = products.permute(0, 2, 3, 1).reshape(-1, TILE**2, self.outputs)
        found = torch.from_numpy(self.back @ products.numpy())
        found = found.view(count, rows, columns, STEP, STEP, -1).transpose(2, 3)
        if self.pool:
            found = torch.maximum(found[:, :, 0::2], found[:, :, 1::2])
            found = torch.maximum(found[..., 0::2, :], found[..., 1::2, :])
            height, width = height // 2, width // 2
        # Adding the bias also puts the tiles' pixels in their places.
        result = torch.add(found, self.bias, out=x.new_empty(found.shape))
        return result.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)
