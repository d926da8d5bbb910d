"""Lets a background image through the transforms that reject a sample with no object."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mmbatch.datasets.pipelines import with_nested
from mmbatch.hosts import find_host
from mmbatch.patching import replaced


@contextmanager
def keeping_empty_samples(transforms: list[object]) -> Iterator[None]:
    """Set the transforms' own options for that, such as ``allow_negative_crop``, in this block."""
    with ExitStack() as stack:
        for transform in with_nested(transforms):
            for base in type(transform).__mro__:
                host = find_host(base.__module__)
                options = host.keep_empty_options.get(base.__name__, {}) if host else {}
                for name, value in options.items():
                    stack.enter_context(replaced(transform, name, value))
        yield
