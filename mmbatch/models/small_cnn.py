"""A small backbone that needs no other package."""

from collections.abc import Sequence

from torch import nn

from mmbatch.errors import check_int
from mmbatch.registry import MODELS


@MODELS.register_module()
class SmallCNN(nn.Sequential):
    """A small convolutional backbone with batch norm, for small images.

    Each stage halves the height and the width. With n stages, it maps images (B, 3, H, W) to
    features (B, widths[-1], H / 2**n, W / 2**n).

    Args:
        widths: The number of channels in each stage. Default: ``(16, 32, 64)``.
        depth: The number of convolutions in each stage. Default: ``2``.

    Example:
        >>> import torch
        >>> from mmbatch import SmallCNN
        >>> SmallCNN()(torch.zeros(2, 3, 32, 32)).shape
        torch.Size([2, 64, 4, 4])
    """

    def __init__(self, widths: Sequence[int] = (16, 32, 64), depth: int = 2) -> None:
        super().__init__()
        channels = 3
        for width in widths:
            for layer in range(check_int('depth', depth)):
                # An even kernel centres each output on its cell, so that it matches its label.
                kernel, stride = (3, 1) if layer else (4, 2)
                self.append(
                    nn.Conv2d(channels, check_int('widths', width), kernel, stride, 1, bias=False)
                )
                self.append(nn.BatchNorm2d(width))
                self.append(nn.ReLU(inplace=True))
                channels = width
