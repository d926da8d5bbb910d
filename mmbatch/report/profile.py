"""Measures how long each transform of a config's pipeline takes, stock and swapped."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from inspect import isroutine
from itertools import islice
from typing import Any

from mmengine.config import Config

from mmbatch.datasets.pipelines import own_transforms
from mmbatch.datasets.wrappers import iter_datasets
from mmbatch.errors import check_number
from mmbatch.loading.loader import PlannedLoader
from mmbatch.patching import replaced
from mmbatch.report.dry_run import dry_run
from mmbatch.report.summary import VERSION
from mmbatch.samplers.partners import unwrapped
from mmbatch.tracing.dataset import swap_table
from mmbatch.tracing.proxy import make_proxy
from mmbatch.tracing.transforms import Swapper

_SAMPLES = 96
_REST = 'Annotations, copies and collating'
#: The three runs, and their settings.
_RUNS: dict[str, dict[str, Any]] = {
    'stock': {'swap': False, 'image_cache_gb': 0},
    'swapped': {'swap': True, 'image_cache_gb': 0},
    'cached': {'swap': True},
}


def profile(cfg: Config, step_ms: float, world_size: int | None = None) -> dict[str, Any]:
    """Return the CPU ms for one sample, and the workers that a step of ``step_ms`` needs."""
    check_number("--profile's step time", step_ms, 0.001)
    with dry_run(cfg, world_size) as run:
        next(run.spans())
        loader = run.loop.dataloader
        batches = min(-(-_SAMPLES // loader.batch_size), len(loader))
        times = {name: _time(loader, batches, options) for name, options in _RUNS.items()}
        swapped = swap_table(loader.dataset)
    totals = {name: sum(spent.values()) for name, spent in times.items()}
    return {
        'version': VERSION,
        'config': cfg.filename,
        'batch_size': loader.batch_size,
        'step_ms': step_ms,
        'steps': [
            {'name': name, 'is_swapped': swapped.get(name)}
            | {n: t.get(name, 0) for n, t in times.items()}
            for name in times['stock']
        ],
        'sample_ms': totals,
        'samples_per_second': {name: 1000 / total for name, total in totals.items()},
        'workers': {n: math.ceil(t * loader.batch_size / step_ms) for n, t in totals.items()},
    }


class _Clock:
    """Adds up each transform's time. A nested transform counts as part of the outer one."""

    def __init__(self) -> None:
        self.spent: dict[str, float] = defaultdict(float)
        self._is_running = False

    def call(self, transform: object, function: Callable[..., object], *args: object) -> object:
        if self._is_running:
            return function(*args)
        self._is_running, start = True, time.process_time()
        try:
            return function(*args)
        finally:
            self.spent[type(unwrapped(transform)).__name__] += time.process_time() - start
            self._is_running = False


def _timed(transform: Any, clock: _Clock) -> object:
    call = partial(clock.call, transform, transform)
    return call if isroutine(transform) else make_proxy(transform, {'__call__': staticmethod(call)})


def _time(original: PlannedLoader, batches: int, options: dict[str, Any]) -> dict[str, float]:
    """Return each transform's ms for a sample, in a second pass, when all caches are warm."""
    settings = vars(replace(original.speed_settings, **options))
    loader = PlannedLoader(
        original.dataset, original.sampler, collate_fn=original.collate_fn, **settings
    )
    clock, apply = _Clock(), Swapper.apply
    with ExitStack() as stack:
        stack.enter_context(
            replaced(Swapper, 'apply', lambda *args: clock.call(args[1], apply, *args))
        )
        for dataset in () if settings['swap'] else iter_datasets(loader.dataset):
            if timed := [_timed(transform, clock) for transform in own_transforms(dataset)]:
                is_list = isinstance(dataset.pipeline, list)
                target = (dataset, 'pipeline') if is_list else (dataset.pipeline, 'transforms')
                stack.enter_context(replaced(*target, timed))
        for _ in range(2):
            loader.seek(0, 0)
            clock.spent.clear()
            start = time.process_time()
            samples = sum(
                len(batch_info.indices) for batch_info, _ in islice(loader.take(), batches)
            )
            total = time.process_time() - start
    clock.spent[_REST] = total - sum(clock.spent.values())
    return {name: seconds * 1000 / samples for name, seconds in clock.spent.items()}
