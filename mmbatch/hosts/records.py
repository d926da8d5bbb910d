"""One record for each package that mmbatch works with. A new host is a new record.

Classes are known by their names, as no host may be imported.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

Role = Literal[
    'wrappers', 'joiners', 'mixing_wrappers', 'mixing_steps', 'containers', 'switches', 'sharders',
    'batch_resizers', 'smoothing_losses', 'still_steps', 'augmentations', 'class_packers',
    'groupers',
]  # fmt: skip

#: ``traced`` steps run their own code on pictures, and ``blind`` ones don't look at the image.
Way = Literal['loading', 'traced', 'blind', 'colour', 'cached', 'packing', 'container']


@dataclass(frozen=True)
class Host:
    """What is particular to one package. Each string holds names, with spaces between them.

    Attributes:
        package: The name under which it is imported.
        wrappers: Datasets that show another, their ``dataset``, with its indices rearranged.
        joiners: Datasets whose ``datasets`` are the sources.
        mixing_wrappers: Wrappers that run a list of steps, and fetch partners for them.
        partner_method: The method by which a mixing wrapper asks a step for its partners.
        mixing_steps: Steps that mix in other samples, which they find in ``results['dataset']``.
        containers: Steps that only choose which of their ``transforms`` run.
        still_steps: Steps that change only colours, or paint over pixels where they lie.
        augmentations: Other random steps, without which a pipeline still gives a whole sample.
        calmed: For random steps that it needs, the options that turn their draws off.
        class_packers: The steps that end a classifier's pipeline.
        once: The wrappers' options that repeat samples, with the values that don't.
        switches: Hooks that change the data at the start of an epoch.
        groupers: Batch samplers that only put images of like shape together.
        batch_resizers: Batch augments that choose a size of their own.
        smoothing_losses: Losses that smooth the labels they get, by ``label_smooth_val``.
        sharders: What deals a sampler's output to the ranks, in a loader that it takes over.
        fields: The fields of a sample that follow the image's geometry, by their kind. Maps of
            ``classes`` have a value that the loss ignores, and ``heatmaps`` may be blended.
            ``encoded`` targets hold array positions or grid offsets for one input size, and
            ``cropped`` ones lie in a frame that is not the image's. ``unread`` ones are in the
            file's pixels until a later step loads them.
        steps: Its exact classes that can run on pictures, by the way in which they do.
        equivalents: Its modules for which mmbatch has one of the same name, options and results.
        labels: The fields of a data list that hold a sample's labels.
        classifier: The base of the models that fill in ``preprocessor`` where a config names none.
        collate_fn: The collate function that its tools give a loader which names none.
        remembers: For each hook or module that counts or remembers outside any ``state_dict``, the
            attributes in which it does.
        scratch: Attributes of its modules that each step fills anew with objects.
    """

    package: str
    wrappers: str = ''
    joiners: str = ''
    mixing_wrappers: str = ''
    partner_method: str = ''
    mixing_steps: str = ''
    containers: str = ''
    still_steps: str = ''
    augmentations: str = ''
    calmed: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    class_packers: str = ''
    once: Mapping[str, object] = field(default_factory=dict)
    switches: str = ''
    groupers: str = ''
    batch_resizers: str = ''
    smoothing_losses: str = ''
    sharders: str = ''
    fields: Mapping[str, str] = field(default_factory=dict)
    steps: Mapping[Way, str] = field(default_factory=dict)
    equivalents: str = ''
    labels: str = ''
    classifier: str = ''
    preprocessor: str = ''
    collate_fn: str = ''
    remembers: Mapping[str, str] = field(default_factory=dict)
    scratch: str = ''


HOSTS = (
    Host(
        'mmbatch',
        wrappers='PlannedDataset MarkedDataset',
        steps={
            'loading': 'LoadImage',
            'blind': 'LoadLabelMap RandomResizedCrop CenterCrop RandomFlip RandomErasing '
            'PackClsInputs KeepVisibilityWeights',
        },
        augmentations='PlannedPartners RandAugment RandomErasing LoadLabelMap',
        class_packers='PackClsInputs',
        classifier='TokenLabelClassifier',
        preprocessor='ClsDataPreprocessor',
        fields={'boxes': 'boxes', 'points': 'points', 'masks': 'mask'},
    ),
    Host('torch', wrappers='Subset', joiners='ConcatDataset'),
    Host(
        'mmengine',
        wrappers='RepeatDataset ClassBalancedDataset',
        containers='Compose',
        steps={'container': 'Compose'},
        remembers={
            'EarlyStoppingHook': 'wait_count best_score',
            'SyncBuffersHook': 'called_in_train',
        },
        once={'times': 1, 'oversample_thr': 0},
    ),
    Host(
        'mmcv',
        containers='Compose RandomApply RandomChoice',
        still_steps='Normalize RandomGrayscale',
        steps={
            'loading': 'LoadImageFromFile',
            'traced': 'Resize RandomResize RandomChoiceResize RandomFlip Pad',
            'container': 'Compose RandomApply RandomChoice',
        },
        augmentations='RandomFlip',
    ),
    Host(
        'mmpose',
        remembers={'BatchSyncRandomResize': '_input_size', 'SemiSupervisionLoss': 'num_iterations'},
        joiners='CombinedDataset',
        equivalents='PoseDataPreprocessor BatchSyncRandomResize',
        labels='bbox category_id keypoints keypoints_visible',
        mixing_steps='MixImageTransform',
        still_steps='PhotometricDistortion YOLOXHSVRandomAug',
        augmentations='Albumentation Mosaic RandomBBoxTransform RandomHalfBody YOLOXMixUp',
        calmed={'BottomupRandomAffine': {'shift_prob': 0, 'scale_prob': 0, 'rotate_prob': 0}},
        once={'sample_ratio_factor': None},
        switches='YOLOXPoseModeSwitchHook',
        steps={
            'loading': 'LoadImage',
            'traced': 'RandomFlip RandomBBoxTransform TopdownAffine Mosaic BottomupRandomAffine '
            'YOLOXMixUp',
            'blind': 'GetBBoxCenterScale RandomHalfBody KeypointConverter FilterAnnotations '
            'GenerateTarget BottomupGetHeatmapMask',
            'colour': 'YOLOXHSVRandomAug',
            'packing': 'PackPoseInputs',
        },
        batch_resizers='BatchSyncRandomResize',
        fields={
            'boxes': 'bbox bboxes',
            'points': 'keypoints bbox_center bbox_scale',
            'areas': 'area areas',
            'masks': 'heatmap_mask img_mask',
            'heatmaps': 'heatmaps',
            'encoded': 'displacements instance_coords keypoint_indices keypoint_x_labels '
            'keypoint_y_labels',
            'cropped': 'transformed_keypoints keypoint_labels',
            'unread': 'segmentation invalid_segs',
        },
    ),
    Host(
        'mmdet',
        remembers={
            'BatchSyncRandomResize': '_input_size',
            'DropBlock': 'iter_cnt',
            'DynamicRoIHead': 'iou_history beta_history',
        },
        scratch='_raw_positive_infos cache_dict',
        wrappers='MultiImageMixDataset',
        mixing_wrappers='MultiImageMixDataset',
        partner_method='get_indexes',
        groupers='AspectRatioBatchSampler',
        labels='instances',
        equivalents='DetDataPreprocessor BatchSyncRandomResize',
        still_steps='AutoContrast Brightness Color ColorTransform Contrast CutOut Equalize Invert '
        'PhotoMetricDistortion Posterize RandomErasing Sharpness Solarize SolarizeAdd '
        'YOLOXHSVRandomAug',
        augmentations='Albu CachedMixUp CachedMosaic CopyPaste Expand MinIoURandomCrop MixUp '
        'Mosaic RandomAffine RandomShift',
        switches='YOLOXModeSwitchHook PipelineSwitchHook',
        steps={
            'traced': 'LoadAnnotations Resize RandomCrop RandomFlip Pad Mosaic RandomAffine MixUp',
            'blind': 'FilterAnnotations',
            'colour': 'YOLOXHSVRandomAug',
            'cached': 'CachedMosaic CachedMixUp',
            'packing': 'PackDetInputs',
        },
        batch_resizers='BatchSyncRandomResize BatchResize',
        fields={
            'boxes': 'gt_bboxes bboxes proposals',
            'points': 'gt_keypoints',
            'polygons': 'gt_polygons polygons',
            'masks': 'gt_masks masks',
            'classes': 'gt_seg_map',
            'unread': 'instances seg_map_path',
        },
    ),
    Host(
        'mmseg',
        wrappers='MultiImageMixDataset',
        mixing_wrappers='MultiImageMixDataset',
        partner_method='get_indices',
        still_steps='PhotoMetricDistortion',
        fields={
            'classes': 'gt_seg_map gt_edge_map',
            'masks': 'gt_depth_map',
            'unread': 'seg_map_path depth_map_path',
        },
        augmentations='RandomCutOut RandomMosaic RandomRotate',
    ),
    Host(
        'mmpretrain',
        remembers={'SwAVHook': 'queue requires_grad', 'SwAVLoss': 'queue use_queue'},
        still_steps='AutoContrast Brightness ColorJitter ColorTransform Contrast Cutout Equalize '
        'GaussianBlur Invert Lighting Posterize RandomErasing Sharpness Solarize SolarizeAdd',
        steps={'traced': 'RandomResizedCrop', 'packing': 'PackInputs'},
        augmentations='AutoAugment RandAugment',
        class_packers='PackInputs',
        labels='gt_label',
        smoothing_losses='LabelSmoothLoss',
        classifier='BaseClassifier',
        preprocessor='ClsDataPreprocessor',
        collate_fn='default_collate',
    ),
    Host('mmyolo', mixing_steps='BaseMixImageTransform'),
    Host('lightning', sharders='_DatasetSamplerWrapper'),
    Host('accelerate', sharders='BatchSamplerShard DataLoaderDispatcher SkipBatchSampler'),
)
PARTNER_METHODS = tuple(host.partner_method for host in HOSTS if host.partner_method)
#: Stored fingerprints depend on these.
LABEL_FIELDS = sorted(name for host in HOSTS for name in host.labels.split())
#: The one table of target fields: each name's kind.
KINDS = {n: kind for host in HOSTS for kind, names in host.fields.items() for n in names.split()}
_BY_PACKAGE = {host.package: host for host in HOSTS}


def host_named(module: str | None) -> Host | None:
    """The host of a scope, or of the package that a module belongs to."""
    return _BY_PACKAGE.get(str(module).partition('.')[0])


def listed_as(kind: type) -> Way | None:
    """The way of this very class. A subclass or a namesake has none."""
    host = host_named(kind.__module__)
    listed = host.steps.items() if host else ()
    return next((way for way, names in listed if kind.__name__ in names.split()), None)


def is_a(thing: object, *names: str) -> bool:
    """Whether its class, or one of that class's bases, has one of these names."""
    return any(base.__name__ in names for base in type(thing).__mro__)


def is_among(thing: object, role: Role) -> bool:
    """Whether it is of a class that a host lists under ``role``."""
    return is_a(thing, *names_in(role))


@cache
def names_in(role: Role) -> frozenset[str]:
    return frozenset(name for host in HOSTS for name in getattr(host, role).split())
