"""``Sources``, the dataset that a data file describes."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate
from typing import Any, get_args

from mmengine.dataset import BaseDataset
from mmengine.logging import print_log

from mmbatch.context import foreign_train_loop
from mmbatch.datasets.formats.annotations import Task
from mmbatch.datasets.pipelines import own_transforms, with_nested
from mmbatch.datasets.sources.backgrounds import keeping_empty_samples
from mmbatch.datasets.sources.catalog import Catalog
from mmbatch.datasets.sources.data_file import SPLITS, Data
from mmbatch.datasets.sources.names import listed
from mmbatch.datasets.sources.source import (
    BottomupSource,
    ClassificationSource,
    DetectionSource,
    Record,
    Source,
    TopdownSource,
)
from mmbatch.datasets.sources.tasks import DataMode, task_of_pipeline
from mmbatch.datasets.unlabelled import ANNOTATES_ALL, maskable_classes
from mmbatch.datasets.wrappers import wrapper_chain
from mmbatch.errors import InputError, check_choice
from mmbatch.hosts import has_class_name, has_role
from mmbatch.hosts.private_names import require_private_names
from mmbatch.patching import replaced
from mmbatch.registry import DATASETS

_SOURCE_CLASSES: dict[str, type[Source]] = {
    'boxes': DetectionSource,
    'masks': DetectionSource,
    'classification': ClassificationSource,
    'topdown': TopdownSource,
    'bottomup': BottomupSource,
}
_WEIGHTS = 'keypoints_visible_weights'


@DATASETS.register_module()
class Sources(BaseDataset):
    """Dataset that joins named sources in COCO, YOLO, Pascal VOC or class-folder format.

    The sources' classes and keypoints are matched by name, so their ids need not agree. A record is
    what the host's own pipeline expects: that of mmdet's or mmpose's ``CocoDataset``, or that of a
    classifier. ``MultiSourceSampler`` draws the sources by the data file's ``share`` and
    ``balance``. The annotations are parsed once, and all ranks and workers share the result.

    Args:
        data: A data file, its content as a dict or as JSON text, or a single export: its folder,
            its COCO file or its YOLO ``data.yaml``. The manual's page on sources lists the keys.
        split: ``'train'``, ``'val'`` or ``'test'``. Sources without it are left out.
            Default: ``'train'``.
        pipeline: Transforms, or their configs. Default: ``()``.
        task: ``'boxes'``, ``'masks'``, ``'keypoints'`` or ``'classification'``. None takes it from
            the pipeline, or else from the files. Default: ``None``.
        data_mode: For keypoints, ``'topdown'`` makes a sample of each person, and ``'bottomup'`` of
            each image. None takes it from the pipeline, or else is ``'topdown'``.
            Default: ``None``.
        classes: The model's classes, such as a checkpoint's, in place of the data file's.
            Default: ``None``.
        keypoints: The model's keypoints, in place of the data file's. Default: ``None``.
        skeleton: A skeleton in the form of mmpose's ``metainfo``, or that as JSON text. It is used
            if a source has all of its keypoints, and gives sigmas to those that it names.
            Default: ``None``.
        filter_cfg: mmdet's ``filter_empty_gt`` and ``min_size``, for training. Background images
            are kept in spite of ``filter_empty_gt``. Default: ``None``.
        indices: Use only the samples with these indices or, for a number, only the first so many of
            each source. Default: ``None``.
        test_mode: Whether the samples are for evaluation. None means that ``split`` is not
            ``'train'``. Default: ``None``.
        lazy_init: Whether to wait for ``full_init`` before reading anything. Default: ``False``.
        max_refetch: How often to try another sample if the pipeline rejects one.
            Default: ``1000``.

    Example:
        >>> from pathlib import Path
        >>> from mmbatch import Sources
        >>> from mmbatch.demo.shapes import draw_shapes
        >>> draw_shapes(Path('day'), 'day', count=12)
        >>> draw_shapes(Path('night'), 'night', count=6)
        >>> sources = dict(day=dict(train='day'), night=dict(train='night', rename=dict(bar='rod')))
        >>> dataset = Sources(dict(sources=sources))
        >>> len(dataset), dataset.metainfo['classes'][-1]
        (18, 'rod')
        >>> dataset[12]['source_name'], dataset[12]['gt_label']
        ('night', 6)
    """

    catalog: Catalog
    task: Task
    #: The sources that have this split.
    datasets: list[Source]
    _fully_initialized: bool
    _has_checked_loop = False

    def __init__(
        self,
        data: Data,
        split: str = 'train',
        pipeline: Sequence[Mapping[str, Any] | Callable[..., Any]] = (),
        *,
        task: Task | None = None,
        data_mode: DataMode | None = None,
        classes: Sequence[str] | None = None,
        keypoints: Sequence[str] | None = None,
        skeleton: Mapping[str, Any] | str | None = None,
        filter_cfg: Mapping[str, Any] | None = None,
        indices: int | Sequence[int] | None = None,
        test_mode: bool | None = None,
        lazy_init: bool = False,
        max_refetch: int = 1000,
    ) -> None:
        require_private_names('datasets')
        self.split = check_choice('split', split, SPLITS)
        if data_mode is not None:
            check_choice('data_mode', data_mode, get_args(DataMode))
        super().__init__(
            filter_cfg=filter_cfg,
            pipeline=list(pipeline),
            test_mode=split != 'train' if test_mode is None else test_mode,
            lazy_init=True,
            max_refetch=max_refetch,
        )
        shown_task, shown_mode = task_of_pipeline(self.pipeline.transforms)
        self.data_mode, self._chosen = data_mode or shown_mode, indices
        task = task or ('keypoints' if self.data_mode else shown_task)
        self.catalog = Catalog(data, task, classes, keypoints, skeleton)
        self.datasets = []
        if not lazy_init:
            self.full_init()

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        catalog = self.catalog
        self.task = catalog.task
        self.data_mode = (self.data_mode or 'topdown') if self.task == 'keypoints' else None
        names = self._source_names()
        for name in names if self.split == 'train' else ():
            catalog.check_renaming(name)
        self._metainfo = {'classes': catalog.classes}
        if catalog.skeleton:
            self._metainfo |= catalog.skeleton.metainfo()
        cls, self.datasets = _SOURCE_CLASSES[self.data_mode or self.task], []
        for name in names:
            previous = self.datasets[-1] if self.datasets else None
            options = self._metainfo, self.filter_cfg, self.test_mode
            self.datasets.append(cls(catalog, name, self.split, previous, *options))
        if self.task == 'keypoints' and not self.test_mode:
            self._check_pose_pipeline()
        self._count_samples()
        self._fully_initialized = True
        if self._chosen is not None:
            self.get_subset_(self._chosen)

    @property
    def metainfo(self) -> dict[str, Any]:
        self.full_init()
        return copy.deepcopy(self._metainfo)

    @property
    def source_ratio(self) -> dict[str, float] | None:
        """The data file's share of each source, by name. None draws them by size."""
        self.full_init()
        shares = self.catalog.shares if self.split == 'train' else None
        return shares and {part.source_name: shares[part.source_name] for part in self.datasets}

    def __len__(self) -> int:
        self.full_init()
        return self._starts[-1]

    def get_data_info(self, idx: int) -> Record:
        source, index = self._locate(idx)
        record = source.get_data_info(index)
        record['sample_idx'] = idx % len(self)
        return record

    def get_cat_ids(self, idx: int) -> list[int]:
        source, index = self._locate(idx)
        return source.get_cat_ids(index)

    def shows_background(self, idx: int) -> bool:
        """Return whether a sample is meant to have no object."""
        source, index = self._locate(idx)
        return source.shows_background(index)

    def prepare_data(self, idx: int) -> Any:
        if not self._has_checked_loop:
            check_train_loop(foreign_train_loop())  # A host's script runs no other check of ours.
            self._has_checked_loop = True
        record, (source, index) = self.get_data_info(idx), self._locate(idx)
        with ExitStack() as stack:
            if source.shows_background(index):
                stack.enter_context(keeping_empty_samples(own_transforms(self)))
            if self.task == 'keypoints':
                record['dataset'] = self  # mmpose's mixing transforms take their partners from it.
                for codec in _one_stage_codecs(self):
                    # The codec leaves out the weights that mark the keypoints which a source lacks.
                    table = {**codec.label_mapping_table, _WEIGHTS: _WEIGHTS}
                    stack.enter_context(replaced(codec, 'label_mapping_table', table))
            sample = self.pipeline(record)
        if self.task != 'classification':
            source.check_loaded_size(index, record)
        return sample

    def get_subset_(self, indices: Sequence[int] | int) -> None:
        """Keep the first so many samples of each source, or those listed, grouped by source."""
        self.full_init()
        if isinstance(indices, int):
            self.datasets = [source.get_subset(indices) for source in self.datasets]
        else:
            located = [self._locate(index) for index in indices]
            self.datasets = [
                source.get_subset([index for owner, index in located if owner is source])
                for source in self.datasets
            ]
        self._count_samples()

    def get_subset(self, indices: Sequence[int] | int) -> 'Sources':
        subset = copy.copy(self)
        subset.pipeline = copy.deepcopy(self.pipeline)
        subset.get_subset_(indices)
        return subset

    def _count_samples(self) -> None:
        self._starts = [0, *accumulate(map(len, self.datasets))]

    def _locate(self, index: int) -> tuple[Source, int]:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        return self.datasets[number], index - self._starts[number]

    def _source_names(self) -> list[str]:
        """Return the sources that have this split, and that the task can use."""
        names, entries = self.catalog.sources_with(self.split), self.catalog.data.sources
        backgrounds = [name for name in names if entries[name].background]
        if backgrounds and self.task == 'classification':
            raise InputError(
                f'The source {backgrounds[0]!r} is a background, but a classifier needs a class '
                'for each image. Move its images into a class folder, and remove "background".'
            )
        if backgrounds and self.data_mode == 'topdown':
            names = [name for name in names if name not in backgrounds]
            print_log(
                f'A top-down model sees only crops of objects, so the background source '
                f'{listed(backgrounds)} is left out.',
                'current',
            )
        if not names:
            key = 'val or test' if self.split == 'test' else self.split
            raise InputError(
                f'No source has a {key} split. Give one in a data file, as in "sources: '
                f'{{{next(iter(entries))}: {{{self.split}: PATH}}}}".'
            )
        return names

    def _check_pose_pipeline(self) -> None:
        skeleton, transforms = self.catalog.skeleton, list(with_nested(own_transforms(self)))
        assert skeleton is not None
        flips = [one for one in transforms if has_role(one, 'keypoint_flips')]
        if flips and not skeleton.has_flip_pairs:
            found = 'No keypoint is named left or right'
            if skeleton.unpaired:
                found = f'The other side of {listed(skeleton.unpaired)} is not known'
            raise InputError(
                f"The pipeline's {type(flips[0]).__name__} mirrors images, so it must know which "
                f'keypoints change places. {found}. Add flip_pairs: [[NAME, NAME], ...] to the '
                f'data file, or flip_pairs: [] if none do. The keypoints are '
                f'{listed(skeleton.names, 30)}.'
            )
        filters = any(has_class_name(transform, 'FilterAnnotations') for transform in transforms)
        backgrounds = [source.source_name for source in self.datasets if source.is_background]
        if backgrounds and _one_stage_codecs(self) and not filters:
            raise InputError(
                f"The background source {backgrounds[0]!r} needs dict(type='FilterAnnotations', "
                'keep_empty=False) before GenerateTarget, as the stock pipelines have it. mmpose '
                "can't warp an image with nobody in it, so each has an empty box until then."
            )


def find_sources(dataset: object) -> Sources | None:
    """Return the ``Sources`` that ``dataset`` is or wraps, if there is one."""
    inner = wrapper_chain(dataset)[-1]
    return inner if isinstance(inner, Sources) else None


def check_train_loop(loop: Any) -> None:
    """Refuse an MMEngine train loop that would ignore the unlabelled classes or the shares."""
    loader: Any = getattr(loop, 'dataloader', None)
    if has_class_name(loop, 'PlannedLoop') or not hasattr(loader, 'dataset'):
        return
    if maskable_classes(loader.dataset) is not None:
        raise InputError(
            f"The sources label different classes, and this run's {type(loop).__name__} would not "
            'keep the unlabelled ones out of the loss. Launch with `mmbatch train`, with '
            "MMEngine's Runner and one of its train loops, or set train_cfg.type to mmbatch's loop "
            f'or a subclass of it. {ANNOTATES_ALL}'
        )
    batches = getattr(loader, 'batch_sampler', None)
    check_sampler(loader.dataset, getattr(batches, 'sampler', getattr(loader, 'sampler', None)))


def check_sampler(dataset: object, sampler: object) -> None:
    """Refuse a training sampler that doesn't read the data file's shares or balance."""
    sources = find_sources(dataset)
    if sources is None or sources.test_mode or has_class_name(sampler, 'MultiSourceSampler'):
        return
    given = {'share': len(sources.source_ratio or ()) > 1, 'balance': sources.catalog.data.balance}
    if keys := ' and '.join(key for key, value in given.items() if value):
        raise InputError(
            f"{type(sampler).__name__} doesn't follow the data file's {keys}. Use "
            f'mmbatch.MultiSourceSampler, or remove {keys} from the data file.'
        )


def _one_stage_codecs(dataset: Sources) -> list[Any]:
    """Return the pipeline's codecs of YOLOX-Pose and RTMO."""
    codecs = (getattr(one, 'encoder', None) for one in with_nested(own_transforms(dataset)))
    return [codec for codec in codecs if has_class_name(codec, 'YOLOXPoseAnnotationProcessor')]
