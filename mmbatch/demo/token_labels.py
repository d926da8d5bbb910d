"""Demo of token labelling on synthetic data: a teacher, its label maps, and a smaller student."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmbatch.demo.shapes import SHAPES, SIDE, draw_shapes
from mmbatch.engine.labelling import find_images, label_images
from mmbatch.engine.launcher import build_runner
from mmbatch.engine.teacher import trained_teacher

#: Each source's training images.
COUNTS = {'day': 1500, 'night': 150}
RATIO = [3, 1]
SCALES = [40, 48, 64]
BATCH_SIZE = 32

_say = partial(print, flush=True)


class _RunStats(Hook):
    """Hook that counts the sources and sizes that reach the model, and reports progress."""

    def __init__(self) -> None:
        self.sources: Counter[str] = Counter()
        self.sizes: Counter[int] = Counter()
        self.metrics: dict[str, float] = {}

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: dict[str, Any], outputs: object
    ) -> None:
        self.sources.update(Path(s.img_path).parts[-3] for s in data_batch['data_samples'])
        self.sizes[data_batch['inputs'][0].shape[-1]] += 1
        if (runner.iter + 1) % 100 == 0:
            loss = runner.message_hub.get_scalar('train/loss').mean(50)
            _say(f'  step {runner.iter + 1} of {runner.max_iters}, loss {loss:.3f}')

    def after_val_epoch(self, runner: Runner, metrics: dict[str, float]) -> None:
        self.metrics = metrics


def run_demo(folder: Path, steps: int) -> None:
    """Run the demo in an empty ``folder``."""
    _say(f'Drawing {len(SHAPES)} shapes: {COUNTS["day"]:,} by day, {COUNTS["night"]} by night.')
    for source, count in COUNTS.items():
        draw_shapes(folder / 'train' / source, source, count)
        draw_shapes(folder / 'val' / source, source, 180, seed=1)

    _say('Training the teacher on plain labels.')
    teacher_run = _train(_config(folder, steps, student=False))

    _say('Labelling every part of every image with it.')
    teacher = trained_teacher(str(folder / 'teacher' / f'iter_{steps}.pth'))
    for source in COUNTS:
        images = str(folder / 'train' / source)
        label_images(teacher, images, find_images(images), folder / 'maps' / source, batch_size=64)

    _say('Training a smaller student on token labels, mixed sources and changing sizes.')
    student_run = _train(_config(folder, steps, student=True))
    total = student_run.sources.total()
    shares = ', '.join(f'{name} {student_run.sources[name] / total:.1%}' for name in COUNTS)
    sizes = ', '.join(f'{count} of {size} px' for size, count in sorted(student_run.sizes.items()))
    _say(f'Sources that the student received: {shares}. Batches: {sizes}.')
    for name, stats in (('Teacher', teacher_run), ('Student', student_run)):
        _say(f'{name} accuracy on unseen images: {stats.metrics["accuracy/top1"]:.1f}%')


def _train(config: Config) -> _RunStats:
    runner, stats = build_runner(config), _RunStats()
    runner.register_hook(stats)
    runner.train()
    return stats


def _config(folder: Path, steps: int, student: bool) -> Config:
    def dataset(split: str, transforms: Callable[[str], list[object]]) -> dict[str, object]:
        load, pack = {'type': 'mmbatch.LoadImage'}, {'type': 'mmbatch.PackClsInputs'}
        parts = [
            {
                'type': 'mmbatch.ImageFolder',
                'data_root': str(folder / split / source),
                'pipeline': [load, *transforms(source), pack],
            }
            for source in COUNTS
        ]
        return {'type': 'ConcatDataset', 'datasets': parts}

    def augment(source: str) -> list[object]:
        maps = {'type': 'mmbatch.LoadLabelMap', 'root': str(folder / 'maps' / source)}
        crop = {'type': 'mmbatch.RandomResizedCrop', 'scale': 48, 'crop_ratio_range': (0.6, 1)}
        return [maps] * student + [crop, {'type': 'mmbatch.RandomFlip'}]

    sampler = {'type': 'mmbatch.MultiSourceSampler', 'batch_size': BATCH_SIZE}
    train = {
        'batch_size': BATCH_SIZE,
        'dataset': dataset('train', augment),
        'sampler': {**sampler, 'source_ratio': RATIO},
    }
    if student:
        train['batch_sampler'] = {
            'type': 'mmbatch.MultiScaleSampler',
            'scales': SCALES,
            'divided_factor': 8,
        }
    center_crop = {'type': 'mmbatch.CenterCrop', 'scale': SIDE, 'crop_pct': 1}
    widths = (12, 24, 48) if student else (16, 32, 64)
    settings = {
        'model': {
            'type': 'mmbatch.TokenLabelClassifier',
            'backbone': {'type': 'mmbatch.SmallCNN', 'widths': widths},
            'num_classes': len(SHAPES),
            'token_head': student,
            'loss': {'dense_weight': 0.5},
        },
        'train_dataloader': train,
        'val_dataloader': {
            'batch_size': 60,
            'dataset': dataset('val', lambda source: [center_crop]),
            'sampler': {'type': 'DefaultSampler', 'shuffle': False},
        },
        'val_evaluator': {'type': 'mmbatch.Accuracy', 'topk': 1},
        'train_cfg': {'by_epoch': False, 'max_iters': steps, 'val_interval': steps},
        'val_cfg': {},
        'optim_wrapper': {'optimizer': {'type': 'AdamW', 'lr': 0.01, 'weight_decay': 0.05}},
        'param_scheduler': {'type': 'CosineAnnealingLR', 'by_epoch': False},
        'default_hooks': {
            'checkpoint': {'type': 'CheckpointHook', 'by_epoch': False, 'interval': steps}
        },
        'log_processor': {'by_epoch': False},
        'log_level': 'ERROR',
        'randomness': {'seed': 0},
        'work_dir': str(folder / ('student' if student else 'teacher')),
    }
    return Config(settings, format_python_code=False)
