"""The settings that make a planned loader faster."""

from dataclasses import dataclass

from mmbatch.errors import check_flag, check_number

_MAX_GB = 10**4


@dataclass(frozen=True)
class SpeedSettings:
    """The speed options of ``PlannedLoader`` and of the train loops.

    Attributes:
        swap: Run the hosts' pipeline transforms on lazy images.
        image_cache_gb: This rank's share of the image cache. None follows the free memory.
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
