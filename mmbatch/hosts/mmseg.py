"""The table for mmseg."""

from mmbatch.hosts.host import Host, Scripts

HOST = Host(
    'mmseg',
    dataset_wrappers='MultiImageMixDataset',
    mixing_wrappers='MultiImageMixDataset',
    partner_method='get_indices',
    color_transforms='PhotoMetricDistortion',
    fields={
        'classes': 'gt_seg_map gt_edge_map',
        'masks': 'gt_depth_map',
        'unread': 'seg_map_path depth_map_path',
    },
    augmentations='RandomCutOut RandomMosaic RandomRotate',
    scripts=Scripts(
        resumes_load_from=True,
        out_item='folder',
        draw_switch='draw',
        show_dir_key='visualizer.save_dir',
    ),
)
