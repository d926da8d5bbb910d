"""Fast access to MMEngine's data elements, for the loader's workers and the training step."""

from typing import Any

from mmengine.structures import BaseDataElement

from mmbatch.errors import InputError
from mmbatch.hosts.private_names import require_private_names

require_private_names('data samples')

#: A sample on its way through a pipeline.
Results = dict[str, Any]


def data_names(element: BaseDataElement) -> set[str]:
    """Return the names of the element's data fields. ``element.keys()`` is many times slower."""
    return element._data_fields


def copy_element(element: BaseDataElement) -> BaseDataElement:
    """Return a shallow copy of a data element. ``element.clone()`` deep-copies all the metainfo."""
    copied = object.__new__(type(element))
    fields = vars(copied)
    fields.update(vars(element))
    fields['_data_fields'] = set(fields['_data_fields'])
    fields['_metainfo_fields'] = set(fields['_metainfo_fields'])
    return copied


def class_target(sample: object) -> object:
    """Return a data sample's classification target. Any other object is returned as it is."""
    if not isinstance(sample, BaseDataElement):
        return sample
    for field in ('label_maps', 'gt_score', 'gt_label'):
        if (target := sample.get(field)) is not None:
            return target
    raise InputError(
        f'Mixing needs label_maps, gt_score or gt_label in each data sample, but one has only '
        f'{sorted(sample.keys())}.'
    )
