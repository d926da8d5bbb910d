"""Moves the multi-source samplers of mmdet and mmpose to the start of any epoch.

These samplers keep Python generators, so their order depends on everything drawn from them so far.
A checkpoint doesn't hold that, so it is computed here from the seed.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Protocol, cast

import numpy as np
import torch

from mmbatch.errors import InputError
from mmbatch.plan.hashing import make_key

_GROUPS_AT_ONCE = 1024


class _MultiSource(Protocol):
    seed: int
    shuffle: bool
    rank: int
    world_size: int
    batch_size: int
    num_per_source: list[int]
    cumulative_sizes: list[int]
    source2inds: dict[int, Iterator[int]]
    group_ratio: Sequence[float]
    group2inds_per_source: list[dict[int, list[int]]]

    def __len__(self) -> int: ...


class _SampleSize(Protocol):
    seed: int
    dataset_size: list[int]
    dataset_index: list[list[int]]
    dataset_cycle_iter: list[Iterator[int]]


class SamplerRewinder:
    """Keeps the generators' latest states, so that reaching an epoch needn't redraw all others."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int, int], tuple[int, torch.Tensor]] = {}

    def at_epoch(self, sampler: Iterable[int], epoch: int) -> Iterable[int]:
        """Return a copy that begins ``epoch``. Any other sampler is returned as it is."""
        method = type(sampler).__iter__
        package = getattr(method, '__module__', '').partition('.')[0]
        rewind = {
            'mmpose MultiSourceSampler.__iter__': self._sources,
            'mmdet MultiSourceSampler.__iter__': self._sources,
            'mmdet GroupMultiSourceSampler.__iter__': self._groups,
            'mmdet CustomSampleSizeSampler.__iter__': self._sample_sizes,
        }.get(f'{package} {method.__qualname__}')
        if rewind is None:
            return sampler
        copied = copy.copy(sampler)
        rewind(copied, epoch)
        return copied

    def _sources(self, copied: object, epoch: int) -> None:
        sampler = cast(_MultiSource, copied)
        steps, rest = divmod(len(sampler), sampler.batch_size)
        steps += bool(rest and getattr(sampler, 'round_up', True))
        sizes = np.diff(sampler.cumulative_sizes).tolist()
        sampler.source2inds = {
            source: self._of_rank(sampler, source, size, sampler.seed, epoch * steps * quota)
            for source, (size, quota) in enumerate(zip(sizes, sampler.num_per_source, strict=True))
        }

    def _groups(self, copied: object, epoch: int) -> None:
        # mmdet draws each batch's group from NumPy's global generator, as workers ask for batches.
        sampler = cast(_MultiSource, copied)
        seed = make_key(sampler.seed, 'groups', epoch) if epoch else sampler.seed

        def indices(_: object) -> Iterator[int]:
            draws, members = np.random.default_rng(seed), sampler.group2inds_per_source
            streams = {
                (source, group): self._of_rank(sampler, source, len(found), seed, 0)
                for source, groups in enumerate(members)
                for group, found in groups.items()
            }
            while True:
                for group in draws.choice(2, _GROUPS_AT_ONCE, p=sampler.group_ratio).tolist():
                    for source, quota in enumerate(sampler.num_per_source):
                        for place in islice(streams[source, group], quota):
                            yield sampler.cumulative_sizes[source] + members[source][group][place]

        cls = type(copied)
        copied.__class__ = type(cls.__name__, (cls,), {'__iter__': indices})

    def _sample_sizes(self, copied: object, epoch: int) -> None:
        sampler = cast(_SampleSize, copied)
        sources = enumerate(zip(sampler.dataset_index, sampler.dataset_size, strict=True))
        sampler.dataset_cycle_iter = [
            map(found.__getitem__, self._passes(source, len(found), sampler.seed, epoch * quota))
            for source, (found, quota) in sources
        ]

    def _of_rank(
        self, sampler: _MultiSource, source: int, size: int, seed: int, drawn: int
    ) -> Iterator[int]:
        first = drawn * sampler.world_size + sampler.rank
        passes = self._passes(source, size, seed, first, sampler.shuffle)
        return islice(passes, 0, None, sampler.world_size)

    def _passes(
        self, source: int, size: int, seed: int, first: int, shuffle: bool = True
    ) -> Iterator[int]:
        """Yield the hosts' endless passes over ``range(size)``, from their item ``first`` on."""
        if not size:
            raise InputError(
                f"The sampler's source {source} has no sample, or none of one orientation, so no "
                'batch can be filled. Use mmbatch.MultiSourceSampler.'
            )
        (passes, offset), key = divmod(first, size), (source, size, seed)
        generator = torch.Generator().manual_seed(seed)
        done, state = self._latest.get(key, (0, generator.get_state()))
        if done <= passes:
            generator.set_state(state)
        for _ in range(done if done <= passes else 0, passes if shuffle else 0):
            torch.randperm(size, generator=generator)
        self._latest[key] = passes, generator.get_state()
        while True:
            order = torch.randperm(size, generator=generator) if shuffle else torch.arange(size)
            yield from order[offset:].tolist()
            offset = 0
