"""FedQuad's one-pass objective as a plain fp32 PyTorch loop over the clients."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedquad_flwr.federation.in_process import Federation
from fedquad_flwr.objectives import fedquad_loss, sample_quadruplets


def encoder(backbone: str) -> nn.Module:
    if backbone == "resnet18":
        from torchvision.models import resnet18

        model = resnet18(num_classes=128)
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        return model
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2) if outputs < 256 else nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 128))


def plain_round(federation: Federation, device: str) -> Callable[[], None]:
    """A round of all the federation's clients, on the same images and for as many epochs."""
    train, cfg = federation.population.dataset.train, federation.population.cfg
    images = (torch.tensor(train.pixels, device=device).permute(0, 3, 1, 2) - 128.0) / 58
    labels = torch.tensor(train.labels, device=device)
    model = nn.Sequential(encoder(cfg.model.backbone), nn.Linear(128, 10)).to(device)

    # With PyTorch's defaults, which FedQuad changes.
    @torch.backends.cudnn.flags(enabled=True, deterministic=False, allow_tf32=True)
    def play() -> None:
        total = {name: torch.zeros_like(each.float()) for name, each in model.state_dict().items()}
        for index in federation.population.split.clients:
            local = copy.deepcopy(model)
            optimizer = torch.optim.Adam(local.parameters(), 1e-3, weight_decay=1e-5)
            for _ in range(cfg.local.epochs):
                for batch in torch.tensor(np.random.permutation(index), device=device).split(128):
                    z, y = local[0](images[batch]), labels[batch]
                    optimizer.zero_grad()
                    metric = fedquad_loss(sample_quadruplets(z, y))
                    (cross_entropy(local[1](z), y) + 0.5 * metric).backward()
                    optimizer.step()
            for name, each in local.state_dict().items():
                total[name] += each * (len(index) / len(labels))
        model.load_state_dict(total)
        total["1.bias"].cpu()  # waits for the device

    return play
