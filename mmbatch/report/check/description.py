"""The result of a check, and its conversion to the values that ``--json`` prints."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmbatch.datasets.checks.annotations import DatasetCheck
from mmbatch.datasets.checks.labels import KINDS, Finding
from mmbatch.report.check.losses import Losses
from mmbatch.report.formatting import Values

#: The version of the JSON's layout.
VERSION = 1


@dataclass(frozen=True)
class CheckResult:
    checks: list[DatasetCheck]
    losses: list[Losses]

    def findings(self) -> list[tuple[DatasetCheck, Finding]]:
        """Return the findings without duplicates: faults first, and then sorted by kind.

        A missing file would otherwise appear twice, from the annotations and from reading it.
        """
        pairs = [(check, f) for check in self.checks for f in dict.fromkeys(check.labels.findings)]
        order = {kind: index for index, kind in enumerate(KINDS)}
        return sorted(pairs, key=lambda pair: (pair[1].level != 'fault', order[pair[1].kind]))

    def describe(self, notes: Sequence[str] = ()) -> dict[str, object]:
        """Return the plain values that ``mmbatch check --json`` prints, with ``notes`` added."""
        sources: dict[tuple[str, str], list[DatasetCheck]] = {}
        for check in self.checks:
            sources.setdefault((check.split, check.source), []).append(check)
        findings = [_finding_row(*pair) for pair in self.findings()]
        return {
            'version': VERSION,
            'faults': sum(row['level'] == 'fault' for row in findings),
            'doubts': sum(row['level'] == 'doubt' for row in findings),
            'sources': [self._source_row(parts) for parts in sources.values()],
            'findings': findings,
            'notes': [*filter(None, map(_note, self.checks)), *notes],
        }

    def _source_row(self, parts: Sequence[DatasetCheck]) -> Values:
        levels = [f.level for each in parts for f in set(each.labels.findings)]
        losses = [each for each in self.losses if any(each.check is part for part in parts)]
        ranking = [row for each in losses for row in _loss_rows(each)]
        known = [row['loss'] for row in ranking if row['loss'] is not None]
        return {
            'split': parts[0].split,
            'name': parts[0].source,
            'samples': sum(len(each.dataset) for each in parts),
            'images': sum(int(each.labels.used.sum()) for each in parts),
            'annotations': sum(len(each.labels.ids) for each in parts),
            'faults': levels.count('fault'),
            'doubts': levels.count('doubt'),
            'dropped': [row for each in parts for row in _dropped_rows(each)],
            'loss': float(np.mean(known)) if known else None,
            'ranking': sorted(ranking, key=lambda row: (row['loss'] is None, -(row['loss'] or 0))),
        }


def _finding_row(check: DatasetCheck, finding: Finding) -> Values:
    index = finding.annotation
    return {
        'level': finding.level,
        'kind': finding.kind,
        'split': check.split,
        'source': check.source,
        'file': check.labels.file_of(finding),
        'annotation': None if index is None else _json_id(check.labels.ids[index]),
        'text': finding.text,
    }


def _json_id(given: object) -> int | str:
    return int(given) if isinstance(given, (int, np.integer)) else str(given)


def _dropped_rows(check: DatasetCheck) -> Iterator[Values]:
    labels = check.labels
    for reason, indices in labels.dropped.items():
        images = np.unique(labels.image[indices])
        yield {
            'what': 'annotation',
            'reason': reason,
            'count': len(indices),
            'files': [labels.files[image] for image in images[images >= 0]],
            'annotations': [_json_id(labels.ids[index]) for index in indices],
        }
    for reason, indices in labels.dropped_images.items():
        files = [labels.files[index] for index in indices]
        yield {'what': 'image', 'reason': reason, 'count': len(indices), 'files': files}


def _loss_rows(losses: Losses) -> Iterator[Values]:
    files = losses.check.labels.files
    for index, (loss, image) in enumerate(zip(losses.values.tolist(), losses.images, strict=True)):
        yield {
            'index': index,
            'file': files[image] if image >= 0 else None,
            'annotation': _json_id(losses.annotations[index])
            if index in losses.annotations
            else None,
            'loss': loss if np.isfinite(loss) else None,
        }


def _note(check: DatasetCheck) -> str | None:
    source = f'{check.split} source {check.source}'
    if len(check.dataset) and not check.labels.files:
        return f'The {source} lists no image files, so it was not checked.'
    if not check.is_local:
        return f'The images of the {source} are on a server, and were not read.'
    return None
