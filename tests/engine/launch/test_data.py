"""``--data`` adapts a config, keeps what is the user's, and refuses by name what it can't adapt."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from mmbatch import Sources
from mmbatch.cli.main import main
from mmbatch.engine.launch.data import apply_data, dataset_to_test
from mmbatch.engine.launch.data_key import read_names
from mmbatch.engine.launcher import load_config
from mmbatch.errors import InputError
from mmbatch.report.summary import summarise
from tests.harness import ROOT
from tests.harness.drawn_sources import draw_mice, draw_objects, draw_source

pytestmark = pytest.mark.skipif(not find_spec('mmpose'), reason='needs mmdet and mmpose')
RETINANET = 'mmdet::retinanet/retinanet_r18_fpn_1x_coco.py'
BODY = 'mmpose::body_2d_keypoint'
HEATMAPS = f'{BODY}/topdown_heatmap/coco'


def adapted(name, folder, options=None, **keys):
    draw = draw_objects if name.startswith('mmdet') else draw_mice
    cfg = load_config(name, options, draw(folder) | keys)
    apply_data(cfg)
    return cfg


def value_at(cfg, key):
    for part in key.split('.'):
        cfg = cfg[int(part)] if part.isdigit() else cfg.get(part)
    return cfg


@pytest.mark.parametrize(
    ('name', 'expected'),
    [
        (
            'mmdet::yolox/yolox_s_8xb8-300e_coco.py',
            {
                'train_dataloader.dataset.type': 'MultiImageMixDataset',
                'train_dataloader.dataset.pipeline.0.type': 'Mosaic',
                'train_dataloader.dataset.dataset.type': 'mmbatch.Sources',
                'train_dataloader.dataset.dataset.pipeline.1.type': 'LoadAnnotations',
                'train_dataloader.dataset.dataset.filter_cfg.filter_empty_gt': False,
                'test_dataloader.dataset.metainfo.classes': ['red', 'green', 'blue'],
            },
        ),
        (
            'mmdet::mask2former/mask2former_r50_8xb2-lsj-50e_coco.py',
            {
                'model.panoptic_fusion_head.num_things_classes': 3,
                'model.panoptic_head.loss_cls.class_weight': [1.0, 1.0, 1.0, 0.1],
                'val_evaluator.metric': ['bbox', 'segm'],
            },
        ),
        (
            'mmdet::htc/htc_r50_fpn_1x_coco.py',
            {'model.roi_head.mask_head.2.num_classes': 3, 'model.roi_head.semantic_head': None},
        ),
        (
            f'{BODY}/rtmpose/coco/rtmpose-t_8xb256-420e_aic-coco-256x192.py',
            {'model.head.out_channels': 5, 'model.test_cfg.output_keypoint_indices': None},
        ),
        (
            f'{HEATMAPS}/td-hm_hrnet-w32_udp-regress-8xb64-210e_coco-256x192.py',
            {'model.head.out_channels': 15, 'val_dataloader.dataset.bbox_file': None},
        ),
        (
            f'{HEATMAPS}/td-hm_cpm_8xb64-210e_coco-256x192.py',
            {'model.backbone.out_channels': 5, 'model.head.in_channels': 5},
        ),
        (
            'mmpose::face_2d_keypoint/rtmpose/wflw/rtmpose-m_8xb64-60e_wflw-256x256.py',
            {
                'default_hooks.checkpoint.save_best': 'coco/AP',
                'default_hooks.checkpoint.rule': 'greater',
            },
        ),
        (
            'mmbatch::pose/rtmo-s_mixed.py',
            {
                'train_dataloader.sampler.source_ratio': None,
                'train_dataloader.sampler.epoch_size': None,
                'train_dataloader.dataset.pipeline.0.type': 'LoadImage',
                'custom_hooks.0.new_train_dataset.type': 'mmbatch.Sources',
                'val_evaluator.score_mode': 'bbox',
            },
        ),
    ],
)
def test_all_that_depends_on_the_data_is_set_and_a_saved_config_needs_no_change(
    name, expected, tmp_path
):
    cfg = adapted(name, tmp_path)
    assert {key: value_at(cfg, key) for key in expected} == expected
    loaders = str([cfg.train_dataloader, cfg.val_dataloader, cfg.get('custom_hooks')])
    assert 'KeypointConverter' not in loaders and 'ann_file' not in loaders
    cfg.dump(tmp_path / 'saved.py')
    assert apply_data(load_config(tmp_path / 'saved.py')).notes == []


@pytest.mark.parametrize(
    ('name', 'options', 'words'),
    [
        ('mmdet::rpn/rpn_r50_fpn_1x_coco.py', {}, 'the model RPN'),
        ('mmdet::fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py', {}, 'proposal_file'),
        ('mmdet::panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py', {}, 'CocoPanopticDataset'),
        ('mmdet::ld/ld_r18-gflv1-r101_fpn_1x_coco.py', {}, 'model.teacher_config'),
        (f'{BODY}/dekr/coco/dekr_hrnet-w32_8xb10-140e_coco-512x512.py', {}, 'DEKRHead'),
        (RETINANET, {'model.bbox_head.loss_cls.class_weight': [*range(80)]}, 'class_weight'),
        (RETINANET, {'train_dataloader.sampler.type': 'MySampler'}, 'MySampler'),
    ],
)
def test_what_cant_be_adapted_is_refused_by_name(name, options, words, tmp_path):
    with pytest.raises(InputError, match=f"--data can't adapt .*{words}"):
        adapted(name, tmp_path, options, balance=0.5)


def test_a_checkpoint_of_a_skeleton_without_links_can_be_read(tmp_path):
    known = {'keypoint_id2name': {0: 'tip'}, 'skeleton_link_colors': np.array([], np.uint8)}
    torch.save({'meta': {'dataset_meta': known}}, file := tmp_path / 'epoch_1.pth')
    assert read_names(str(file)).keypoints == ['tip']


def test_the_options_of_the_sampler_outlast_a_save_but_not_other_data(tmp_path):
    options = {'train_dataloader.sampler.source_ratio': [3, 1]}
    adapted(RETINANET, tmp_path, options).dump(saved := tmp_path / 'saved.py')
    apply_data(same := load_config(saved))
    assert same.train_dataloader.sampler.source_ratio == [3, 1]
    apply_data(moved := load_config(saved, data=draw_objects(tmp_path / 'moved')))
    assert moved.train_dataloader.sampler.source_ratio == [3, 1]
    data = {'sources': {'a': draw_source(tmp_path / 'a', ['red'])}}
    apply_data(other := load_config(saved, {'train_dataloader.sampler.epoch_size': 6}, data))
    assert 'source_ratio' not in other.train_dataloader.sampler
    assert other.train_dataloader.sampler.epoch_size == 6
    assert other.model.bbox_head.num_classes == 1


def test_a_test_keeps_its_indices_and_names_the_options_that_its_evaluator_loses(tmp_path):
    options = {'test_dataloader.dataset.indices': 1, 'test_evaluator.iou_thrs': [0.5]}
    cfg = load_config(RETINANET, options, draw_objects(tmp_path))
    assert 'it has no iou_thrs' in apply_data(cfg, trains=False).notes[0]
    assert dataset_to_test(cfg)['indices'] == 1


@pytest.mark.parametrize(
    ('trained', 'keys', 'expected'),
    [
        (['Blue', 'red', 'green'], {}, ['blue', 'red', 'green']),
        (['blue', 'red', 'cat'], {}, ['red', 'green', 'blue']),
        (['blue', 'red', 'green'], {'classes': ['green', 'red', 'blue']}, ['green', 'red', 'blue']),
    ],
)
def test_fine_tuning_on_the_same_classes_keeps_their_order(trained, keys, expected, tmp_path):
    torch.save({'meta': {'dataset_meta': {'classes': trained}}}, file := tmp_path / 'old.pth')
    cfg = adapted(RETINANET, tmp_path, {'load_from': str(file)}, **keys)
    assert cfg.train_dataloader.dataset.classes == expected


def test_a_flip_test_needs_flip_pairs_which_a_checkpoint_may_bring(tmp_path):
    name = f'{HEATMAPS}/td-hm_res50_8xb64-210e_coco-256x192.py'
    data = {'sources': {'lab': draw_source(tmp_path / 'a', ['red'], 1, ['nose', 'tail'])}}
    apply_data(cfg := load_config(name, data=data))
    assert not cfg.model.test_cfg.flip_test
    skeleton = {'flip_pairs': [['nose', 'tail']], 'sigmas': [0.1, 0.2]}
    apply_data(cfg := load_config(name, data=data | skeleton))
    torch.save({'meta': {'cfg': cfg.pretty_text}}, file := tmp_path / 'epoch_1.pth')
    cfg = load_config(name, data=data | {'keypoints': ['tail', 'nose']})
    apply_data(cfg, str(file), trains=False)
    known = Sources(cfg.mmbatch_data.content, keypoints=cfg.mmbatch_data.keypoints).metainfo
    assert cfg.model.test_cfg.flip_test and known['flip_indices'] == [1, 0]
    assert known['sigmas'].tolist() == pytest.approx([0.1, 0.2])


def test_only_yolox_pose_finds_several_classes_and_only_if_all_sources_label_them(tmp_path):
    sources = {name: draw_source(tmp_path / name, [name], 1, ['nose']) for name in ('red', 'blue')}
    rtmo = f'{BODY}/rtmo/coco/rtmo-s_8xb32-600e_coco-640x640.py'
    yolox = f'{BODY}/yoloxpose/coco/yoloxpose_s_8xb32-300e_coco-640.py'
    for name, words in [(rtmo, 'only one class'), (yolox, "'red' doesn't label 'blue'")]:
        with pytest.raises(InputError, match=words):
            apply_data(load_config(name, data={'sources': sources}))
    complete = {name: source | {'annotates': 'all'} for name, source in sources.items()}
    apply_data(cfg := load_config(yolox, data={'sources': complete}))
    assert cfg.model.head.num_classes == cfg.model.head.head_module_cfg.num_classes == 2


def test_a_saved_config_keeps_the_order_of_the_sources_and_any_name(tmp_path):
    names = ['zoo', "it's", 'class', 'Ångström']
    source = draw_source(tmp_path / 'a', ['red']) | {'rename': {'red': 'import "x"'}}
    cfg = load_config(RETINANET, data={'sources': dict.fromkeys(names, source)})
    apply_data(cfg)
    cfg.dump(tmp_path / 'saved.py')
    saved = load_config(tmp_path / 'saved.py')
    assert [source['name'] for source in summarise(saved)['sources']] == names
    assert saved.mmbatch_data.classes == ['import "x"']


@pytest.mark.parametrize(
    'meta',
    [
        {'dataset_meta': {'classes': ('blue', 'cat', 'green', 'red')}},
        {'dataset_meta': {'CLASSES': ('blue', 'cat', 'green', 'red')}},
        {'CLASSES': ('blue', 'cat', 'green', 'red')},
    ],
)
def test_a_hosts_checkpoint_gives_its_classes_to_a_test(meta, tmp_path):
    torch.save({'meta': meta}, file := tmp_path / 'theirs.pth')
    cfg = load_config(RETINANET, {'load_from': str(file)}, draw_objects(tmp_path))
    apply_data(cfg, trains=False)
    assert cfg.mmbatch_data.classes == ['blue', 'cat', 'green', 'red']
    assert cfg.model.bbox_head.num_classes == 4


def test_a_saved_config_outlives_the_checkpoint_that_it_resumed(tmp_path):
    cfg = adapted(RETINANET, tmp_path, {'resume': True, 'load_from': 'gone/epoch_3.pth'})
    assert cfg.mmbatch_data.classes == ['red', 'green', 'blue']


def test_a_checkpoint_without_names_is_not_matched_by_guessing(tmp_path):
    torch.save({'state_dict': {}}, file := tmp_path / 'bare.pth')
    data = draw_objects(tmp_path)
    with pytest.raises(InputError, match="doesn't name its classes"):
        apply_data(load_config(RETINANET, data=data), str(file), trains=False)
    cfg = load_config(RETINANET, data=data | {'classes': ['green', 'blue', 'red']})
    apply_data(cfg, str(file), trains=False)
    assert cfg.mmbatch_data.classes == ['green', 'blue', 'red']


def test_a_config_saved_in_version_1_still_gives_its_sources_and_names(tmp_path):
    draw_mice(tmp_path)
    text = (ROOT / 'tests/engine/stored/data-v1.txt').read_text('utf-8')
    (saved := tmp_path / 'saved.py').write_text(text.replace('/mice', tmp_path.as_posix()))
    summary = summarise(load_config(saved))
    assert [source['name'] for source in summary['sources']] == ['lab', 'field']
    torch.save({'meta': {'cfg': text}}, file := tmp_path / 'epoch_1.pth')
    assert read_names(str(file)).keypoints == ['nose', 'left_ear', 'right_ear', 'belly', 'tail']
    with pytest.raises(InputError, match='newer mmbatch'):
        apply_data(load_config(saved, {'mmbatch_data.version': 2}))


def test_check_needs_no_config(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('data.yaml').write_text(json.dumps(draw_objects(tmp_path)))
    Path('field/1.png').unlink()
    for config in ([], [RETINANET]):
        assert main(['check', *config, '--data', 'data.yaml', '--json']) == 1
        findings = json.loads(capsys.readouterr().out)['findings']
        assert {f['source'] for f in findings if f['kind'] == 'missing_file'} == {'field'}
    assert main(['check']) == 1
    assert 'Give a config, --data' in capsys.readouterr().err


def test_the_manuals_data_files_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / 'docs/own-data.md').read_text('utf-8')
    objects, mice = re.findall(r'```yaml\n(.*?)```', page, re.DOTALL)
    for folder, draw, text, name in [
        (tmp_path / 'objects', draw_objects, objects, RETINANET),
        (tmp_path / 'mice', draw_mice, mice, f'{HEATMAPS}/td-hm_res50_8xb64-210e_coco-256x192.py'),
    ]:
        for source in draw(folder)['sources'].values():
            for split in ('train', 'val'):
                Path(source[split]).with_name(f'{split}.json').symlink_to(source[split])
        (folder / 'data.yaml').write_text(text)
        summary = summarise(load_config(name, data=folder / 'data.yaml'))
        assert [source['name'] for source in summary['sources']] == ['lab', 'field']
