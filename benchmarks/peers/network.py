"""The paper's network, in plain PyTorch."""

from torch import Tensor, nn


def block(inputs: int, outputs: int, pool: nn.Module) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), pool)


class Network(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            block(3, 64, nn.MaxPool2d(2)),
            block(64, 128, nn.MaxPool2d(2)),
            block(128, 256, nn.AdaptiveAvgPool2d(1)),
            nn.Flatten(),
            nn.Linear(256, 128),
        )
        self.head = nn.Linear(128, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.embed(images))
