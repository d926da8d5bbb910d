"""Computes the sources' weights from a ratio, a temperature or their sizes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mmbatch.errors import InputError, InputTypeError, check_number
from mmbatch.plan.schedule import Schedule, parse_schedule


def source_weights(
    sizes: Sequence[int],
    source_ratio: object,
    temperature: object,
    name_of: Callable[[int], str],
    given_names: Sequence[str | None],
) -> Schedule[tuple[float, ...]]:
    """Return the sources' weights by epoch, scaled so that the largest is 1.

    Args:
        name_of: Describes a source in an error message.
        given_names: Each source's ``source_name``, or None if it has none.
    """

    def from_temperature(value: Any) -> tuple[float, ...]:
        if check_number('temperature', value) == 0:
            raise InputError(
                'temperature must be above 0, but got 0. At 1 the sources are drawn by size, and '
                'higher values even them out.'
            )
        largest = max(sizes)
        return tuple(math.pow(size / largest, 1 / value) for size in sizes)

    def from_ratio(value: object) -> tuple[float, ...]:
        if isinstance(value, Mapping):
            value = _ratio_by_name(value, given_names, name_of)
        if not isinstance(value, (list, tuple, np.ndarray)):
            raise InputTypeError(
                'source_ratio must be a list of numbers, such as [3, 1], or a number for each '
                f'name, such as dict(coco=3, lab=1), but got {value!r}.'
            )
        if len(value) != len(sizes):
            names = ', '.join(name_of(source) for source in range(min(len(sizes), 10)))
            raise InputError(
                f'source_ratio {list(value)} has {len(value)} values, but the dataset has '
                f'{len(sizes)} source{"s" * (len(sizes) > 1)}: {names}. Give one value for each '
                'part of the CombinedDataset or ConcatDataset.'
            )
        ratio = [check_number('A value of source_ratio', share) for share in value]
        if not (largest := max(ratio)):
            raise InputError(f'source_ratio {list(value)} draws nothing. Give a source a share.')
        for source, (share, size) in enumerate(zip(ratio, sizes, strict=True)):
            if share and not size:
                raise InputError(
                    f'Source {source}, {name_of(source)}, is empty, but source_ratio '
                    f'{list(value)} gives it a share. Check its annotation file and filters, or '
                    'set its share to 0.'
                )
        return tuple(share / largest for share in ratio)

    if source_ratio is None:
        given = 1 if temperature is None else temperature
        return parse_schedule('temperature', given, from_temperature)
    if temperature is not None:
        raise InputError(
            f'Both source_ratio={source_ratio} and temperature={temperature} set the shares. '
            'Give one of them, and None for the other.'
        )
    if isinstance(source_ratio, Mapping) and any(map(_is_name, source_ratio)):
        if not all(map(_is_name, source_ratio)):
            raise InputError(
                f'source_ratio {dict(source_ratio)} has both names and epochs as its keys. To '
                "replace a base config's ratio, add '_delete_': True to yours."
            )
        source_ratio = {0: source_ratio}
    return parse_schedule('source_ratio', source_ratio, from_ratio)


def _is_name(key: object) -> bool:
    return isinstance(key, str) and not key.strip().lstrip('-').replace('.', '', 1).isdecimal()


def _ratio_by_name(
    ratio: Mapping[object, object], names: Sequence[str | None], name_of: Callable[[int], str]
) -> list[object]:
    if None in names:
        raise InputError(
            f'source_ratio {dict(ratio)} goes by name, but source {names.index(None)}, '
            f'{name_of(names.index(None))}, has none. Give each dataset a source_name.'
        )
    if unknown := [key for key in ratio if key not in names]:
        raise InputError(
            f'source_ratio has a share for {unknown[0]!r}, but the sources are '
            f'{", ".join(map(repr, names[:20]))}. Correct the name or, if a base config gives it, '
            'add _delete_=True to your ratio.'
        )
    if missing := [name for name in names if name not in ratio]:
        raise InputError(
            f'source_ratio {dict(ratio)} has no share for {missing[0]!r}. To leave that source '
            'out, give it 0.'
        )
    return [ratio[name] for name in names]
