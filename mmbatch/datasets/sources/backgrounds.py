"""Lets a background image through the transforms that reject a sample with no object."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from mmbatch.datasets.pipelines import pipeline_transforms, with_nested
from mmbatch.datasets.wrappers import find_layout, source_name, wrapper_chain
from mmbatch.errors import InputError
from mmbatch.hosts import find_host, has_class_name
from mmbatch.patching import replaced

#: How MMEngine's datasets and mmdet's ``MultiImageMixDataset`` say that they have given up.
_WRAPPER = 'The training pipeline of the dataset wrapper always return None'
_GAVE_UP = ('Cannot find valid image after', _WRAPPER)


@contextmanager
def keeping_empty_samples(transforms: list[object]) -> Iterator[None]:
    """Set the transforms' own options for that, such as ``allow_negative_crop``, in this block."""
    with ExitStack() as stack:
        for transform, name, value in _keep_empty_options(transforms):
            stack.enter_context(replaced(transform, name, value))
        yield


def load_despite_rejection(load: Callable[[], object], dataset: object, index: int) -> object:
    """Return ``load()``, which loads ``dataset[index]``, and step in if the dataset gives up.

    A wrapper of ``Sources`` gives up on a background, or on a mosaic of backgrounds, and then gets
    the options that keep it. For any other dataset, the error names those options.
    """
    try:
        return load()
    except Exception as error:
        transforms = pipeline_transforms(dataset) if str(error).startswith(_GAVE_UP) else []
        fixes = dict.fromkeys(
            f'{name}={value} in {type(transform).__name__}'
            for transform, name, value in _keep_empty_options(transforms)
        )
        if not fixes:
            raise
        if not (has_class_name(wrapper_chain(dataset)[-1], 'Sources') and _WRAPPER in str(error)):
            source = int(find_layout(dataset).source_of(np.array([index]))[0])
            raise InputError(
                f'The pipeline rejected all that it was given from {source_name(dataset, source)}. '
                f'If those images have no objects, set {" and ".join(fixes)}, or make them a '
                'background source in a data file.'
            ) from error
    with keeping_empty_samples(transforms):
        return load()


def _keep_empty_options(transforms: list[object]) -> Iterator[tuple[object, str, object]]:
    """Yield each transform that may reject an empty sample, with the option that stops it."""
    for transform in with_nested(transforms):
        for base in type(transform).__mro__:
            host = find_host(base.__module__)
            options = host.keep_empty_options.get(base.__name__, {}) if host else {}
            for name, value in options.items():
                if getattr(transform, name, value) != value:
                    yield transform, name, value
