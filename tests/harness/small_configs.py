"""Makes any stock config of mmdet or mmpose quick to run, without changing its parts."""

import numpy as np

from mmbatch.engine.launch.config import nested_dicts

_SIZES = ('scale', 'img_scale', 'crop_size', 'size', 'input_size', 'random_size_range')
_LIMITS = dict(num=32, nms_pre=100, max_per_img=20, score_thr=0.0, times=1, num_workers=0)


def make_small(cfg, side):
    """Give it inputs of ``side`` pixels, few proposals, no workers and nothing to download.

    An untrained model's predictions are kept, so that the evaluator has some to score.
    """
    for where, node in list(nested_dicts(dict(cfg), '')):
        for key, value in list(node.items()):
            is_size = isinstance(value, (list, tuple)) and len(value) == 2
            downloads = key == 'init_cfg' and 'checkpoint' in str(value)
            if downloads or key in ('pretrained', 'teacher_ckpt'):
                node[key] = False if value is True else None
            elif key == 'max_per_img' and 'num_proposals' in str(cfg.model):
                continue  # QueryInst needs a result for each of its proposals.
            elif key in _LIMITS and isinstance(value, (int, float)):
                node[key] = min(value, _LIMITS[key])
            elif cfg.get('data_mode') == 'topdown' or 'anchor_generator' in where:
                continue  # A top-down model's crops are small already.
            elif key in ('scale', 'scales') and isinstance(value, list) and np.ndim(value) == 2:
                node[key] = [(side, side)] * 2
            elif key in _SIZES and is_size and max(value) > side:
                node[key] = (side, side)
            elif key in ('heatmap_size', 'border') and is_size:
                node[key] = (side // 4,) * 2 if key == 'heatmap_size' else (-side // 2,) * 2
    cfg.param_scheduler, cfg.randomness = None, dict(seed=0)
    return cfg
