"""What mmbatch knows about mmcv."""

from mmbatch.hosts.host import Host

HOST = Host(
    'mmcv',
    containers='Compose RandomApply RandomChoice',
    color_transforms='Normalize RandomGrayscale',
    trace_modes={
        'loading': 'LoadImageFromFile',
        'traced': 'Resize RandomResize RandomChoiceResize RandomFlip Pad',
        'container': 'Compose RandomApply RandomChoice',
    },
    augmentations='RandomFlip',
)
