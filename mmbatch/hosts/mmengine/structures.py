"""MMEngine's data elements, for the workers and the training step alike."""

from typing import Any

from mmengine.structures import BaseDataElement

from mmbatch.errors import InputError

#: A sample on its way through a pipeline.
Results = dict[str, Any]


def data_names(element: BaseDataElement) -> set[str]:
    """The names of its data in ``vars(element)``. Its own ``keys`` is many times slower."""
    return element._data_fields


def copy_element(element: BaseDataElement) -> BaseDataElement:
    """A shallow copy of a data element. Its own ``clone`` deep-copies all the metainfo."""
    copied = object.__new__(type(element))
    fields = vars(copied)
    fields.update(vars(element))
    fields['_data_fields'] = set(fields['_data_fields'])
    fields['_metainfo_fields'] = set(fields['_metainfo_fields'])
    return copied


def class_target(sample: object) -> object:
    """What a classifier learns from a data sample. Anything else is its own target."""
    if not isinstance(sample, BaseDataElement):
        return sample
    for field in ('label_maps', 'gt_score', 'gt_label'):
        if (target := sample.get(field)) is not None:
            return target
    raise InputError(
        f'Mixing needs label_maps, gt_score or gt_label in each data sample, but one has only '
        f'{sorted(sample.keys())}.'
    )
