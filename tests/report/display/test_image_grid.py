import json

import cv2
import numpy as np
import pytest
from mmengine.config import Config

from mmbatch.cli.main import main
from mmbatch.report.display.image_grid import draw_page
from mmbatch.report.display.legend import Legend, color_of
from mmbatch.report.display.panels import Panel, Targets, describe_step
from mmbatch.report.step import batches_at
from tests.harness.configs import write_config
from tests.harness.masks import draw_masks
from tests.hosts.recipes import draw_blocks

ORANGE, BLUE = (1, 0.478, 0), (0, 0.706, 1)


def columns_in(path, color):
    """Return the columns in which the figure has that colour, below its title."""
    rgb = cv2.imread(str(path))[50:, :, ::-1] / 255
    return np.nonzero(np.abs(rgb - color).max(2) < 0.08)[1]


def drawn(folder, legend, *targets):
    panels = [Panel('', np.zeros((50, 50, 3), np.uint8), (50, 50), one, legend) for one in targets]
    draw_page('', panels, folder / 'page.png', set())
    return folder / 'page.png'


def test_left_and_right_have_their_own_colours(tmp_path):
    legend = Legend([], [(0, 1), (2, 3)], ['left', 'left', 'right', 'right'])
    path = drawn(
        tmp_path, legend, Targets(keypoints=np.array([[[40, 5], [40, 45], [9, 5], [9, 45]]]))
    )
    assert columns_in(path, BLUE).max() + 100 < columns_in(path, ORANGE).min()


def test_a_class_has_one_colour_wherever_it_stands_among_an_images_boxes(tmp_path):
    boxes = np.array([[2.0, 2, 20, 40], [30, 2, 48, 40]])
    targets = [Targets(boxes=boxes, box_labels=np.array(order)) for order in ([30, 1], [1, 30])]
    path = drawn(tmp_path, Legend(['a', 'b'], [], []), *targets)
    middle, outer = columns_in(path, color_of(1)), columns_in(path, color_of(30))
    assert not ((middle.min() < outer) & (outer < middle.max())).any()
    assert outer.min() < middle.min() < middle.max() < outer.max()


def test_classes_are_named_in_words():
    pytest.importorskip('timm')
    legend = Legend(['n01440764', 'n99999999'], [], [])
    assert [legend.name_of(label) for label in range(3)] == ['tench', 'n99999999', 'class 2']


def config(scope, dataset, preprocessor):
    pytest.importorskip(scope)
    values = dict(
        default_scope=scope,
        model=dict(data_preprocessor=preprocessor),
        train_dataloader=dict(
            batch_size=4, dataset=dataset, sampler=dict(type='mmbatch.MultiSourceSampler')
        ),
        train_cfg=dict(by_epoch=False, max_iters=2),
        randomness=dict(seed=0),
    )
    return Config(values, format_python_code=False)


def test_a_segmenters_classes_lie_on_their_pixels_and_not_on_the_padding(tmp_path):
    dataset = draw_masks(tmp_path, 4, [dict(type='RandomFlip', prob=0.5)])
    cfg = config('mmseg', dataset, dict(type='SegDataPreProcessor', size=(64, 64)))
    _, panels = describe_step(1, batches_at(cfg, 1))
    for panel in panels:
        assert np.array_equal(panel.targets.classes[:48], panel.image[:48, :, 0] // 90)
        assert (panel.targets.classes[48:] == -1).all()
    draw_page('', panels, tmp_path / 'page.png', set())
    palette = np.divide(panels[0].legend.palette, 255)
    assert len(palette) == 3 and all(len(columns_in(tmp_path / 'page.png', c)) for c in palette)


def test_each_branch_of_a_batch_is_listed_and_drawn(tmp_path, capsys):
    dataset = draw_blocks(tmp_path, (2, 2), [])
    del dataset['_delete_']
    packing = [dict(type='PackDetInputs')]
    for source, own in zip(dataset['datasets'], (['sup'], ['teacher', 'student']), strict=True):
        branches = dict(branch_field=['sup', 'teacher', 'student'], **dict.fromkeys(own, packing))
        loading = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
        source['pipeline'] = [*loading, dict(type='MultiBranch', **branches)]
    each = dict(
        type='MultiBranchDataPreprocessor', data_preprocessor=dict(type='DetDataPreprocessor')
    )
    path = write_config(config('mmdet', dataset, each), tmp_path)
    assert (
        main(['inspect', str(path), '--step', '1', '--json', '--output', str(tmp_path / 'a.png')])
        == 0
    )
    rows = json.loads(capsys.readouterr().out)['samples']
    assert sorted(
        (row['branch'], row['file'].split('/')[-2], row['instances']) for row in rows
    ) == [
        (branch, color, 1)
        for branch, color in (('student', 'blue'), ('sup', 'red'), ('teacher', 'blue'))
        for _ in range(2)
    ]
    assert all(len(columns_in(tmp_path / 'a.png', color_of(label))) for label in range(2))
