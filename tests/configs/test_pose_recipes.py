"""The shipped pose recipes, narrowed, on real images from COCO, CrowdPose and AI Challenger."""

import math
import shutil
import subprocess
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from mmbatch.engine.launcher import load_config
from tests.harness import ROOT
from tests.harness.pose_runs import POSE_SIDE, pose_config
from tests.harness.processes import environment, finish
from tests.harness.recorder import records

pytestmark = pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')

SWITCH_EPOCH = 1
MIXED = {'coco': 2, 'crowdpose': 1, 'aic': 1}


def sources(step):
    return Counter(Path(file).parts[1] for file in step['items'])


class Run:
    def __init__(self, folder, recipe, ranks, real_data):
        self.recipe, self.work_dir = recipe, folder / 'run'
        options = {'train_dataloader.sampler.epoch_size': 8 * ranks}
        self.config = pose_config(folder, recipe, real_data, options)
        if (recipe, ranks) == ('rtmo-s', 2):
            script = ROOT / 'tools/dist_train.sh'
            done = subprocess.run(
                [script, self.config, '2', '--work-dir', self.work_dir],
                cwd=folder,
                env=environment(),
                capture_output=True,
                text=True,
                timeout=300,
            )
            assert done.returncode == 0, done.stderr[-5000:]
        else:
            finish('train', self.config, self.work_dir, ranks=ranks)
        self.ranks = [records(self.work_dir, rank) for rank in range(ranks)]
        self.steps = [step for steps in self.ranks for step in steps]


@pytest.fixture(
    scope='module',
    params=[('yoloxpose-s', 1), ('yoloxpose-s', 2), ('rtmo-s', 1), ('rtmo-s', 2)],
    ids=str,
)
def run(request, tmp_path_factory, real_data):
    return Run(tmp_path_factory.mktemp('pose'), *request.param, real_data)


def test_every_rank_takes_every_step_with_a_finite_loss(run):
    for steps in run.ranks:
        assert [step['epoch'] for step in steps] == [0, 0, 1, 1, 2, 2]
    assert all(math.isfinite(step['losses']['loss']) for step in run.steps)


def test_every_batch_holds_the_ratio_until_rtmo_keeps_coco_alone(run):
    for step in run.steps:
        coco_alone = run.recipe == 'rtmo-s' and step['epoch'] >= SWITCH_EPOCH
        assert sources(step) == ({'coco': 4} if coco_alone else MIXED)


def test_ranks_get_different_images_at_the_same_changing_size(run):
    assert len({step['shape'][2] for step in run.steps}) > 1
    for together in zip(*run.ranks, strict=True):
        (shape,) = {tuple(step['shape']) for step in together}
        assert shape in {(4, 3, side, side) for side in (96, 128, 160)}
        coco = [file for step in together for file in step['items'] if 'coco' in file]
        assert len(set(coco)) == len(coco)


def test_labels_are_on_cocos_skeleton_and_follow_the_size(run):
    for step in run.steps:
        side = step['shape'][2]
        # mmpose mirrors x to width - 1 - x, so a box at the right edge lands on -1.
        pixel = side / POSE_SIDE + 1e-3
        for pose in step['poses']:
            assert pose['keypoints_shape'] == [len(pose['boxes']), 17, 2]
            assert all(-pixel <= value <= side + 1e-3 for box in pose['boxes'] for value in box)
            assert all(area > 0 for area in pose['areas'])
    # Boxes were clipped to the image before the resize, so some end exactly at its new edge.
    edges = {
        step['shape'][2]
        for step in run.steps
        for pose in step['poses']
        for box in pose['boxes']
        if max(box) == pytest.approx(step['shape'][2], abs=0.01)
    }
    assert edges - {POSE_SIDE}


def test_the_mode_switch_ends_mosaic_and_adds_the_auxiliary_loss(run):
    for step in run.steps:
        switched = step['epoch'] >= SWITCH_EPOCH
        assert ('loss_bbox_aux' in step['losses']) == switched
        borrowed_people = any(len(pose['boxes']) > pose['annotated'] for pose in step['poses'])
        assert borrowed_people != switched


def test_faces_that_a_source_does_not_annotate_are_not_taught_as_hidden(run):
    before = [step for step in run.steps if step['epoch'] < SWITCH_EPOCH]
    assert {w for step in before for pose in step['poses'] for w in pose['nose_weights']} == {0, 1}
    if run.recipe == 'yoloxpose-s':
        step = run.steps[-1]
        for file, pose in zip(step['items'], step['poses'], strict=True):
            assert set(pose['nose_weights']) <= {float('coco' in file)}


def test_it_validates_with_cocos_metric(run):
    (validation,) = records(run.work_dir, kind='val')
    assert 0 <= validation['metrics']['coco/AP'] <= 1


@pytest.mark.parametrize('run', [('yoloxpose-s', 1)], indirect=True, ids=str)
def test_resume_after_the_switch_goes_on_with_the_same_batches(run, tmp_path):
    checkpoint = shutil.copy(run.work_dir / 'epoch_2.pth', tmp_path)
    finish('train', run.config, tmp_path, '--resume', checkpoint, '--no-validate')
    assert records(tmp_path) == run.steps[4:]


@pytest.mark.parametrize('recipe', ['yoloxpose-s', 'rtmo-s'])
def test_the_mappings_join_keypoints_of_the_same_name(recipe):
    from mmpose.datasets.datasets.utils import parse_pose_metainfo
    from mmpose.registry import DATASETS

    def names(source):
        return parse_pose_metainfo(DATASETS.get(source['dataset_type']).METAINFO)[
            'keypoint_id2name'
        ]

    sources = load_config(f'mmbatch::pose/{recipe}_mixed.py').train_dataloader.dataset.datasets
    assert [source['source_name'] for source in sources] == list(MIXED)
    coco = names(sources[0])
    for source in sources:
        own = names(source)
        mapped = {(own[theirs], coco[ours]) for theirs, ours in source.pipeline[0].mapping}
        assert mapped == {(name, name) for name in set(own.values()) & set(coco.values())}


def test_mmposes_configs_with_sample_ratio_factor_build_with_our_sampler(real_data):
    from mmengine import init_default_scope
    from mmengine.runner import Runner

    cfg = load_config('mmpose::body_2d_keypoint/rtmo/body7/rtmo-s_8xb32-600e_body7-640x640.py')
    init_default_scope('mmpose')
    loader = cfg.train_dataloader
    loader.update(num_workers=0, persistent_workers=False, pin_memory=False, batch_size=5)
    loader.sampler.update(type='mmbatch.MultiSourceSampler', batch_size=5)
    # Each of the seven sources reads the 53 COCO images, which their factors then resample.
    coco = {
        **loader.dataset.datasets[0],
        'data_root': str(real_data / 'coco-pose-mini'),
        'ann_file': 'annotations/person_keypoints_train2017.json',
        'data_prefix': {'img': 'train2017'},
    }
    loader.dataset.datasets = [coco] * 7
    built = Runner.build_dataloader(loader, seed=0)
    dataset = built.dataset
    assert dataset.lens == [
        round(len(dataset.datasets[0]) * f) for f in loader.dataset.sample_ratio_factor
    ]
    drawn = Counter(dataset._get_subset_index(index)[0] for index in built.sampler)
    assert [drawn[source] for source in range(7)] == pytest.approx(dataset.lens, abs=5)
