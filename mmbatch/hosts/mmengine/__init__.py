"""The table for MMEngine. The modules here hold its workarounds and read its private attributes."""

from mmbatch.hosts.host import Host

HOST = Host(
    'mmengine',
    dataset_wrappers='RepeatDataset ClassBalancedDataset',
    containers='Compose',
    trace_modes={'container': 'Compose'},
    stateful_attributes={
        'EarlyStoppingHook': 'wait_count best_score',
        'SyncBuffersHook': 'called_in_train',
    },
    no_repeat_options={'times': 1, 'oversample_thr': 0},
)
