"""How mmseg turns the values in a mask file into class ids."""

import numpy as np

IGNORED = 255


def class_table(dataset: object) -> np.ndarray | None:
    """The class of each byte. None for other hosts' masks, whose values mean other things."""
    if not hasattr(dataset, 'reduce_zero_label'):
        return None
    table = np.arange(256)
    if dataset.reduce_zero_label:
        table = np.where((table == 0) | (table == IGNORED), IGNORED, table - 1)
    mapped = getattr(dataset, 'label_map', None) or {}
    return np.array([mapped.get(value, value) for value in table.tolist()])
