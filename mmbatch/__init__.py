"""mmbatch decides what goes into a training batch.

Public names are imported on first use, so ``import mmbatch`` loads neither torch nor a host.
"""

from importlib import import_module
from typing import Any

__version__ = '0.1.0'

_HOMES = {
    'MultiSourceSampler': 'samplers.multi_source',
    'DistributedBalancedSampler': 'samplers.balanced',
    'MultiScaleSampler': 'samplers.multi_scale',
    'PlannedLoader': 'loading.loader',
    'PlannedTrainerMixin': 'hosts.trainer_mixin',
    'PlannedDataset': 'loading.planned_dataset',
    'named_source': 'hosts.sources.names',
    'PlannedPartners': 'samplers.partners',
    'ResizeToPlan': 'transforms.resize_to_plan',
    'MultiCropViews': 'transforms.multi_crop_views',
    'AverageViews': 'models.average_views',
    'BatchSyncRandomResize': 'models.batch_resize',
    'KeepVisibilityWeights': 'transforms.visibility_weights',
    'LabelMaps': 'ops.tokens.label_maps',
    'TokenTargets': 'ops.tokens.targets',
    'TokenLabelMixup': 'models.token_label_mixup',
    'TokenLabelCrossEntropy': 'models.token_label_loss',
    'FastCollateTokenLabelMixup': 'loading.mixing_collate',
    'token_label_collate': 'loading.mixing_collate',
    'RoIAlign': 'models.roi_align',
    'fast_collate': 'loading.fast_collate',
    'PoseDataPreprocessor': 'models.dense_preprocessor',
    'DetDataPreprocessor': 'models.dense_preprocessor',
    'ImageFolder': 'datasets.image_folder',
    'LoadImage': 'transforms.classification',
    'LoadLabelMap': 'transforms.load_label_map',
    'RandomResizedCrop': 'transforms.classification',
    'CenterCrop': 'transforms.classification',
    'RandomFlip': 'transforms.classification',
    'RandAugment': 'transforms.rand_augment',
    'RandomErasing': 'transforms.classification',
    'PackClsInputs': 'transforms.classification',
    'ClsDataPreprocessor': 'models.cls_preprocessor',
    'TokenLabelClassifier': 'models.token_label_classifier',
    'SmallCNN': 'models.small_cnn',
    'Accuracy': 'models.accuracy',
    'EpochBasedTrainLoop': 'engine.loops.train',
    'IterBasedTrainLoop': 'engine.loops.train',
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == 'ops':
        return import_module('.ops', __name__)
    if name not in _HOMES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(import_module(f'.{_HOMES[name]}', __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
