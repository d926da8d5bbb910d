"""The tables of classes and of keypoints by source, for the log, ``inspect`` and ``check``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mmbatch.datasets.sources.names import listed, name_key
from mmbatch.terminal import printable_line

if TYPE_CHECKING:
    from mmbatch.datasets.sources.catalog import Catalog

#: The most rows that are printed. ``--json`` has all.
MAX_ROWS = 200


@dataclass(frozen=True)
class NameTable:
    """A table of texts, with a row for each class or keypoint and a column for each source."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]

    def __str__(self) -> str:
        rows = [self.header, *self.rows[:MAX_ROWS]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            '  '.join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in rows
        ]
        lines += [f'and {len(self.rows) - MAX_ROWS:,} more'] * (len(self.rows) > MAX_ROWS)
        return '\n'.join([self.title, *lines, *self.notes])


def name_tables(catalog: 'Catalog', splits: Sequence[str]) -> list[NameTable]:
    """Return the table of classes and, for a pose model, that of keypoints."""
    splits = [split for split in splits if catalog.has_split(split)]
    sources = {
        source: own
        for source in catalog.data.sources
        if (own := [split for split in splits if catalog.split(source, split)])
    }
    tables = [_class_table(catalog, sources, splits)]
    return tables + ([_keypoint_table(catalog, sources)] if catalog.skeleton else [])


def _class_table(catalog: 'Catalog', sources: dict[str, list[str]], splits: list[str]) -> NameTable:
    names = ['(images)', *map(printable_line, catalog.classes)]
    header, columns = ['Class'], []
    notes: list[str] = []
    for source, own in sources.items():
        cells = [_class_cells(catalog, source, split) for split in own]
        columns.append([' / '.join(by_split) for by_split in zip(*cells, strict=True)])
        header.append(source + f' ({", ".join(own)})' * (own != splits))
        notes += _class_notes(catalog, source, own)
    marks = {part[-1] for column in columns for cell in column for part in cell.split(' / ')}
    legend = {
        '-': "-: the source doesn't label this class, so the loss and the metrics leave it out.",
        '*': '*: the source has annotations of this class, but not on all of its objects.',
    }
    return NameTable(
        f'Annotations by class and source ({" / ".join(splits)})',
        header,
        [list(row) for row in zip(names, *columns, strict=True)],
        [text for mark, text in legend.items() if mark in marks] + notes,
    )


def _class_cells(catalog: 'Catalog', source: str, split: str) -> list[str]:
    catalog.class_map(source, split)  # It refuses a class that the model doesn't have.
    counts, labelled = catalog.counts(source, split).tolist(), catalog.labelled(source, split)
    return [f'{len(catalog.annotations(source, split).files):,}'] + [
        f'{count:,}' if is_labelled else f'{count:,}*' if count else '-'
        for count, is_labelled in zip(counts, labelled, strict=True)
    ]


def _class_notes(catalog: 'Catalog', source: str, splits: list[str]) -> Iterator[str]:
    if catalog.data.sources[source].background:
        yield f'{source} is a background: its images contain none of the classes.'
    models: dict[str, int] = {}
    for split in splits:
        own = catalog.annotations(source, split).class_names
        found, counts = catalog.class_map(source, split), catalog.own_counts(source, split)
        models |= {own[index]: int(found[index]) for index in np.flatnonzero(counts)}
    sharing = np.bincount([label + 1 for label in models.values()])
    mapped = [
        f'{name!r} as {catalog.classes[label]!r}'
        for name, label in models.items()
        if label >= 0 and name != catalog.classes[label]
        if name_key(name) != name_key(catalog.classes[label]) or sharing[label + 1] > 1
    ]
    if mapped:
        more = f' and {len(mapped) - 12:,} more' if mapped[12:] else ''
        yield f'{source} gives {", ".join(mapped[:12])}{more}.'
    if dropped := [name for name, label in models.items() if label < 0]:
        yield f'{source} drops {listed(dropped)}.'


def _keypoint_table(catalog: 'Catalog', sources: dict[str, list[str]]) -> NameTable:
    skeleton = catalog.skeleton
    assert skeleton is not None
    header, columns, notes = ['Keypoint'], [], []
    for source, (split, *_) in sources.items():
        if catalog.data.sources[source].background:
            continue
        annotations, found = catalog.annotations(source, split), catalog.keypoint_map(source, split)
        usable = catalog.indexed(source, split).usable['keypoints']
        counts = (annotations.keypoints[..., 2] > 0)[usable].sum(0).tolist()
        header.append(f'{source} ({split})')
        columns.append(['-' if own < 0 else f'{counts[own]:,}' for own in found])
        names = annotations.keypoint_names or list(map(str, range(len(counts))))
        if dropped := [name for own, name in enumerate(names) if own not in found]:
            notes.append(f'{source} drops the keypoints {listed(dropped, len(dropped))}.')
    if any('-' in column for column in columns):
        notes.insert(0, '-: the source lacks this keypoint, so it gets no loss there.')
    shown = list(map(printable_line, skeleton.names))
    flips = ['' if i == other else shown[other] for i, other in enumerate(skeleton.flip_indices)]
    sigmas = [f'{sigma:.3g}' for sigma in skeleton.sigmas]
    return NameTable(
        'Labelled keypoints by source',
        [*header, 'Flips with', 'Sigma'],
        [list(row) for row in zip(shown, *columns, flips, sigmas, strict=True)],
        notes,
    )
