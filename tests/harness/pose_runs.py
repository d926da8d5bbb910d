"""The shipped pose recipes, narrowed to run in seconds on a few real images."""

from pathlib import Path

from mmengine.config import Config

from mmbatch.engine.launcher import load_config
from tests.harness.configs import write_config

POSE_SIDE = 128


def pose_config(folder, recipe, real_data, options=None, variant=''):
    """Write a narrowed shipped recipe, 'yoloxpose-s' or 'rtmo-s', and return its path.

    It has 3 epochs of 2 steps of 4 images (of 1 step on two ranks), from the sources 2:1:1, at
    heights of 96 to 160. The mode switch comes at epoch 1, and a validation after the last. The
    data is linked into ``folder`` where the recipe expects it, so run it from there.
    ``variant`` is what follows '_mixed' in the recipe's name.
    """
    _link_pose_data(Path(folder, 'data'), real_data)
    cfg = load_config(f'mmbatch::pose/{recipe}_mixed{variant}.py')
    cfg = Config(_shrunk(cfg.to_dict()), format_python_code=False)
    cfg.custom_hooks.append({'type': 'Recorder'})
    cfg.merge_from_dict(_NARROW | _NARROW_MODELS[recipe])
    if augments := cfg.model.data_preprocessor.batch_augments:
        augments[0].random_size_range = (96, 160)
    cfg.merge_from_dict(options or {})
    return write_config(cfg, folder)


_NARROW = {
    'custom_imports.imports': ['tests.harness'],
    'randomness.seed': 0,
    'model.backbone.init_cfg': None,
    'model.backbone.widen_factor': 0.125,
    'model.neck.in_channels': [32, 64, 128],
    'model.head.head_module_cfg.widen_factor': 0.125,
    'model.test_cfg.score_thr': 0.0,
    'model.test_cfg.nms_pre': 5,
    'train_dataloader.batch_size': 4,
    'train_dataloader.sampler.source_ratio': [2, 1, 1],
    'train_dataloader.sampler.epoch_size': 8,
    'train_dataloader.num_workers': 2,
    'train_dataloader.pin_memory': False,
    'val_dataloader.num_workers': 0,
    'val_dataloader.pin_memory': False,
    'val_dataloader.dataset.indices': 4,
    'train_cfg.max_epochs': 3,
    'train_cfg.val_interval': 3,
    'train_cfg.dynamic_intervals': None,
    'param_scheduler': [{'type': 'LinearLR', 'start_factor': 0.1, 'by_epoch': False}],
    'custom_hooks.0.num_last_epochs': 1,
    'default_hooks.checkpoint.interval': 1,
}
_NARROW_MODELS = {
    'yoloxpose-s': {'model.neck.out_channels': 32},
    'rtmo-s': {
        'model.neck.hidden_dim': 32,
        'model.neck.encoder_cfg.self_attn_cfg.embed_dims': 32,
        'model.neck.encoder_cfg.ffn_cfg.embed_dims': 32,
        'model.neck.encoder_cfg.ffn_cfg.feedforward_channels': 32,
        'model.neck.projector.in_channels': [32, 32],
        'model.neck.projector.out_channels': 64,
        'model.head.head_module_cfg.pose_vec_channels': 32,
        'model.head.dcc_cfg.in_channels': 32,
        'model.head.dcc_cfg.feat_channels': 32,
        'model.head.dcc_cfg.spe_channels': 32,
        'model.head.dcc_cfg.gau_cfg.s': 32,
    },
}


def _shrunk(value):
    if value == (640, 640):
        return POSE_SIDE, POSE_SIDE
    if isinstance(value, dict):
        # RTMO's head switches its losses at epoch 280.
        return {2 if key == 280 else key: _shrunk(item) for key, item in value.items()}
    return [_shrunk(item) for item in value] if isinstance(value, list) else value


def _link_pose_data(data, real_data):
    samples = real_data / 'pose-samples'
    links = {
        'coco': real_data / 'coco-pose-mini',
        'crowdpose/images': samples / 'crowdpose',
        'crowdpose/annotations/mmpose_crowdpose_trainval.json': samples
        / 'crowdpose/test_crowdpose.json',
        'aic/ai_challenger_keypoint_train_20170902/keypoint_train_images_20170902': samples / 'aic',
        'aic/annotations/aic_train.json': samples / 'aic/test_aic.json',
    }
    for name, target in links.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        if not (data / name).exists():
            (data / name).symlink_to(target)
