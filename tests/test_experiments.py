import gzip
import struct

import cv2
import numpy as np
import pytest
import torch

from benchmarks.experiments.__main__ import main
from benchmarks.experiments.data import write_splits
from benchmarks.experiments.report import time_to_reach

# MMEngine names a run by the second in which it starts, and these are quicker than that.
pytestmark = pytest.mark.filterwarnings('ignore:.*instance named of')

TINY = [
    'experiment.data.train=4',
    'experiment.data.val=1',
    'experiment.data.test=1',
    'experiment.rates=[0.01]',
    'experiment.seeds=[1]',
    'model.backbone.widths=[4,4,4]',
    'train_cfg.max_epochs=1',
    'train_dataloader.sampler.epoch_size=32',
]


@pytest.fixture(scope='module')
def idx(tmp_path_factory):
    """Five images of each class in each file. An image's pixels are its place plus 1, or 101."""
    folder = tmp_path_factory.mktemp('idx')
    for name, first in (('train', 1), ('t10k', 101)):
        images = np.broadcast_to(np.arange(first, first + 50)[:, None, None], (50, 28, 28))
        for kind, values in (('images', images), ('labels', np.arange(50) % 10)):
            head = struct.pack(f'>{1 + values.ndim}i', 0x800 + values.ndim, *values.shape)
            path = folder / f'{name}-{kind}-idx{values.ndim}-ubyte.gz'
            path.write_bytes(gzip.compress(head + values.astype(np.uint8).tobytes()))
    return folder


@pytest.fixture(autouse=True)
def threads_kept():
    counts = torch.get_num_threads(), cv2.getNumThreads()
    yield
    torch.set_num_threads(counts[0])
    cv2.setNumThreads(counts[1])


@pytest.mark.parametrize(
    ('name', 'options', 'rows'),
    [
        # 32 images of 28 by 28 pixels, and of 16 by 16, round to 0.0 megapixels; 96 don't.
        ('progressive', ['experiment.epoch_sizes=[96]'], ['fixed 28 | 96 | 0.1', 'ive | 96 | 0.0']),
        ('long_tail', ['experiment.data.imbalance=4'], ['| balance 0.5 |', '| balance 1 |']),
    ],
)  # fmt: skip
def test_an_experiment_rewrites_only_its_part_of_the_page(idx, tmp_path, name, options, rows):
    page = tmp_path / 'page.md'
    page.write_text(f'Before\n<!-- {name} -->\nstale\n<!-- end of {name} -->\nAfter\n')
    assert main([name, str(idx), '--page', str(page), '--cfg-options', *TINY, *options]) == 0
    text = page.read_text('utf-8')
    assert text.startswith('Before\n') and text.endswith('After\n') and 'stale' not in text
    assert all(row in text for row in rows)
    assert [f'images/{path.name}' in text for path in tmp_path.glob('images/*.png')] == [True]


def test_the_splits_share_no_image_and_keep_their_labels(idx, tmp_path):
    write_splits(idx, tmp_path, {'train': 4, 'imbalance': 4, 'val': 1, 'test': 2})
    shades = {path: int(cv2.imread(str(path)).max()) for path in tmp_path.rglob('*.pgm')}
    assert len(set(shades.values())) == len(shades)
    assert all((shade - 1) % 10 == int(path.parent.name) for path, shade in shades.items())
    assert all((shade > 100) == (path.parts[-3] == 'test') for path, shade in shades.items())
    assert [len(list(tmp_path.glob(f'train/{label}/*'))) for label in (0, 9)] == [4, 1]


def test_the_time_to_an_accuracy_lies_between_the_runs_around_it():
    times = [time_to_reach(target, [1, 4, 16], [70, 80, 78]) for target in (60, 75, 79, 81)]
    assert times == pytest.approx([1, 2, 4**0.9, np.inf])


def test_a_folder_without_the_files_is_named(tmp_path, capsys):
    assert main(['long_tail', str(tmp_path), '--page', str(tmp_path / 'page.md')]) == 1
    assert str(tmp_path / 'train-labels-idx1-ubyte.gz') in capsys.readouterr().err
