"""The full-width ResNet-18 for 32 × 32 images, which other papers use in place of the slim one."""

from torch import nn
from torchvision import models


def resnet18(classes: int) -> nn.Module:
    network: nn.Module = models.resnet18(num_classes=classes)
    network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
    network.maxpool = nn.Identity()
    return network
