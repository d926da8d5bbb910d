"""Copies of MMEngine's data elements, for the workers and the training step alike."""

from typing import Any


def copy_element(element: Any) -> Any:
    """A shallow copy of a data element. Its own ``clone`` deep-copies all the metainfo."""
    copied = object.__new__(type(element))
    fields = vars(copied)
    fields.update(vars(element))
    fields['_data_fields'] = set(fields['_data_fields'])
    fields['_metainfo_fields'] = set(fields['_metainfo_fields'])
    return copied
