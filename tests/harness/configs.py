"""The toy's config, as a file and as tests vary it."""

from functools import cache
from pathlib import Path

from mmengine.config import Config

from tests.harness.toys import sources

TOY_CONFIG = Path(__file__).resolve().with_name('toy_config.py')


def toy_config(work_dir, by_epoch=True, **options):
    """``TOY_CONFIG`` with a seed, a save at each step, and more state for a resume to restore.

    Sources of 14 and 6 at 3:1: 5 steps an epoch, 15 in all. ``options`` have dotted keys.
    """
    loop = dict(type='mmbatch.EpochBasedTrainLoop', max_epochs=3, val_interval=1)
    if not by_epoch:
        loop = dict(type='mmbatch.IterBasedTrainLoop', max_iters=15, val_interval=5)
    values = _from_file().to_dict() | dict(
        work_dir=str(work_dir),
        train_cfg=loop,
        param_scheduler=[dict(type='CosineAnnealingLR', by_epoch=False)],
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1)),
        custom_hooks=[dict(type='EMAHook', update_buffers=True), dict(type='Calls')],
        log_processor=dict(by_epoch=by_epoch),
        randomness=dict(seed=7),
    )
    config = Config(values, format_python_code=False)
    config.train_dataloader.dataset = sources(14, 6)
    config.optim_wrapper.optimizer = dict(type='Adam', lr=0.1)
    config.merge_from_dict(options)
    return config


def write_config(config, folder):
    path = Path(folder, 'config.py')
    config.dump(path)
    return path


@cache
def _from_file():
    return Config.fromfile(TOY_CONFIG)
