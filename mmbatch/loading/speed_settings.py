"""The settings that make a planned loader faster."""

from dataclasses import dataclass

from mmbatch.errors import check_flag, check_number
from mmbatch.storage.image_cache import ImageCache, default_cap, is_supported

_GB, _MAX_GB = 10**9, 10**4


@dataclass(frozen=True)
class SpeedSettings:
    """The speed options of ``PlannedLoader`` and of the train loops.

    Attributes:
        swap: Run the hosts' pipeline transforms on lazy images.
        image_cache_gb: The cap on this rank's decoded images. None follows the free memory.
        recent_partners: Take Mosaic's and MixUp's partners from this rank's last few steps.
    """

    swap: bool = True
    image_cache_gb: float | None = None
    recent_partners: bool = False

    def __post_init__(self) -> None:
        check_flag('swap', self.swap)
        check_flag('recent_partners', self.recent_partners)
        if self.image_cache_gb is not None:
            check_number('image_cache_gb', self.image_cache_gb, 0, _MAX_GB)

    def make_cache(self, samples: int, recent: int) -> ImageCache | None:
        if not is_supported():
            return None
        cap = default_cap() if self.image_cache_gb is None else int(self.image_cache_gb * _GB)
        return ImageCache(cap, samples, recent) if cap else None
