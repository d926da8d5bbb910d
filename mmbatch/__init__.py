"""mmbatch decides what goes into a training batch.

Public names are imported on first use, so ``import mmbatch`` loads neither torch nor a host.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = '0.1.0'

_MODULES = {
    'MultiSourceSampler': 'samplers.multi_source',
    'DistributedBalancedSampler': 'samplers.balanced',
    'MultiScaleSampler': 'samplers.multi_scale',
    'PlannedLoader': 'loading.loader',
    'PlannedTrainerMixin': 'hosts.transformers',
    'PlannedDataset': 'loading.planned_dataset',
    'read_image': 'storage.pil_images',
    'named_source': 'datasets.source_names',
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
    'Sources': 'datasets.sources.dataset',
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
    'Accuracy': 'evaluation.accuracy',
    'CocoMetric': 'evaluation.coco_metric',
    'KeypointSigmasHook': 'engine.sigmas_hook',
    'EpochBasedTrainLoop': 'engine.loops.train',
    'IterBasedTrainLoop': 'engine.loops.train',
}

if TYPE_CHECKING:  # Editors and type checkers see these names, and no others.
    from mmbatch import ops as ops
    from mmbatch.datasets.image_folder import ImageFolder as ImageFolder
    from mmbatch.datasets.source_names import named_source as named_source
    from mmbatch.datasets.sources.dataset import Sources as Sources
    from mmbatch.engine.loops.train import EpochBasedTrainLoop as EpochBasedTrainLoop
    from mmbatch.engine.loops.train import IterBasedTrainLoop as IterBasedTrainLoop
    from mmbatch.engine.sigmas_hook import KeypointSigmasHook as KeypointSigmasHook
    from mmbatch.evaluation.accuracy import Accuracy as Accuracy
    from mmbatch.evaluation.coco_metric import CocoMetric as CocoMetric
    from mmbatch.hosts.transformers import PlannedTrainerMixin as PlannedTrainerMixin
    from mmbatch.loading.fast_collate import fast_collate as fast_collate
    from mmbatch.loading.loader import PlannedLoader as PlannedLoader
    from mmbatch.loading.mixing_collate import (
        FastCollateTokenLabelMixup as FastCollateTokenLabelMixup,
    )
    from mmbatch.loading.mixing_collate import token_label_collate as token_label_collate
    from mmbatch.loading.planned_dataset import PlannedDataset as PlannedDataset
    from mmbatch.models.average_views import AverageViews as AverageViews
    from mmbatch.models.batch_resize import BatchSyncRandomResize as BatchSyncRandomResize
    from mmbatch.models.cls_preprocessor import ClsDataPreprocessor as ClsDataPreprocessor
    from mmbatch.models.dense_preprocessor import DetDataPreprocessor as DetDataPreprocessor
    from mmbatch.models.dense_preprocessor import PoseDataPreprocessor as PoseDataPreprocessor
    from mmbatch.models.roi_align import RoIAlign as RoIAlign
    from mmbatch.models.small_cnn import SmallCNN as SmallCNN
    from mmbatch.models.token_label_classifier import TokenLabelClassifier as TokenLabelClassifier
    from mmbatch.models.token_label_loss import TokenLabelCrossEntropy as TokenLabelCrossEntropy
    from mmbatch.models.token_label_mixup import TokenLabelMixup as TokenLabelMixup
    from mmbatch.ops.tokens.label_maps import LabelMaps as LabelMaps
    from mmbatch.ops.tokens.targets import TokenTargets as TokenTargets
    from mmbatch.samplers.balanced import DistributedBalancedSampler as DistributedBalancedSampler
    from mmbatch.samplers.multi_scale import MultiScaleSampler as MultiScaleSampler
    from mmbatch.samplers.multi_source import MultiSourceSampler as MultiSourceSampler
    from mmbatch.samplers.partners import PlannedPartners as PlannedPartners
    from mmbatch.storage.pil_images import read_image as read_image
    from mmbatch.transforms.classification import CenterCrop as CenterCrop
    from mmbatch.transforms.classification import LoadImage as LoadImage
    from mmbatch.transforms.classification import PackClsInputs as PackClsInputs
    from mmbatch.transforms.classification import RandomErasing as RandomErasing
    from mmbatch.transforms.classification import RandomFlip as RandomFlip
    from mmbatch.transforms.classification import RandomResizedCrop as RandomResizedCrop
    from mmbatch.transforms.load_label_map import LoadLabelMap as LoadLabelMap
    from mmbatch.transforms.multi_crop_views import MultiCropViews as MultiCropViews
    from mmbatch.transforms.rand_augment import RandAugment as RandAugment
    from mmbatch.transforms.resize_to_plan import ResizeToPlan as ResizeToPlan
    from mmbatch.transforms.visibility_weights import KeepVisibilityWeights as KeepVisibilityWeights
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name == 'ops':
            return import_module('.ops', __name__)
        if name not in _MODULES:
            raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
        return getattr(import_module(f'.{_MODULES[name]}', __name__), name)

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
