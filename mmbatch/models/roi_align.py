"""RoIAlign as a layer."""

from collections.abc import Sequence
from functools import cache
from logging import Logger

import torch
from mmengine import DefaultScope
from torch import Tensor, nn

from mmbatch.errors import InputError
from mmbatch.hosts import find_host
from mmbatch.hosts.call_stack import calling_runner
from mmbatch.ops.eager import uncompiled
from mmbatch.ops.roi.align import check_pooling, choose_backend, roi_align
from mmbatch.registry import MODELS


@MODELS.register_module()
class RoIAlign(nn.Module):
    """``mmbatch.ops.roi_align`` with fixed settings. It has torchvision's defaults, not mmcv's."""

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
        how = check_pooling(output_size, spatial_scale, sampling_ratio, aligned or False, backend)
        self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned = how
        self.backend = backend
        self._logged_device: torch.device | None = None

    @uncompiled
    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        """Pool (B, C, H, W) maps over (R, 5) rois of image index, x1, y1, x2, y2."""
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        pooled = roi_align(input, rois, *settings, backend=self.backend)
        if self._logged_device != input.device:
            self._logged_device = input.device
            if (runner := calling_runner()) is not None:
                _log_once(runner.logger, choose_backend(input.device, self.backend).explanation)
        return pooled

    def extra_repr(self) -> str:
        names = ('output_size', 'spatial_scale', 'sampling_ratio', 'aligned', 'backend')
        return ', '.join(f'{name}={getattr(self, name)!r}' for name in names)


@cache
def _log_once(logger: Logger, text: str) -> None:
    """A detector has a layer for each level of its pyramid."""
    logger.info(text)
