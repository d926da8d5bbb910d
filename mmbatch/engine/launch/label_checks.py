"""Logs what is wrong with a run's labels, before its first step."""

import logging
from collections import Counter
from collections.abc import Mapping

from mmengine.logging import MMLogger

from mmbatch.datasets.checks.labels import KINDS
from mmbatch.datasets.checks.survey import TEST, Survey, survey
from mmbatch.distributed import on_rank_0
from mmbatch.errors import InputError


def check_labels(datasets: Mapping[str, object], logger: MMLogger) -> None:
    """Check the labels of each split's dataset. All ranks must call this. Rank 0 does the work."""

    def check() -> None:
        try:
            _log_findings(survey(datasets, folders=False), logger)
        except InputError:
            raise
        except Exception as error:  # A dataset of the user's may list its samples in any way.
            logger.warning(f"The labels couldn't be checked: {type(error).__name__}: {error}")

    on_rank_0(check)


def _log_findings(surveys: list[Survey], logger: MMLogger) -> None:
    for source in surveys:
        for finding in source.labels.findings:
            if finding.kind == 'not_finite' and (finding.stops or source.split == TEST):
                harm = 'the metrics wrong' if source.split == TEST else 'the loss NaN'
                raise InputError(
                    f'In {source.labels.origin}, {finding.text}, for '
                    f'{source.labels.file_of(finding)}. That would make {harm}. Mend or remove it; '
                    '`mmbatch check` lists all such values.'
                )
            if finding.stops:
                raise InputError(f'In {source.labels.origin}, {finding.text}')
    lines = [line for source in surveys if source.labels.files for line in _describe(source)]
    levels = {finding.level for source in surveys for finding in source.labels.findings}
    if levels:
        lines.append('`mmbatch check CONFIG` lists them all, and reads the images too.')
    if lines:
        level = logging.WARNING if 'fault' in levels else logging.INFO
        logger.log(level, '\n'.join(['The labels, checked without reading an image:', *lines]))


def _describe(source: Survey) -> list[str]:
    labels = source.labels
    counts = Counter((finding.level, finding.kind) for finding in labels.findings)
    first = {(f.level, f.kind): f for f in reversed(labels.findings)}
    lines = [f'  {source.source}, {source.split}: {labels.used.sum():,} images']
    for (level, kind), count in sorted(counts.items(), key=lambda item: item[0][0] != 'fault'):
        file = labels.file_of(first[level, kind])
        lines.append(f'    {count:,} × {KINDS[kind]} ({level}), as in {file}')
    for noun, dropped in (('annotation', labels.dropped), ('image', labels.dropped_images)):
        lines += [f'    {len(at):,} × {noun} dropped: {why}' for why, at in dropped.items()]
    return lines
