"""The paper's network."""

from torch import Tensor, nn
from torch.nn.functional import max_pool2d


class PaperCNN(nn.Module):
    """Three blocks of convolution, BatchNorm and ReLU, with pooling after each."""

    features = 256

    def __init__(self, channels: int) -> None:
        super().__init__()
        # BatchNorm would cancel a convolution's bias.
        self.conv1 = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(64)
        self.conv2 = nn.Conv2d(64, 128, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(128)
        self.conv3 = nn.Conv2d(128, self.features, 3, padding=1, bias=False)
        self.norm3 = nn.BatchNorm2d(self.features)

    def forward(self, images: Tensor) -> Tensor:
        x = max_pool2d(self.norm1(self.conv1(images)), 2).relu()
        x = max_pool2d(self.norm2(self.conv2(x)), 2).relu()
        return self.norm3(self.conv3(x)).relu().mean((2, 3))
