"""Lists every private name of another package that mmbatch relies on, and checks that it exists.

Any release may remove a private name. mmbatch would then fail with an ``AttributeError`` or, worse,
go on with a default value or with an override that is never called. So each feature calls
``require_private_names`` when it starts. ``tests/hosts/test_private_names.py`` checks the list
against the installed packages, and fails if mmbatch uses a private name that is not listed.
"""

import inspect
import platform
import sys
from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import Literal

from mmbatch.errors import InputError

Feature = Literal[
    'reading configs', 'launching', "reading the Runner's seed", 'planned training', 'checkpoints',
    'inspecting', 'PlannedLoader', 'sharing a seed', 'data samples', 'data preprocessors',
    'datasets', 'TokenLabelClassifier', 'planned partners', 'reading datasets',
    'resuming host modules', 'Lightning', 'PlannedTrainerMixin', 'unchecked',
]  # fmt: skip

#: For each feature, the names that it needs from each ``module`` or ``module:Class``.
PRIVATE_NAMES: dict[Feature, dict[str, str]] = {
    'reading configs': {
        'mmengine.config:Config': '_get_cfg_path _format_python_code',
        'mmengine.config:DictAction': '_parse_int_float_bool _parse_iterable',
    },
    'launching': {
        'mmengine.runner:Runner': '_train_loop _train_dataloader _test_dataloader',
        'torch.nn.modules.batchnorm': '_BatchNorm',
        'torch.nn:BatchNorm1d': '_check_input_dim',
        'torch:Tensor': '_version',
    },
    "reading the Runner's seed": {'mmengine.runner:Runner': '_randomness_cfg'},
    'planned training': {
        'mmengine.runner:EpochBasedTrainLoop': '_epoch _iter _max_epochs _max_iters',
        'mmengine.runner:IterBasedTrainLoop': '_decide_current_val_interval',
        'mmengine.runner.runner': '_SlicedDataset',
        'mmengine.optim:OptimWrapper': '_inner_count',
        'mmengine.optim': '_ParamScheduler',
        'mmengine.optim:_ParamScheduler': '_global_step',
        'torch.nn:Module': '_non_persistent_buffers_set',
    },
    'checkpoints': {
        'mmengine.runner:Runner': '_resume _load_from _has_loaded',
        'mmengine.hooks:CheckpointHook': '_save_checkpoint_with_step _save_best_checkpoint '
        '_publish_model',
    },
    'inspecting': {'mmengine.runner:Runner': '_log_env _rank _seed'},
    'PlannedLoader': {
        'torch.utils.data.dataloader': '_BaseDataLoaderIter _MultiProcessingDataLoaderIter',
        'torch:UntypedStorage': '_new_shared',
        'multiprocessing.queues:Queue': '_on_queue_feeder_error',
        'sys': '_current_frames',
    },
    'sharing a seed': {'torch.distributed.distributed_c10d': '_get_default_store'},
    'data samples': {'mmengine.structures:BaseDataElement': '_data_fields _metainfo_fields'},
    'data preprocessors': {
        'mmengine.model:ImgDataPreprocessor': '_channel_conversion _non_blocking',
        'torch.nn:Module': '_forward_hooks _forward_pre_hooks',
    },
    'datasets': {'mmengine.dataset:BaseDataset': '_metainfo _fully_initialized'},
    'TokenLabelClassifier': {'torch.nn:Module': '_save_to_state_dict _load_from_state_dict'},
    'planned partners': {'mmengine.dataset:BaseDataset': '_rand_another'},
    'reading datasets': {
        'mmdet.datasets:MultiImageMixDataset': '_skip_type_keys',
        'mmseg.datasets:MultiImageMixDataset': '_skip_type_keys',
        'mmpose.datasets:CombinedDataset': '_lens',
        'mmpose.datasets.datasets.base:BaseCocoStyleDataset': '_load_annotations',
    },
    'resuming host modules': {
        'mmdet.models:BatchSyncRandomResize': '_input_size',
        'mmpose.models.data_preprocessors:BatchSyncRandomResize': '_input_size',
    },
    'Lightning': {
        'lightning.pytorch.loops:_FitLoop': '_combined_loader _combined_loader_states_to_load'
    },
    'PlannedTrainerMixin': {
        'transformers:Trainer': '_save_optimizer_and_scheduler _load_optimizer_and_scheduler'
    },
    # No feature needs to check these at run time.
    'unchecked': {
        # They are read only from code that is on the list in `mmbatch.tracing.tested_hashes`.
        'mmdet.datasets.transforms:YOLOXHSVRandomAug': '_get_hsv_gains',
        'mmpose.datasets.transforms:YOLOXHSVRandomAug': '_get_hsv_gains',
        'mmdet.models:BatchSyncRandomResize': '_random_size_range _size_divisor _interval',
        'mmpose.models.data_preprocessors:BatchSyncRandomResize': '_random_size_range '
        '_size_divisor _interval',
        # mmbatch only skips, allows or explains these, so nothing is lost if one is gone.
        'mmdet.evaluation:CocoMetric': '_coco_api',
        'mmdet.datasets.transforms:Albu': '_preprocess_results _postprocess_results',
        'albumentations:BasicTransform': '_key2func',
        'mmengine.optim:ApexOptimWrapper': '_apex_amp_state_dict',
        'mmengine.model:BaseModule': '_is_init _params_init_info',
        'mmdet.models.dense_heads.base_dense_head:BaseDenseHead': '_raw_positive_infos',
        'mmengine.optim:OneCycleParamScheduler': '_annealing_cos _annealing_linear',
        'mmengine.dataset:BaseDataset': '_serialize_data',
        'mmpretrain.datasets:CustomDataset': '_find_samples',
        'torch.utils.data.dataloader:_MultiProcessingDataLoaderIter': '_workers',
        'torch._utils': '_rebuild_tensor_v2 _rebuild_parameter',
        'lightning.fabric.utilities.distributed': '_DatasetSamplerWrapper',
        # These are used while a module is imported, and the traceback names them.
        'torch': '_C _utils _disable_dynamo',
        'torch._C': '_dynamo',
        'multiprocessing.process:BaseProcess': '_config',
    },
}


class MissingPrivateNameError(InputError):
    """An installed package lacks a private name that one of mmbatch's features relies on."""


def require_private_names(feature: Feature, instance: object = None) -> None:
    """Raise if an installed package lacks a private name that ``feature`` relies on.

    Args:
        feature: A key of ``PRIVATE_NAMES``.
        instance: The object whose private names will be used, for a feature that lists the
            classes of optional packages. Only this object's class is then checked, so no package
            is imported, and a class that the run doesn't use can't stop it.
    """
    cls: type | None = None if instance is None else type(instance)
    _require(feature, cls)


def has_name(owner: object, name: str) -> bool:
    """Return whether a module or class has this attribute, or a method of the class mentions it."""
    return name in dir(owner) or (isinstance(owner, type) and name in _names_in_methods(owner))


@cache
def _require(feature: Feature, cls: type | None) -> None:
    for path, names in PRIVATE_NAMES[feature].items():
        for owner in [_resolve(path)] if cls is None else _bases_at(path, cls):
            if missing := [name for name in names.split() if not has_name(owner, name)]:
                package = getattr(owner, '__module__', path).replace(':', '.').partition('.')[0]
                version = getattr(sys.modules[package], '__version__', platform.python_version())
                raise MissingPrivateNameError(
                    f'mmbatch\'s feature "{feature}" needs the private name {missing[0]} of '
                    f"{path.replace(':', '.')}, which {package} {version} doesn't have. Install a "
                    f'release of {package} that mmbatch was tested with, or a newer mmbatch.'
                )


def _resolve(path: str) -> object:
    try:
        return resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _bases_at(path: str, cls: type) -> list[type]:
    """Return the bases of ``cls`` that ``path`` names. Lightning is also ``pytorch_lightning``."""
    module, _, name = path.partition(':')
    package = module.partition('.')[0]
    return [base for base in cls.__mro__ if base.__name__ == name and package in base.__module__]


def _names_in_methods(cls: type) -> Iterator[object]:
    for base in cls.__mro__:
        for method in filter(inspect.isfunction, vars(base).values()):
            # A method that wraps a C function has no inner code.
            code = getattr(inspect.unwrap(method), '__code__', method.__code__)
            yield from (*code.co_names, *code.co_consts)
