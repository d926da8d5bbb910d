"""Stock configs train on real exports under ``--data``, resume exactly, and load in their hosts."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from mmbatch.cli.main import main
from mmbatch.engine.launcher import evaluate, load_config
from tests.harness.drawn_sources import draw_mice, draw_objects
from tests.harness.in_process import log_of, train
from tests.harness.small_configs import make_small

pytestmark = pytest.mark.skipif(not find_spec('mmpose'), reason='needs mmdet and mmpose')

DETECTION = """
sources:
  chess: {{path: {0}/chess, share: 2}}
  cones: {{path: {0}/cones-and-cubes/data.yaml, test: null, share: 1}}
  blood: {{path: {0}/blood-cells, share: 1}}
"""
POSE = """
sources:
  coco: {{train: {0}/coco/test_coco.json, val: {0}/coco/test_coco.json}}
  crowd: {{train: {0}/crowdpose/test_crowdpose.json, val: {0}/crowdpose/test_crowdpose.json}}
  aic: {{train: {0}/aic/test_aic.json, val: {0}/aic/test_aic.json}}
"""
RTMDET = 'mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py'
RTMO = 'mmpose::body_2d_keypoint/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640.py'
NARROW = {
    RTMDET: {
        'model.backbone.widen_factor': 0.125,
        'model.neck': dict(in_channels=[32, 64, 128], out_channels=16),
        'model.bbox_head': dict(in_channels=16, feat_channels=16, stacked_convs=1),
        'custom_hooks.1.switch_epoch': 1,
    },
    RTMO: {
        'model.backbone.widen_factor': 0.125,
        'model.neck': dict(in_channels=[32, 64, 128], hidden_dim=32, widen_factor=0.125),
        'model.neck.encoder_cfg.self_attn_cfg.embed_dims': 32,
        'model.neck.encoder_cfg.ffn_cfg': dict(embed_dims=32, feedforward_channels=32),
        'model.neck.projector': dict(in_channels=[32, 32], out_channels=128),
        'model.head.head_module_cfg': dict(widen_factor=0.25, channels_per_group=4),
        'model.head.head_module_cfg.pose_vec_channels': 32,
        'model.head.dcc_cfg': dict(in_channels=32, feat_channels=16, num_bins=(16, 16)),
        'model.head.dcc_cfg.spe_channels': 16,
        'model.test_cfg.nms_pre': 5,
        'custom_hooks.0.num_last_epochs': 0,
    },
    (RTMPOSE := 'mmpose::body_2d_keypoint/rtmpose/coco/rtmpose-t_8xb256-420e_coco-256x192.py'): {
        'model.backbone.widen_factor': 0.125,
        'model.head': dict(in_channels=128, gau_cfg=dict(hidden_dims=16, s=8)),
        'custom_hooks.0.switch_epoch': 1,
    },
    (MASK_RCNN := 'mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'): {
        'model.backbone': dict(depth=18, base_channels=8, frozen_stages=-1),
        'model.neck': dict(in_channels=[8, 16, 32, 64], out_channels=8),
        'model.rpn_head': dict(in_channels=8, feat_channels=8),
        'model.roi_head.bbox_roi_extractor.out_channels': 8,
        'model.roi_head.mask_roi_extractor.out_channels': 8,
        'model.roi_head.bbox_head': dict(in_channels=8, fc_out_channels=16),
        'model.roi_head.mask_head': dict(in_channels=8, num_convs=1, conv_out_channels=8),
    },
    (RESNET := 'mmpretrain::resnet/resnet18_8xb32_in1k.py'): {
        'model.backbone': dict(base_channels=4, stem_channels=4),
        'model.head.in_channels': 32,
    },
}

# Where mmcv has no compiled operators, a detector needs mmbatch's to predict.
PREDICT = """
import json, os, sys
from importlib.util import find_spec
if find_spec('mmcv._ext'):
    sys.modules['mmbatch'] = None
    os.environ['TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD'] = '1'
else:
    import mmbatch.apply_compat

for kind, config, weights, image in json.loads(sys.argv[1]):
    if kind == 'boxes':
        from mmdet.apis import DetInferencer
        inferencer = DetInferencer(weights=weights, device='cpu', show_progress=False)
        result = inferencer(image, return_vis=True)['predictions'][0]
        names = inferencer.model.dataset_meta['classes']
        found = dict(names=names, predicted=[names[label] for label in result['labels']])
        found['masks'] = len(result.get('masks', ()))
    elif kind == 'keypoints':
        from mmpose.apis.inferencers import Pose2DInferencer
        inferencer = Pose2DInferencer(config, weights, device='cpu', det_model='whole_image')
        result = next(inferencer(image, bbox_thr=0.0))['predictions'][0][0]
        names = list(inferencer.model.dataset_meta['keypoint_id2name'].values())
        found = dict(names=names, predicted=result['keypoints'])
    else:
        from mmengine import init_default_scope
        from mmpretrain.apis import ImageClassificationInferencer
        init_default_scope('mmpretrain')  # The pose inferencer has left its own.
        inferencer = ImageClassificationInferencer(config, weights, device='cpu')
        found = dict(names=inferencer.classes, predicted=inferencer(image)[0]['pred_class'])
    print('FOUND', json.dumps(found))
"""


def short_run(name, data, folder, epochs=2, **options):
    """A narrowed stock config that trains on ``data`` for two steps in each epoch."""
    if isinstance(data, str):
        (folder / 'data.yaml').write_text(data)
        data = folder / 'data.yaml'
    short = {
        'work_dir': str(folder / 'work'),
        'train_cfg': dict(max_epochs=epochs, val_interval=epochs, dynamic_intervals=None),
        'train_dataloader': dict(batch_size=4, sampler=dict(epoch_size=8)),
        'val_dataloader.batch_size': 4,
        'default_hooks.checkpoint': dict(interval=1, max_keep_ckpts=-1),
        'optim_wrapper.optimizer.lr': 1e-4,
    }
    return make_small(load_config(name, NARROW[name] | short | options, data), 64)


class Run:
    """A finished run of two epochs. Its data file is gone."""

    def __init__(self, name, data, folder, **options):
        self.runner = train(short_run(name, data, folder, **options), launched=True)
        self.log = log_of(self.runner)
        (folder / 'data.yaml').unlink(missing_ok=True)
        self.work = folder / 'work'
        self.config, self.weights = str(self.work / Path(name).name), str(self.work / 'epoch_2.pth')
        self.dataset = self.runner.train_dataloader.dataset
        self.image = self.dataset.get_data_info(0)['img_path']
        scalars = self.runner.message_hub.log_scalars
        self.metrics = {k[4:]: v.current() for k, v in scalars.items() if k.startswith('val/')}


def fixture_for(name, data, **options):
    def run(tmp_path_factory, real_data):
        pytest.importorskip(name.partition(':')[0])
        folder = tmp_path_factory.mktemp('run')
        return Run(name, data(folder, real_data), folder, **options)

    return pytest.fixture(run, scope='module')


def two_folders(folder, real_data):
    """Two vendors' folders of flowers, which have one class in common and spell it differently."""
    vendors = dict(shop=['daisy', 'roses'], garden=['Roses', 'Tulips'])
    for vendor, classes in vendors.items():
        for split in ('train', 'val'):
            for name in classes:
                (place := folder / vendor / split / name).mkdir(parents=True)
                for file in sorted((real_data / 'flowers' / split / name.lower()).iterdir())[:2]:
                    shutil.copy(file, place)
    return 'sources:\n  shop: {path: shop}\n  garden: {path: garden}\n'


def pose_samples(_, real_data):
    return POSE.format(real_data / 'pose-samples')


FEW = {f'{split}_dataloader.dataset.indices': 4 for split in ('val', 'test')}
rtmdet = fixture_for(RTMDET, lambda _, real_data: DETECTION.format(real_data), **FEW)
mask_rcnn = fixture_for(MASK_RCNN, lambda folder, _: draw_objects(folder))
rtmpose = fixture_for(RTMPOSE, pose_samples)
rtmo = fixture_for(RTMO, pose_samples)
mice = fixture_for(RTMO, lambda folder, _: draw_mice(folder))
classifier = fixture_for(RESNET, two_folders)
SCORES = {
    'rtmdet': ('coco/bbox_mAP', 'chess cones blood'),
    'mask_rcnn': ('coco/segm_mAP', 'lab field'),
    'rtmpose': ('coco/AP', 'coco crowd aic'),
    'rtmo': ('coco/AP', 'coco crowd aic'),
    'mice': ('coco/AP', 'lab field'),
    'classifier': ('accuracy/top1', 'shop garden'),
}


@pytest.mark.parametrize('name', SCORES)
def test_a_stock_config_scores_each_source_and_resumes_exactly(name, request, tmp_path):
    run, (metric, sources) = request.getfixturevalue(name), SCORES[name]
    assert {metric, *(f'{source}/{metric}' for source in sources.split())} <= run.metrics.keys()
    cfg = load_config(run.config, {'work_dir': str(tmp_path), 'val_cfg': None})
    cfg.val_dataloader = cfg.val_evaluator = None
    resumed = train(cfg, resume=run.work / 'epoch_1.pth', launched=True)
    assert '--data changes' not in log_of(resumed)
    weights = run.runner.model.state_dict()
    assert all(torch.equal(value, weights[k]) for k, value in resumed.model.state_dict().items())


def test_the_hosts_inferencers_predict_with_the_right_names(request, tmp_path):
    # mmpretrain's inferencer goes first, as it fails once another host has set the default scope.
    kinds = dict(classifier='classes') if find_spec('mmpretrain') else {}
    kinds |= dict(rtmdet='boxes', mask_rcnn='boxes', rtmpose='keypoints', mice='keypoints')
    runs = {name: request.getfixturevalue(name) for name in kinds}
    jobs = [(kinds[name], run.config, run.weights, run.image) for name, run in runs.items()]
    command = [sys.executable, '-c', PREDICT, json.dumps(jobs)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    lines = re.findall('FOUND (.*)', done.stdout)  # A progress bar may begin the line.
    found = dict(zip(runs, map(json.loads, lines), strict=True))
    assert {'white-king', 'cone', 'RBC'} <= set(found['rtmdet']['names'])
    assert found['rtmdet']['predicted']
    assert found['mask_rcnn']['names'] == ['red', 'green', 'blue'] and found['mask_rcnn']['masks']
    assert found['mice']['names'] == ['nose', 'left_ear', 'right_ear', 'belly', 'tail']
    assert [len(found[name]['predicted']) for name in ('rtmpose', 'mice')] == [17, 5]
    if 'classifier' in found:
        assert found['classifier']['names'] == ['daisy', 'roses', 'Tulips']


def test_the_log_lists_the_changes_and_the_classes(rtmdet):
    count = len(rtmdet.dataset.metainfo['classes'])
    lines = [' '.join(line.split()) for line in rtmdet.log.splitlines()]
    assert f'model.bbox_head.num_classes 80 -> {count}' in lines
    assert 'train_dataloader.dataset CocoDataset -> mmbatch.Sources' in lines
    assert any(line.startswith('white-king ') for line in lines)


def test_inspect_and_test_need_only_the_saved_config(rtmdet, tmp_path, capsys):
    saved = Path(rtmdet.config).read_text()
    assert main(['inspect', rtmdet.config, '--json', '--output', str(tmp_path / 'a.png')]) == 0
    sources = json.loads(capsys.readouterr().out)['sources']
    assert [source['name'] for source in sources] == ['chess', 'cones', 'blood']
    assert main(['test', rtmdet.config, rtmdet.weights, '--out', str(tmp_path / 'a.json')]) == 0
    assert 'blood/coco/bbox_mAP' in json.loads((tmp_path / 'a.json').read_text())
    assert Path(rtmdet.config).read_text() == saved


def test_a_test_maps_other_data_onto_the_checkpoints_classes(mask_rcnn, tmp_path):
    field = draw_objects(tmp_path)['sources']['field']['val']  # It lists blue first.
    cfg = short_run(MASK_RCNN, Path(field), tmp_path, load_from=mask_rcnn.weights)
    metrics = evaluate(cfg)
    assert cfg.mmbatch_data.classes == ['red', 'green', 'blue']
    for key in ('coco/bbox_mAP', 'coco/segm_mAP'):
        assert metrics[key] == pytest.approx(mask_rcnn.metrics[f'field/{key}'])


def test_a_bare_resume_keeps_the_checkpoints_order_of_classes(mask_rcnn, tmp_path):
    shutil.copytree(mask_rcnn.work, tmp_path / 'work')
    content = json.loads(mask_rcnn.runner.cfg.mmbatch_data.content)
    cfg = short_run(MASK_RCNN, content | dict(classes=['blue', 'green', 'red']), tmp_path, epochs=3)
    cfg.resume = True
    runner = train(cfg, launched=True)
    assert 'resumed epoch: 2' in log_of(runner)
    assert list(runner.train_dataloader.dataset.metainfo['classes']) == ['red', 'green', 'blue']


def test_the_loss_gets_the_sigmas_and_skips_the_keypoints_that_a_source_lacks(mice):
    head = mice.runner.model.head
    for sigmas in (head.loss_oks.sigmas, head.assigner.oks_calculator.sigmas):
        assert sigmas.tolist() == pytest.approx([0.026, 0.035, 0.035, 0.05, 0.05])
    # This is the dataset that the mode switch has built. Its last samples are those of `field`.
    labels = mice.dataset[len(mice.dataset) - 1]['data_samples'].gt_instance_labels
    assert labels.keypoints_visible_weights.tolist() == [[0, 1, 1, 0, 1]]


@pytest.mark.parametrize(('name', 'draw'), [(RTMDET, draw_objects), (RTMO, draw_mice)])
def test_fine_tuning_takes_a_coco_checkpoints_weights_but_not_its_names(name, draw, tmp_path):
    from mmengine.registry import MODELS, DefaultScope

    stock = short_run(name, None, tmp_path)
    with DefaultScope.overwrite_default_scope(stock.default_scope):
        weights = MODELS.build(stock.model).state_dict()
    meta = dict(dataset_meta=dict(classes=[f'coco {number}' for number in range(80)]))
    torch.save(dict(state_dict=weights, meta=meta), file := tmp_path / 'coco.pth')
    options = {'load_from': str(file), 'optim_wrapper.optimizer.lr': 0.0}
    data = {'sources': {'lab': {'train': draw(tmp_path)['sources']['lab']['train']}}}
    runner = train(short_run(name, data, tmp_path, epochs=1, **options), launched=True)
    assert runner.iter == 2 and 'the run has no validation' in log_of(runner)
    key, tuned = next(runner.model.named_parameters())
    assert torch.equal(tuned, weights[key])
    assert runner.train_dataloader.dataset.metainfo['classes'][0] == 'red'


def test_ssd_validates(tmp_path):
    name = 'mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py'
    options = {'work_dir': str(tmp_path), 'test_dataloader.batch_size': 4}
    cfg = make_small(load_config(name, options, draw_objects(tmp_path, count=1)), 64)
    assert 'lab/coco/bbox_mAP' in evaluate(cfg)
