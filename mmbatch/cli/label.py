"""Make label maps for a folder of images from a teacher model.

Run it again to carry on where it stopped.
"""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mmbatch.cli._arguments import add_device_arguments, read_device
from mmbatch.errors import InputError, check_int
from mmbatch.storage.text import normalize_accents
from mmbatch.terminal import echo

if TYPE_CHECKING:
    from mmbatch.engine.labelling import LabellingResult, PredictionStats
    from mmbatch.engine.teacher import Teacher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('images', help='the folder of images, at any depth')
    add('output', help='the folder for the label maps')
    add(
        '--teacher',
        required=True,
        help="a timm model's name, such as resnet50.a1_in1k, or a checkpoint from `mmbatch train`",
    )
    add('--weights', metavar='FILE', help="your own weights for the timm model that's named")
    add('--config', help="the checkpoint's config, if its model needs custom_imports")
    add('--classes', metavar='FILE', help="the teacher's class names, one a line")
    add('--subset', metavar='FILE', help='keep only these classes: a list, or your image folder')
    add('--size', type=int, help='the side to stretch images to (default: chosen by a trial)')
    add('--top-k', type=int, default=5, help="a cell's classes beside the image's 12 (default: 5)")
    add('--batch-size', type=int, default=16, help='default: 16')
    add_device_arguments(parser)
    add('--shard', default='0/1', metavar='I/N', help='do part I (from 0) of N, one to a device')


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from mmbatch.engine.labelling import find_images, label_images
    from mmbatch.engine.launch.errors import explain_errors
    from mmbatch.storage.images import check_scale

    scale = None if args.size is None else check_scale('--size', args.size)
    top_k = check_int('--top-k', args.top_k)
    batch_size = check_int('--batch-size', args.batch_size)
    shard, (device, workers) = _read_shard(args.shard), read_device(args)
    folder, output = os.path.expanduser(args.images), Path(args.output).expanduser()
    images = find_images(folder)
    subfolders = sorted({normalize_accents(n.partition('/')[0]) for n in images if '/' in n})
    with explain_errors():
        teacher = _load_teacher(args)
    if args.weights and not args.classes:
        _check_class_order(teacher, subfolders)
    teacher.model.to(device)
    echo(f'Labelling {len(images):,} images with {teacher.name} on {device}.')
    _note_other_classes(teacher, subfolders)
    scale = _resolve_scale(teacher, folder, images, output, scale, batch_size)
    console = Console(stderr=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        task = bar.add_task('Labelling', total=len(images))

        def show(done: int, total: int) -> None:
            # A log file gets no live bar, so it gets a line for each twentieth.
            before = int(bar.tasks[task].completed)
            is_logged = not console.is_terminal and done < total
            if is_logged and done * 20 // total > before * 20 // total:
                echo(f'{done:,} of {total:,}', file=sys.stderr)
            bar.update(task, completed=done, total=total)

        try:
            result = label_images(
                teacher, folder, images, output, scale=scale, top_k=top_k,
                batch_size=batch_size, workers=workers, shard=shard, progress=show,
            )  # fmt: skip
        except OSError as error:
            raise InputError(f"Can't write to {output}: {error.strerror}.") from error
    _report(result, output)
    return 1 if result.unreadable else 0


def _resolve_scale(
    teacher: 'Teacher',
    folder: str,
    images: list[str],
    output: Path,
    given: tuple[int, int] | None,
    batch_size: int,
) -> tuple[int, int]:
    """Return the (width, height) to label at. For a new folder, try it on a few images first."""
    from mmbatch.engine.labelling import choose_scale, trial_images, try_teacher
    from mmbatch.label_maps.manifest import FORMAT_VERSION, Manifest

    present = Manifest.read(output)
    if present and present.format_version == FORMAT_VERSION:
        return given or (present.scale[0], present.scale[1])
    if present:
        echo(f'{output} has format 1, so every image is labelled again. Its .pt files are left.')

    def trial(scale: tuple[int, int]) -> 'PredictionStats':
        stats = try_teacher(teacher, folder, trial_images(images), scale, batch_size)
        _print_stats(f'On {len(stats.top)} images at {scale[0]}x{scale[1]} pixels', stats)
        return stats

    if given:
        trial(given)
    width, height = scale = given or choose_scale(teacher, trial)
    rows, cols = teacher.grid(scale)
    echo(f'The size is {width}x{height} pixels, for maps of {cols}x{rows} cells.')
    return scale


def _print_stats(subject: str, stats: 'PredictionStats') -> None:
    from mmbatch.engine.labelling import MIN_STRENGTH

    if stats.top:
        advice = ' That is too weak to teach much.' * (stats.strength() < MIN_STRENGTH)
        echo(f'{subject}, {stats}.{advice}')


def _report(result: 'LabellingResult', output: Path) -> None:
    for path in result.removed:
        echo(f'Removed the damaged {path}.')
    echo(f'Wrote {result.written:,} label maps to {output}; {result.skipped:,} were there.')
    _print_stats('In the new maps', result.stats)
    if result.unreadable:
        echo(f'{len(result.unreadable):,} images have no map:', file=sys.stderr)
        echo(*result.unreadable, sep='\n', file=sys.stderr)


def _read_shard(text: str) -> tuple[int, int]:
    shard = re.fullmatch(r'(\d+)/(\d+)', text)
    if shard is None or int(shard[1]) >= int(shard[2]):
        raise InputError(f'--shard must be I/N with I from 0 to N - 1, but got {text!r}.')
    return int(shard[1]), int(shard[2])


def _load_teacher(args: argparse.Namespace) -> 'Teacher':
    from mmbatch import compat
    from mmbatch.datasets.class_names import read_classes
    from mmbatch.engine.launch.config import load_config
    from mmbatch.engine.teacher import is_checkpoint_path, timm_teacher, trained_teacher

    from_file = is_checkpoint_path(args.teacher)
    if args.weights if from_file else args.config:
        raise InputError(
            "--weights goes with a timm model's name as --teacher, and --config with a checkpoint."
        )
    if from_file:
        compat.apply()
        teacher = trained_teacher(args.teacher, load_config(args.config) if args.config else None)
    else:
        teacher = timm_teacher(args.teacher, args.weights)
    if args.classes:
        teacher.classes = read_classes(args.classes)
    if teacher.classes and len(teacher.classes) != teacher.model.num_classes:
        raise InputError(
            f'The teacher has {teacher.model.num_classes} classes, but {len(teacher.classes)} '
            'names. Give a name for each with --classes.'
        )
    return teacher.subset(read_classes(args.subset)) if args.subset else teacher


def _check_class_order(teacher: 'Teacher', sorted_order: list[str]) -> None:
    """Require ``--classes`` if timm would sort the class folders differently from mmbatch.

    A bare weights file has no class names, so training could not notice that the ids differ.
    """
    from timm.utils import natural_key

    timm_order = sorted(sorted_order, key=natural_key)
    if len(sorted_order) == teacher.model.num_classes and sorted_order != timm_order:
        place = next(place for place, name in enumerate(sorted_order) if name != timm_order[place])
        raise InputError(
            f'Class {place} is {timm_order[place]!r} if the weights were trained by timm, but '
            f"{sorted_order[place]!r} in sorted order. Give the teacher's order with --classes."
        )


def _note_other_classes(teacher: 'Teacher', folders: list[str]) -> None:
    """Warn early if the folders differ from the teacher's classes, which training would refuse."""
    known = set(teacher.classes or ())
    if teacher.classes and (unknown := [name for name in folders if name not in known]):
        echo(
            f"Note: the folder {unknown[0]!r} is not named after one of the teacher's classes "
            f'({", ".join(teacher.classes[:3])}, ...). Training needs the two to have the same '
            'classes; for classes of your own, train a teacher on them first.',
            file=sys.stderr,
        )
    elif 1 < len(folders) < len(known):
        echo(
            f"Note: the folders are {len(folders):,} of the teacher's {len(known):,} classes. To "
            'train a model of only those, give the image folder as --subset.',
            file=sys.stderr,
        )
