"""The dataset wrapper that loads a planned batch: it seeds each sample and passes on the scale."""

from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, count
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from mmengine.registry import DATASETS as ALL_DATASETS
from mmengine.structures import BaseDataElement
from torch.utils.data import Dataset, get_worker_info

from mmbatch.context import PLANNED_SCALE, SampleContext, current_sample, scale_not_applied_error
from mmbatch.datasets.pipelines import (
    bind_transforms,
    has_results_cache,
    pipeline_owners,
    pipeline_transforms,
    with_nested,
)
from mmbatch.datasets.source_names import SourceMarker
from mmbatch.datasets.sources.backgrounds import load_despite_rejection
from mmbatch.datasets.unlabelled import follow_mixing, load_marked, maskable_classes
from mmbatch.datasets.wrappers import leaf_datasets
from mmbatch.errors import InputError
from mmbatch.loading.damaged_files import damaged_file, replacement_indices
from mmbatch.loading.seeding import SampleSeeder, preserve_rng_state
from mmbatch.loading.speed_settings import SpeedSettings
from mmbatch.loading.upcoming_files import UpcomingFiles
from mmbatch.plan.hashing import extend_keys, make_key
from mmbatch.plan.shares import Partners
from mmbatch.registry import DATASETS
from mmbatch.samplers.batch_plan import BatchPlan, FirstIndex, PlannedBatch
from mmbatch.samplers.partners import follow_shares
from mmbatch.samplers.recent import RecentDraws, may_hold_out, recent_steps
from mmbatch.storage.file_reading import with_retries
from mmbatch.storage.image_cache import ImageCache
from mmbatch.storage.read_ahead import ReadAhead, RecentStamps
from mmbatch.tracing.dataset import planned_cache_transforms, swapped_dataset
from mmbatch.tracing.tested import forget_if_patched

# Rendering an image pushes Python's objects out of the CPU's cache. So the pipeline runs for a few
# samples, and their images are rendered afterwards. Until then, each holds its decoded files.
_RENDERED_TOGETHER = 8


class Request(NamedTuple):
    """What a ``PlannedLoader`` sends to a worker.

    Attributes:
        recent: The indices of the last few steps, if the pipeline takes partners from them.
        ahead: The indices that this worker gets next, as far as they are known.
        pass_number: Counts the passes over all loaders.
    """

    batch: PlannedBatch
    recent: list[int] | None = None
    ahead: Sequence[int] = ()
    pass_number: int | None = None


class Loaded(NamedTuple):
    """A batch's samples, with the fields of its ``BatchInfo`` that only the worker knows."""

    samples: PlannedBatch
    needs_resize: bool
    damaged: tuple[str, ...]


@DATASETS.register_module()
class PlannedDataset(Dataset[Any]):
    """Wraps a dataset so that a plain ``DataLoader`` seeds each sample and passes on its scale.

    Build the sampler on the wrapper. ``PlannedLoader`` does all this without it. Reading or setting
    any other attribute reaches the wrapped dataset.

    Args:
        dataset: A dataset or its config.
        model_resizes: Whether your own code resizes to the planned scale after the loader. If
            False, a batch that nothing resized is an error. Default: ``False``.

    Example:
        >>> import torch
        >>> import mmbatch
        >>> class Noise(torch.utils.data.Dataset):
        ...     def __len__(self):
        ...         return 8
        ...     def __getitem__(self, index):
        ...         return torch.rand(2)
        >>> def first_batch():
        ...     dataset = mmbatch.PlannedDataset(Noise())
        ...     sampler = mmbatch.MultiSourceSampler(dataset, 4, seed=0)
        ...     return next(iter(torch.utils.data.DataLoader(dataset, 4, sampler=sampler)))
        >>> torch.equal(first_batch(), first_batch())
        True
    """

    # These are the wrapper's own attributes. All others are the wrapped dataset's.
    dataset: Any
    model_resizes: bool
    partners: Partners | None
    _marker: SourceMarker
    _maskable: np.ndarray | None
    _settings: SpeedSettings
    _skips_damaged: bool
    _may_hold_out: bool
    _cache: ImageCache | None
    _stamps: RecentStamps | None
    _read_ahead: dict[int, ReadAhead]
    _upcoming: UpcomingFiles | None
    _traced: Any
    _patch_count: int | None
    _seeder: SampleSeeder | None

    def __init__(
        self, dataset: Dataset[Any] | Sized | dict[str, Any], model_resizes: bool = False
    ) -> None:
        self.dataset = ALL_DATASETS.build(dataset) if isinstance(dataset, dict) else dataset
        self.model_resizes = model_resizes
        self._marker, self._maskable = SourceMarker(self.dataset), None
        self._settings = SpeedSettings(swap=False)
        self._skips_damaged = self._may_hold_out = False
        self.partners = self._cache = self._traced = self._seeder = self._patch_count = None
        self._stamps, self._read_ahead, self._upcoming = None, {}, None
        bind_transforms(self.dataset)

    @classmethod
    def for_loader(
        cls, dataset: Any, is_training: bool, settings: SpeedSettings
    ) -> 'PlannedDataset':
        """Return a new wrapper for a ``PlannedLoader``.

        In training, it also applies the speed settings and replaces samples with damaged files.
        """
        is_wrapped = isinstance(dataset, PlannedDataset)
        planned = cls(dataset.dataset, dataset.model_resizes) if is_wrapped else cls(dataset)
        is_test = any(getattr(leaf, 'test_mode', False) for leaf in leaf_datasets(planned))
        planned._skips_damaged = is_training and not is_test
        planned._settings = settings if planned._skips_damaged else replace(settings, swap=False)
        return planned

    def prepare(
        self,
        plan: BatchPlan,
        in_flight: int,
        open_cache: Callable[[object, int], ImageCache | None],
    ) -> None:
        """Bind the pipeline to the plan. Call this before workers start, as hooks may change it.

        Args:
            in_flight: The most batches that are being loaded at a time.
            open_cache: Returns the image cache, given the dataset and the number of recent images.
        """
        bind_transforms(self)
        follow_shares(self, plan.shares, self._settings.recent_partners)
        self._maskable = maskable_classes(self) if self._skips_damaged else None
        if self._maskable is not None:
            follow_mixing(self)
        self._traced = self._seeder = self._upcoming = None
        self._may_hold_out = may_hold_out(plan)
        if self._skips_damaged:
            steps = recent_steps(plan.batch_size) + in_flight if self.reads_recent else 0
            self._cache = open_cache(self.dataset, 2 * steps * max(plan.batch_sizes))
        if self._stamps is None and self._cache is not None and self.reads_recent:
            self._stamps = RecentStamps(is_shared=in_flight > 0)

    def warm_up(self, epoch: int) -> None:
        """Do the work of a worker's first batch now, so that forked workers share the results.

        That work reads thousands of objects. Python writes to each object that it reads, so every
        worker would get its own copy of several megabytes.
        """
        self._seeder = SampleSeeder(self.dataset, epoch)
        self._dataset_to_read()

    def end_pass(self, pass_number: int) -> None:
        """End the threads that read ahead for a pass in this process, and drop their bytes."""
        if (read_ahead := self._read_ahead.pop(pass_number, None)) is not None:
            read_ahead.close()

    @property
    def reads_recent(self) -> bool:
        """Whether the pipeline takes partners from the samples of the last few steps."""
        settings = self._settings
        return (
            settings.swap and bool(planned_cache_transforms(self.dataset))
        ) or settings.recent_partners

    def unreplayable_transforms(self) -> list[str]:
        """Return the names of the transforms whose cache of samples a resume can't rebuild."""
        replayed = planned_cache_transforms(self.dataset) if self._settings.swap else []
        cached = filter(has_results_cache, with_nested(pipeline_transforms(self.dataset)))
        return sorted({type(one).__name__ for one in cached if one not in replayed})

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._load_sample(SampleContext(None, 0, index, self, self.partners))

    def __getitems__(self, indices: Any) -> Any:
        if isinstance(indices, Request):
            # The generators stay seeded for the collate function. The loader restores them.
            return self._load_batch(indices)
        batch = indices[0].batch if isinstance(indices[0], FirstIndex) else indices
        if not isinstance(batch, PlannedBatch) or batch != indices:
            raise InputError(
                "PlannedDataset got a batch that is not one of a plan's, so it can't seed the "
                'samples. Use mmbatch.PlannedLoader on the plain dataset, or build one of '
                "mmbatch's samplers on the PlannedDataset with the loader's batch size."
            )
        with preserve_rng_state() if get_worker_info() is None else nullcontext():
            loaded = self._load_batch(Request(batch))
        if loaded.needs_resize:
            raise scale_not_applied_error(batch.scale)
        return loaded.samples

    def __getattr__(self, name: str) -> Any:
        if name in PlannedDataset.__annotations__ or name.startswith('__'):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in PlannedDataset.__annotations__:
            super().__setattr__(name, value)
        else:
            # Hooks switch pipelines by assigning to the loader's dataset.
            for owner in pipeline_owners(self.dataset) if name == 'pipeline' else [self.dataset]:
                setattr(owner, name, value)

    def __getstate__(self) -> dict[str, object]:
        rebuilt = dict.fromkeys(('_traced', '_seeder', '_upcoming'))
        return {**vars(self), **rebuilt, '_read_ahead': {}}

    def _load_batch(self, request: Request) -> Loaded:
        batch, recent_indices = request.batch, request.recent
        # Without workers, a hook's patch to a host takes effect in the middle of a pass.
        is_patchable = self._settings.swap and get_worker_info() is None
        if is_patchable and (patch_count := forget_if_patched()) != self._patch_count:
            self._traced, self._upcoming, self._patch_count = None, None, patch_count
        keys = extend_keys(make_key(batch.step_key, 'sample'), np.asarray(batch.places))
        order, recent = list(range(len(batch))), None
        # An unknown sampler may draw only a training fold, so extra samples come from its batch.
        spares = batch if self._may_hold_out else ()
        if recent_indices is not None:
            shares = self.partners and self.partners.shares
            layout = shares.layout if shares and shares.single_source else None
            recent = RecentDraws(
                self, recent_indices, layout, self._settings.recent_partners, spares
            )
            # A transform may mix in the batch's earlier samples, and a batch may be sorted by
            # source. So the samples are loaded in a random order.
            order = keys.argsort().tolist()
        if (seeder := self._seeder) is None or seeder.epoch != batch.epoch:
            seeder = self._seeder = SampleSeeder(self.dataset, batch.epoch)
        samples = batch.with_items([None] * len(batch))
        damaged: list[str] = []
        read_ahead, has_told = self._read_ahead_for(request), False

        def load(place: int, render_late: bool) -> SampleContext:
            context = SampleContext(
                batch.scale, batch.epoch, batch[place], self, self.partners, recent, self._cache
            )
            context.read_ahead, context.place = read_ahead, place
            context.pending_renders = [] if render_late else None
            key = int(keys[place])
            samples[place] = self._load_or_replace(context, seeder, key, spares, damaged)
            return context

        contexts: list[SampleContext] = []
        for done, place in enumerate(order):
            if not has_told and read_ahead is not None and read_ahead.is_active:
                indices = [*(batch[later] for later in order[done:]), *request.ahead]
                read_ahead.expect(self._upcoming_files().of(indices))
                has_told = True
            contexts.append(load(place, render_late=True))
            if len(contexts) % _RENDERED_TOGETHER == 0 or len(contexts) == len(order):
                _render(contexts[-_RENDERED_TOGETHER:], partial(load, render_late=False))
        is_resized = batch.scale is None or all(one.scale_claimed for one in contexts)
        return Loaded(samples, not (is_resized or self.model_resizes), tuple(damaged))

    def _read_ahead_for(self, request: Request) -> ReadAhead | None:
        if (number := request.pass_number) is not None and number not in self._read_ahead:
            # A persistent worker is not told when a pass ends.
            for earlier in list(self._read_ahead) if get_worker_info() else ():
                self.end_pass(earlier)
            shares_stamps = request.recent is not None and self._upcoming_files().knows_all
            stamps = self._stamps if shares_stamps else None
            self._read_ahead[number] = ReadAhead(self._cache, str(number), stamps)
        return None if number is None else self._read_ahead[number]

    def _upcoming_files(self) -> UpcomingFiles:
        if (upcoming := self._upcoming) is None:
            upcoming = self._upcoming = UpcomingFiles(self.dataset, self._settings.swap)
        return upcoming

    def _dataset_to_read(self) -> Any:
        if not self._settings.swap:
            return self.dataset
        # Another thread may begin a pass, and so reset the attribute, at any moment.
        if (traced := self._traced) is None:
            traced = self._traced = swapped_dataset(self.dataset)
        return traced

    def _load_or_replace(
        self,
        context: SampleContext,
        seeder: SampleSeeder,
        key: int,
        spares: Sequence[int],
        damaged: list[str],
    ) -> object:
        """Load a sample or, if one of its files is damaged, a spare or another of its source."""
        first, others = context.index, None
        for attempt in count(1):
            load = partial(self._load_sample, context)
            try:
                # This retries the reads of other code. With the same seed, the sample is the same.
                return with_retries(partial(seeder.load, load, context.index, key))
            except Exception as error:
                may_skip = self._skips_damaged and isinstance(first, Integral)
                if not may_skip or (path := damaged_file(error)) is None:
                    raise
            damaged.append(path)
            others = others or chain(
                (spare for spare in spares if spare != first),
                replacement_indices(self, self.partners, context.epoch, first, key),
            )
            if (index := next(others, None)) is None:
                break
            context.index, key = index, make_key(key, attempt)
        raise InputError(
            f"{path} can't be decoded, and nor can any other file of its source that was tried. "
            'Check how the source was copied or unpacked.'
        )

    def _load_sample(self, context: SampleContext) -> object:
        dataset = self._dataset_to_read()
        context.has_opened_image = False
        if context.pending_renders:  # They are those of an attempt that failed.
            context.pending_renders.clear()
        token = current_sample.set(context)
        try:
            load = partial(load_marked, lambda: dataset[context.index], self._maskable)
            sample = load_despite_rejection(load, self.dataset, context.index)
        finally:
            current_sample.reset(token)
        self._marker.mark(sample, context.index)
        if context.scale and isinstance(sample, Mapping):
            data_sample = sample.get('data_samples')
            if isinstance(data_sample, BaseDataElement):
                data_sample.set_field(context.scale, PLANNED_SCALE, field_type='metainfo')
        return sample


def _render(contexts: Sequence[SampleContext], load_again: Callable[[int], object]) -> None:
    """Render the samples' images. Load a sample again if that fails, as for a damaged file."""
    for context in contexts:
        try:
            context.render()
        except Exception:
            with preserve_rng_state():  # The collate function goes on from the last sample's.
                load_again(context.place)
