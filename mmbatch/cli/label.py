"""Make label maps for a folder of images from a teacher model.

Run it again to carry on where it stopped.
"""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from mmbatch.cli._device import add_device_arguments, read_device
from mmbatch.errors import InputError, check_int

if TYPE_CHECKING:
    from mmbatch.engine.teacher import Teacher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('images', help='the folder of images; its sub-folders are repeated in OUTPUT')
    add('output', help='the folder for the label maps')
    add(
        '--teacher',
        required=True,
        help="a timm model's name, such as resnet50.a1_in1k, or a checkpoint from `mmbatch train`",
    )
    add('--weights', metavar='FILE', help="your own weights for the timm model that's named")
    add('--config', help="the checkpoint's config, if its model needs custom_imports")
    add('--classes', metavar='FILE', help="the teacher's class names, one a line")
    add('--size', type=int, help="the side to stretch images to (default: the teacher's test size)")
    add('--top-k', type=int, default=5, help='the classes to keep in each cell (default: 5)')
    add('--batch-size', type=int, default=16, help='default: 16')
    add_device_arguments(parser)
    add('--shard', default='0/1', metavar='I/N', help='do part I (from 0) of N, one to a device')


def run(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from mmbatch.datasets.images import check_scale
    from mmbatch.engine.labelling import find_images, label_images
    from mmbatch.engine.launch.errors import explaining_mistakes

    scale = None if args.size is None else check_scale('--size', args.size)
    top_k = check_int('--top-k', args.top_k)
    batch_size = check_int('--batch-size', args.batch_size)
    shard, (device, workers) = _read_shard(args.shard), read_device(args)
    folder, output = os.path.expanduser(args.images), Path(args.output).expanduser()
    images = find_images(folder)
    with explaining_mistakes():
        teacher = _load_teacher(args)
    if args.weights and not args.classes:
        _refuse_an_unknown_order(teacher, images)
    teacher.model.to(device)
    print(f'Labelling {len(images):,} images with {teacher.name} on {device}.', flush=True)
    _note_other_classes(teacher, images)
    console = Console(stderr=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        task = bar.add_task('Labelling', total=len(images))

        def show(done: int, total: int) -> None:
            # A log file gets no live bar, so it gets a line for each twentieth.
            before = int(bar.tasks[task].completed)
            if (
                not console.is_terminal
                and done < total
                and done * 20 // total > before * 20 // total
            ):
                print(f'{done:,} of {total:,}', file=sys.stderr, flush=True)
            bar.update(task, completed=done, total=total)

        try:
            outcome = label_images(
                teacher, folder, images, output, scale=scale, top_k=top_k,
                batch_size=batch_size, workers=workers, shard=shard, progress=show,
            )  # fmt: skip
        except OSError as error:
            raise InputError(f"Can't write to {output}: {error.strerror}.") from error
    print(f'Wrote {outcome.written:,} label maps to {output}; {outcome.skipped:,} were there.')
    if outcome.agreed:
        share = sum(outcome.agreed) / len(outcome.agreed)
        advice = ' That is low: try the --size that the teacher was trained at.' * (share < 0.5)
        print(f"The folder's class is the top one in {share:.0%} of the new maps.{advice}")
    if outcome.unreadable:
        print(f'{len(outcome.unreadable):,} images have no map:', file=sys.stderr)
        print(*outcome.unreadable, sep='\n', file=sys.stderr)
    return 1 if outcome.unreadable else 0


def _read_shard(text: str) -> tuple[int, int]:
    shard = re.fullmatch(r'(\d+)/(\d+)', text)
    if shard is None or int(shard[1]) >= int(shard[2]):
        raise InputError(f'--shard must be I/N with I from 0 to N - 1, but got {text!r}.')
    return int(shard[1]), int(shard[2])


def _load_teacher(args: argparse.Namespace) -> 'Teacher':
    from mmbatch import compat
    from mmbatch.datasets.class_names import read_classes
    from mmbatch.engine.launch.config import load_config
    from mmbatch.engine.teacher import names_a_file, timm_teacher, trained_teacher

    if os.path.isdir(args.teacher) and os.sep in args.teacher:
        raise InputError(f'--teacher {args.teacher} is a folder. Give one of its .pth files.')
    from_file = names_a_file(args.teacher)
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
    return teacher


def _folders(images: list[str]) -> list[str]:
    from mmbatch.datasets.typed_text import normal_name

    return sorted({normal_name(name.partition('/')[0]) for name in images if '/' in name})


def _refuse_an_unknown_order(teacher: 'Teacher', images: list[str]) -> None:
    """Bare weights name no class, so training couldn't tell that their ids are not its own."""
    from timm.utils import natural_key

    ours = _folders(images)
    theirs = sorted(ours, key=natural_key)
    if len(ours) == teacher.model.num_classes and ours != theirs:
        place = next(place for place, name in enumerate(ours) if name != theirs[place])
        raise InputError(
            f'Class {place} is {theirs[place]!r} if the weights were trained by timm, but '
            f"{ours[place]!r} in sorted order. Give the teacher's order with --classes."
        )


def _note_other_classes(teacher: 'Teacher', images: list[str]) -> None:
    """Training will refuse maps of other classes. Say so before the hours are spent."""
    known = set(teacher.classes or ())
    if teacher.classes and (strange := [name for name in _folders(images) if name not in known]):
        print(
            f"Note: the folder {strange[0]!r} is not named after one of the teacher's classes "
            f'({", ".join(teacher.classes[:3])}, ...). Training needs the two to have the same '
            'classes; for classes of your own, train a teacher on them first.',
            file=sys.stderr,
        )
