"""mmbatch decides what goes into a training batch.

Public names are imported on first use, so ``import mmbatch`` loads neither torch nor a host.
"""

from importlib import import_module
from typing import Any

__version__ = '0.1.0'

_HOMES = {
    'MultiSourceSampler': 'datasets.multi_source_sampler',
    'DistributedBalancedSampler': 'datasets.balanced_sampler',
    'MultiScaleSampler': 'datasets.multi_scale_sampler',
    'PlannedDataset': 'datasets.planned_dataset',
    'PlannedPartners': 'datasets.planned_partners',
    'ResizeToPlan': 'datasets.resize_to_plan',
    'MultiCropViews': 'datasets.multi_crop_views',
    'AverageViews': 'models.average_views',
    'BatchSyncRandomResize': 'models.batch_resize',
    'KeepVisibilityWeights': 'datasets.visibility_weights',
    'LabelMaps': 'ops.label_maps',
    'TokenTargets': 'ops.token_targets',
    'TokenLabelMixup': 'models.token_label_mixup',
    'TokenLabelCrossEntropy': 'models.token_label_loss',
    'FastCollateTokenLabelMixup': 'datasets.mixing_collate',
    'token_label_collate': 'datasets.mixing_collate',
    'RoIAlign': 'models.roi_align',
    'fast_collate': 'datasets.fast_collate',
    'PoseDataPreprocessor': 'models.dense_preprocessor',
    'DetDataPreprocessor': 'models.dense_preprocessor',
    'ImageFolder': 'datasets.image_folder',
    'LoadImage': 'datasets.cls_transforms',
    'LoadLabelMap': 'datasets.load_label_map',
    'RandomResizedCrop': 'datasets.cls_transforms',
    'CenterCrop': 'datasets.cls_transforms',
    'RandomFlip': 'datasets.cls_transforms',
    'RandAugment': 'datasets.rand_augment',
    'RandomErasing': 'datasets.cls_transforms',
    'PackClsInputs': 'datasets.cls_transforms',
    'ClsDataPreprocessor': 'models.cls_preprocessor',
    'TokenLabelClassifier': 'models.token_label_classifier',
    'SmallCNN': 'models.small_cnn',
    'Accuracy': 'models.accuracy',
    'EpochBasedTrainLoop': 'engine.loops',
    'IterBasedTrainLoop': 'engine.loops',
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
