"""How mmseg turns the values in a mask file into class ids."""

import numpy as np
from PIL import Image

IGNORED = 255


def bytes_in(mask: np.ndarray) -> np.ndarray:
    """(256,) flags: the values of an (H, W) mask, of which mmseg takes the lowest byte."""
    # Pillow counts bytes several times as fast as NumPy.
    return np.array(Image.fromarray(mask.astype(np.uint8, copy=False)).histogram()) > 0


def class_table(dataset: object) -> np.ndarray | None:
    """The class of each byte. None for other hosts' masks, whose values mean other things."""
    if not hasattr(dataset, 'reduce_zero_label'):
        return None
    table = np.arange(256)
    if dataset.reduce_zero_label:
        table = np.where((table == 0) | (table == IGNORED), IGNORED, table - 1)
    mapped = getattr(dataset, 'label_map', None) or {}
    return np.array([mapped.get(value, value) for value in table.tolist()])
