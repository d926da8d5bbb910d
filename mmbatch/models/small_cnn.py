"""A small backbone that needs no other package."""

from collections.abc import Sequence

from torch import nn

from mmbatch.errors import check_int
from mmbatch.registry import MODELS


@MODELS.register_module()
class SmallCNN(nn.Sequential):
    """Stages of convolutions with batch norm, for small images. Each stage halves the size.

    Args:
        widths: Each stage's channels.
        depth: The convolutions in a stage.
    """

    def __init__(self, widths: Sequence[int] = (16, 32, 64), depth: int = 2) -> None:
        super().__init__()
        channels = 3
        for width in widths:
            for layer in range(check_int('depth', depth)):
                # An even kernel centres each output on the middle of its cell, where its label is.
                kernel, stride = (3, 1) if layer else (4, 2)
                self.append(
                    nn.Conv2d(channels, check_int('widths', width), kernel, stride, 1, bias=False)
                )
                self.append(nn.BatchNorm2d(width))
                self.append(nn.ReLU(inplace=True))
                channels = width
