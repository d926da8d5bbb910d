"""The table for mmpretrain."""

from mmbatch.hosts.host import Host, Scripts

HOST = Host(
    'mmpretrain',
    stateful_attributes={'SwAVHook': 'queue requires_grad', 'SwAVLoss': 'queue use_queue'},
    color_transforms='AutoContrast Brightness ColorJitter ColorTransform Contrast Cutout Equalize '
    'GaussianBlur Invert Lighting Posterize RandomErasing Sharpness Solarize SolarizeAdd',
    trace_modes={'traced': 'RandomResizedCrop', 'packing': 'PackInputs'},
    augmentations='AutoAugment RandAugment',
    class_packers='PackInputs',
    labels='gt_label',
    smoothing_losses='LabelSmoothLoss',
    classifier='BaseClassifier',
    preprocessor='ClsDataPreprocessor',
    scripts=Scripts(
        loader_defaults={'pin_memory': True, 'persistent_workers': True},
        collate_fn='default_collate',
        draw_switch='enable',
        interval=1,
        tta_model={'type': 'mmpretrain.AverageClsScoreTTA'},
    ),
)
