"""What a check has found, and the plain values that ``mmbatch check --json`` prints of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmbatch.datasets.checks.labels import KINDS, Finding
from mmbatch.datasets.checks.survey import Survey
from mmbatch.report.check.losses import Losses
from mmbatch.report.wording import Values

#: The version of the result's layout.
VERSION = 1


@dataclass(frozen=True)
class Checked:
    surveys: list[Survey]
    losses: list[Losses]

    def findings(self) -> list[tuple[Survey, Finding]]:
        """Faults first, and then by kind. A missing file, which is found twice, is listed once."""
        every = [
            (one, found) for one in self.surveys for found in dict.fromkeys(one.labels.findings)
        ]
        order = {kind: place for place, kind in enumerate(KINDS)}
        return sorted(every, key=lambda pair: (pair[1].level != 'fault', order[pair[1].kind]))

    def describe(self, notes: Sequence[str] = ()) -> dict[str, object]:
        sources: dict[tuple[str, str], list[Survey]] = {}
        for one in self.surveys:
            sources.setdefault((one.split, one.source), []).append(one)
        findings = [_finding_row(*pair) for pair in self.findings()]
        return {
            'version': VERSION,
            'faults': sum(row['level'] == 'fault' for row in findings),
            'doubts': sum(row['level'] == 'doubt' for row in findings),
            'sources': [self._source_row(parts) for parts in sources.values()],
            'findings': findings,
            'notes': [*filter(None, map(_note, self.surveys)), *notes],
        }

    def _source_row(self, parts: Sequence[Survey]) -> Values:
        levels = [f.level for one in parts for f in set(one.labels.findings)]
        own = [one for one in self.losses if any(one.survey is part for part in parts)]
        ranking = [row for one in own for row in _loss_rows(one)]
        known = [row['loss'] for row in ranking if row['loss'] is not None]
        return {
            'split': parts[0].split,
            'name': parts[0].source,
            'samples': sum(len(one.dataset) for one in parts),
            'images': sum(int(one.labels.used.sum()) for one in parts),
            'annotations': sum(len(one.labels.ids) for one in parts),
            'faults': levels.count('fault'),
            'doubts': levels.count('doubt'),
            'dropped': [row for one in parts for row in _dropped_rows(one)],
            'loss': float(np.mean(known)) if known else None,
            'ranking': sorted(ranking, key=lambda row: (row['loss'] is None, -(row['loss'] or 0))),
        }


def _finding_row(one: Survey, finding: Finding) -> Values:
    return {
        'level': finding.level,
        'kind': finding.kind,
        'split': one.split,
        'source': one.source,
        'file': one.labels.file_of(finding),
        'annotation': None
        if finding.annotation is None
        else _id(one.labels.ids[finding.annotation]),
        'text': finding.text,
    }


def _id(given: object) -> int | str:
    return int(given) if isinstance(given, (int, np.integer)) else str(given)


def _dropped_rows(one: Survey) -> Iterator[Values]:
    labels = one.labels
    for reason, places in labels.dropped.items():
        images = np.unique(labels.image[places])
        yield {
            'what': 'annotation',
            'reason': reason,
            'count': len(places),
            'files': [labels.files[image] for image in images[images >= 0]],
            'annotations': [_id(labels.ids[place]) for place in places],
        }
    for reason, places in labels.dropped_images.items():
        files = [labels.files[place] for place in places]
        yield {'what': 'image', 'reason': reason, 'count': len(places), 'files': files}


def _loss_rows(losses: Losses) -> Iterator[Values]:
    files = losses.survey.labels.files
    for index, (loss, image) in enumerate(zip(losses.values.tolist(), losses.images, strict=True)):
        yield {
            'index': index,
            'file': files[image] if image >= 0 else None,
            'annotation': _id(losses.annotations[index]) if index in losses.annotations else None,
            'loss': loss if np.isfinite(loss) else None,
        }


def _note(one: Survey) -> str | None:
    if len(one.dataset) and not one.labels.files:
        return f'The {one.split} source {one.source} lists no image files, so it was not checked.'
    if not one.is_local:
        return (
            f'The images of the {one.split} source {one.source} are on a server, and were not read.'
        )
    return None
