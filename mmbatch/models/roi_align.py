"""RoIAlign as a layer."""

from collections.abc import Sequence
from functools import cache
from logging import Logger

import torch
from mmengine import DefaultScope
from torch import Tensor, nn

from mmbatch.context import current_runner
from mmbatch.errors import InputError
from mmbatch.hosts import find_host
from mmbatch.ops.no_compile import uncompiled
from mmbatch.ops.roi.align import check_pooling, choose_backend, roi_align
from mmbatch.registry import MODELS


@MODELS.register_module()
class RoIAlign(nn.Module):
    """RoIAlign (He et al. 2017) as a layer, for the CPU, CUDA and Ascend NPUs.

    It calls ``mmbatch.ops.roi_align`` with fixed settings. The input is feature maps (B, C, H, W)
    and R boxes. The output is (R, C, rows, columns).

    Args:
        output_size: The size of each box's output, as one number or (rows, columns).
        spatial_scale: The factor that turns the boxes' coordinates into cells of the map.
            Default: ``1.0``.
        sampling_ratio: The number of sampling points along each side of a bin. With 0 or less, it
            follows the size of the box. Default: ``-1``.
        aligned: Whether to shift the boxes by half a cell, as Detectron2 and mmcv do. None is
            False, as in torchvision. In a host's config it must be given, as mmcv's default is
            True. Default: ``None``.
        backend: The implementation, as in ``mmbatch.ops.roi_align``. None chooses the fastest
            that works on the device. Default: ``None``.

    Example:
        >>> import torch
        >>> import mmbatch
        >>> layer = mmbatch.RoIAlign(7, spatial_scale=1 / 8, aligned=True)
        >>> rois = torch.tensor([[0.0, 8.0, 8.0, 72.0, 40.0]])  # Image index, x1, y1, x2, y2.
        >>> layer(torch.rand(2, 16, 20, 20), rois).shape
        torch.Size([1, 16, 7, 7])
    """

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool | None = None,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        scope = getattr(DefaultScope.get_current_instance(), 'scope_name', None)
        if aligned is None and scope != 'mmbatch' and getattr(find_host(scope), 'fields', None):
            raise InputError(
                f'In a config of {scope}, give mmbatch.RoIAlign aligned=True, the default of '
                "mmcv's layer, or aligned=False, torchvision's. They lie half a cell apart."
            )
        settings = check_pooling(
            output_size, spatial_scale, sampling_ratio, aligned or False, backend
        )
        self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned = settings
        self.backend = backend
        self._logged_device: torch.device | None = None

    @uncompiled
    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        """Pool (B, C, H, W) maps over (R, 5) rois of image index, x1, y1, x2, y2."""
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        pooled = roi_align(input, rois, *settings, backend=self.backend)
        if self._logged_device != input.device:
            self._logged_device = input.device
            if (runner := current_runner()) is not None:
                _log_once(runner.logger, choose_backend(input.device, self.backend).explanation)
        return pooled

    def extra_repr(self) -> str:
        names = ('output_size', 'spatial_scale', 'sampling_ratio', 'aligned', 'backend')
        return ', '.join(f'{name}={getattr(self, name)!r}' for name in names)


@cache
def _log_once(logger: Logger, text: str) -> None:
    """Log only once, although a detector has one layer for each level of its pyramid."""
    logger.info(text)
