"""RoIAlign as a layer."""

from collections.abc import Sequence

from torch import Tensor, nn

from mmbatch.ops.roi import check_pooling, roi_align
from mmbatch.registry import MODELS


@MODELS.register_module()
class RoIAlign(nn.Module):
    """``mmbatch.ops.roi_align`` with fixed settings. It has torchvision's defaults, not mmcv's."""

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
        *,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        how = check_pooling(output_size, spatial_scale, sampling_ratio, aligned, backend)
        self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned = how
        self.backend = backend

    def forward(self, input: Tensor, rois: Tensor | Sequence[Tensor]) -> Tensor:
        """Pool (B, C, H, W) maps over (R, 5) rois of image index, x1, y1, x2, y2."""
        settings = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return roi_align(input, rois, *settings, backend=self.backend)

    def extra_repr(self) -> str:
        names = ('output_size', 'spatial_scale', 'sampling_ratio', 'aligned', 'backend')
        return ', '.join(f'{name}={getattr(self, name)!r}' for name in names)
