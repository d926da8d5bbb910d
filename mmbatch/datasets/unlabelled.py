"""Finds the classes that a detector's training sample may show without a label.

A sample is made of parts: its own image, and the partners that Mosaic or MixUp mix into it. The
loader notes the source of every part that is read, however it was chosen. The sample then leaves
unlabelled each class that one of those sources doesn't label.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, SupportsIndex

import numpy as np

from mmbatch.datasets.pipelines import has_results_cache, own_transforms, with_nested
from mmbatch.datasets.source_names import iter_data_samples
from mmbatch.datasets.wrappers import iter_datasets, leaf_datasets
from mmbatch.errors import InputError
from mmbatch.hosts import PARTNER_METHODS, has_class_name, has_role, listed_trace_mode

#: The metainfo key under which a data sample holds the ids of its unlabelled classes.
UNLABELLED_CLASSES = 'unlabelled_classes'
#: How to do without the masking. Every refusal ends with this.
ANNOTATES_ALL = (
    "To train a source's unlabelled classes as background, give it `annotates: all` in the data "
    'file.'
)
#: The classes that some parts label. Each item is the bytes of one source's array ``labelled``.
ClassSets = tuple[bytes, ...]
_CLASS_SETS = 'mmbatch_class_sets'
_MIXING_NAME = re.compile('Mosaic|Mix(?![a-z])|Mixup|Paste')


def maskable_classes(dataset: object) -> np.ndarray | None:
    """Return whether each class is labelled by some of a detector's sources, but not by all.

    The result is None if there is no such class. A class that no source labels is not masked,
    as the model would then never learn to give it a low score.
    """
    sources = [
        source
        for inner in iter_datasets(dataset)
        if has_class_name(inner, 'Sources') and getattr(inner, 'task', '') in ('boxes', 'masks')
        for source in leaf_datasets(inner)
    ]
    labelled = np.array([source.labelled for source in sources if class_sets_of(source)], bool)
    maskable = np.asarray(labelled.any(0) & ~labelled.all(0))
    return maskable if maskable.any() else None


def class_sets_of(source: Any) -> ClassSets:
    """Return the classes that a source labels. A background has none, as it goes with any."""
    if getattr(source, 'is_background', True):
        return ()
    return (np.asarray(source.labelled, bool).tobytes(),)


class SampleParts:
    """The classes that the parts of the sample being loaded label.

    Args:
        maskable: The result of ``maskable_classes``.
    """

    def __init__(self, maskable: np.ndarray) -> None:
        self.class_sets: ClassSets = ()
        self._maskable, self._has_refused = maskable, False

    def add(self, class_sets: ClassSets) -> None:
        self.class_sets += tuple(one for one in class_sets if one not in self.class_sets)

    def admit(self, class_sets: ClassSets) -> bool:
        """Add a partner if it labels the same classes as the other parts. Return whether it does.

        A background goes with any sample. If the sample itself is one, its first other partner
        decides the classes. A background never replaces a partner that was refused. With these
        rules, each source has the same share of the partners as it has of the samples.
        """
        if class_sets:
            fits = not self.class_sets or all(one in self.class_sets for one in class_sets)
        else:
            fits = not self._has_refused
        self._has_refused = not fits
        if fits:
            self.add(class_sets)
        return fits

    def mark(self, sample: object) -> None:
        """Write the unlabelled classes into a packed sample. One that has a box there is not."""
        unlabelled = np.zeros_like(self._maskable)
        for labelled in self.class_sets:
            unlabelled |= self._maskable & ~np.frombuffer(labelled, bool)
        packed = sample.get('data_samples') if isinstance(sample, Mapping) else None
        for element in iter_data_samples(packed):
            boxed = getattr(element.get('gt_instances'), 'labels', ())
            classes = np.setdiff1d(np.flatnonzero(unlabelled), np.asarray(boxed, int))
            element.set_field(classes, UNLABELLED_CLASSES, field_type='metainfo')


#: The parts of the sample being loaded, if the sources label different classes.
current_parts: ContextVar[SampleParts | None] = ContextVar('current_parts', default=None)


def load_marked(load: Callable[[], object], maskable: np.ndarray | None) -> object:
    """Load a sample and, unless ``maskable`` is None, write its unlabelled classes into it."""
    if maskable is None:
        return load()
    token = current_parts.set(parts := SampleParts(maskable))
    try:
        parts.mark(sample := load())
    finally:
        current_parts.reset(token)
    return sample


def note_source(source: object) -> None:
    """Note that the sample being loaded has read one of this source's records."""
    if parts := current_parts.get():
        parts.add(class_sets_of(source))


def stamp_entry(entry: dict[str, Any]) -> None:
    """Write the present sample's classes into its copy in a ``results_cache``."""
    if parts := current_parts.get():
        entry[_CLASS_SETS] = parts.class_sets


def admit_entry(entry: Mapping[str, Any]) -> bool:
    """Return whether an entry of a ``results_cache`` may be a partner. If so, note its classes."""
    parts = current_parts.get()
    return parts is None or parts.admit(entry.get(_CLASS_SETS, ()))


class _NotingCache(list[Any]):
    """A host's ``results_cache`` that notes the classes of each entry that is read."""

    def append(self, entry: dict[str, Any]) -> None:
        stamp_entry(entry)
        super().append(entry)

    def __getitem__(self, index: SupportsIndex) -> Any:  # type: ignore[override]
        entry = super().__getitem__(index)
        if parts := current_parts.get():
            parts.add(entry.get(_CLASS_SETS, ()))
        return entry


def follow_mixing(dataset: object) -> None:
    """Make the cached mixing transforms note their partners. Refuse any other that hides them."""
    for inner in iter_datasets(dataset):
        transforms = own_transforms(inner)
        for transform in with_nested(transforms):
            if listed_trace_mode(type(transform)) == 'cached':
                if not isinstance(transform.results_cache, _NotingCache):
                    transform.results_cache = _NotingCache()
            elif has_results_cache(transform):
                raise unknown_parts_error(transform)
            elif not _reads_from_dataset(transform, inner):
                refuse_mixing([transform])


def refuse_mixing(transforms: Iterable[object]) -> None:
    """Raise if the name of a transform or a batch augment, or of a base, says that it mixes."""
    for transform in transforms:
        names = [getattr(transform, '__name__', ''), *(c.__name__ for c in type(transform).__mro__)]
        if any(map(_MIXING_NAME.search, names)):
            raise unknown_parts_error(transform)


def unknown_parts_error(transform: object) -> InputError:
    return InputError(
        f"The sources label different classes, and mmbatch can't tell from which sources "
        f'{getattr(transform, "__name__", type(transform).__name__)} takes the images that it '
        "mixes in. Use mmdet's CachedMosaic or CachedMixUp, or a transform with get_indexes inside "
        f'MultiImageMixDataset. If it mixes in no other image, rename it. {ANNOTATES_ALL}'
    )


def _reads_from_dataset(transform: object, owner: object) -> bool:
    picks_indices = any(hasattr(transform, name) for name in PARTNER_METHODS)
    return picks_indices and has_role(owner, 'mixing_wrappers')
