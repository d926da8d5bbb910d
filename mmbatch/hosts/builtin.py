"""mmbatch's own classes, listed in the same form as a host's."""

from mmbatch.hosts.host import Host

HOST = Host(
    'mmbatch',
    dataset_wrappers='PlannedDataset MarkedDataset',
    concat_datasets='Sources',
    trace_modes={
        'loading': 'LoadImage',
        'accepts_lazy': 'LoadLabelMap RandomResizedCrop CenterCrop RandomFlip RandomErasing '
        'PackClsInputs KeepVisibilityWeights',
    },
    augmentations='PlannedPartners RandAugment RandomErasing LoadLabelMap',
    class_packers='PackClsInputs',
    classifier='TokenLabelClassifier',
    preprocessor='ClsDataPreprocessor',
    fields={'boxes': 'boxes', 'points': 'points', 'masks': 'mask'},
)
