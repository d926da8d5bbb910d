"""Sources have 5 and 4 samples, so two ranks must pad, and their files share every id."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from mmengine import MessageHub
from mmengine.config import Config

from mmbatch import compat
from mmbatch.demo.shapes import draw_shapes
from mmbatch.demo.stick_figures import draw_sets
from mmbatch.engine.launcher import evaluate, load_config
from mmbatch.evaluation.accuracy import Accuracy
from tests.harness.configs import write_config
from tests.harness.in_process import train
from tests.harness.masks import draw_masks
from tests.harness.processes import finish
from tests.harness.token_runs import write_token_run
from tests.hosts.recipes import draw_blocks

COUNTS = {'daytime': 5, 'night': 4}
COCO = dict(from_file='configs/_base_/datasets/coco.py')


def pose(folder):
    draw_sets(folder, {name: (count, 0) for name, count in COUNTS.items()})
    sources = [
        dict(
            type='CocoDataset',
            ann_file=str(folder / f'{name}.json'),
            data_prefix=dict(img=str(folder / name)),
            serialize_data=False,
            test_mode=True,
        )
        for name in COUNTS
    ]
    steps = [dict(type='LoadImage'), dict(type='PackPoseInputs')]
    return 'mmpose', sources, dict(type='CombinedDataset', metainfo=COCO, pipeline=steps), 'coco/AP'


def detection(folder):
    steps = [dict(type=name) for name in ('LoadImageFromFile', 'LoadAnnotations', 'PackDetInputs')]
    sources = draw_blocks(folder, COUNTS.values(), steps)['datasets']
    return 'mmdet', sources, dict(type='ConcatDataset'), 'coco/bbox_mAP'


def segmentation(folder):
    sources = [draw_masks(folder / name, count) for name, count in COUNTS.items()]
    return 'mmseg', sources, dict(type='ConcatDataset'), 'mIoU'


def classification(folder):
    steps = [dict(type='mmbatch.LoadImage'), dict(type='mmbatch.PackClsInputs')]
    draw_shapes(folder / 'all', 'day', 18)
    common = dict(type='mmbatch.ImageFolder', data_root=str(folder / 'all'), pipeline=steps)
    sources = [dict(indices=indices, **common) for indices in ([0, 3, 6, 9, 12], [1, 4, 7, 10])]
    return 'mmengine', sources, dict(type='ConcatDataset'), 'accuracy/top1'


def metric_for(scope, source):
    if scope in ('mmpose', 'mmdet'):
        file = '/'.join(filter(None, [source.get('data_root'), source['ann_file']]))
        return dict(type='CocoMetric', ann_file=file)
    return dict(type='IoUMetric' if scope == 'mmseg' else 'mmbatch.Accuracy')


def config(folder, scope, joiner, sources, evaluator=None):
    if not find_spec(scope):
        pytest.skip(f'needs {scope}')
    compat.apply()
    torch.save({'state_dict': {'weight': torch.ones(1)}}, folder / 'weights.pth')
    loader = dict(batch_size=2, sampler=dict(type='DefaultSampler', shuffle=False))
    values = dict(
        custom_imports=dict(imports=['tests.harness.oracles']),
        default_scope=scope,
        model=dict(type='Oracle'),
        load_from=str(folder / 'weights.pth'),
        work_dir=str(folder / 'work'),
        test_cfg={},
        test_dataloader=dict(dataset=dict(datasets=sources, **joiner), **loader),
        test_evaluator=evaluator or metric_for(scope, sources[0]),
    )
    return Config(values, format_python_code=False)


def named(sources):
    return [dict(source, source_name=name) for name, source in zip(COUNTS, sources, strict=True)]


def of_source(metrics, name):
    own = (key for key in metrics if key.startswith(f'{name}/'))
    return {key.removeprefix(f'{name}/'): metrics[key] for key in own}


@pytest.fixture(autouse=True)
def oracles():
    import tests.harness.oracles  # noqa: F401


@pytest.mark.parametrize('task', [pose, detection, segmentation, classification])
def test_each_sources_metrics_are_those_of_a_run_on_it_alone_on_one_rank_and_two(tmp_path, task):
    scope, sources, joiner, main = task(tmp_path)
    cfg = config(tmp_path, scope, joiner, named(sources))
    path, out = write_config(cfg, tmp_path), tmp_path / 'two.json'
    on_one = evaluate(cfg)
    assert not next(iter(on_one)).startswith(tuple(COUNTS))
    finish('test', path, tmp_path / 'two', '--out', out, ranks=2)
    on_two = json.loads(out.read_text())
    assert on_two == pytest.approx(on_one)
    for name, source in zip(COUNTS, sources, strict=True):
        alone = evaluate(config(tmp_path, scope, joiner, [source]))
        assert of_source(on_one, name) == of_source(on_two, name) == alone
    assert 0 < on_one[f'daytime/{main}'] != on_one[f'night/{main}']


def test_the_overall_ap_is_that_of_one_file_with_all_annotations(tmp_path):
    scope, sources, joiner, _ = pose(tmp_path)
    together = evaluate(config(tmp_path, scope, joiner, sources, dict(type='CocoMetric')))
    day, night = (json.loads((tmp_path / f'{name}.json').read_text()) for name in COUNTS)
    for name, coco, offset in (('daytime', day, 0), ('night', night, 100)):
        for image, each in zip(coco['images'], coco['annotations'], strict=True):
            image.update(id=image['id'] + offset, file_name=f'{name}/{image["file_name"]}')
            each.update(id=each['id'] + offset, image_id=image['id'])
    parts = {part: day[part] + night[part] for part in ('images', 'annotations')}
    (tmp_path / 'all.json').write_text(json.dumps(day | parts))
    whole = dict(
        sources[0], ann_file=str(tmp_path / 'all.json'), data_prefix=dict(img=str(tmp_path))
    )
    expected = evaluate(config(tmp_path, scope, joiner, [whole]))
    assert {key: together[key] for key in expected} == expected
    assert 0 < together['source_1/coco/AP'] < 1


def test_a_source_with_its_keypoints_in_another_order_is_scored_on_the_models(tmp_path):
    scope, sources, joiner, _ = pose(tmp_path)
    expected = evaluate(config(tmp_path, scope, joiner, sources))
    coco = json.loads((tmp_path / 'night.json').read_text())
    for each in coco['annotations']:
        each['keypoints'] = each['keypoints'][3:] + each['keypoints'][:3]
    names = coco['categories'][0]['keypoints']
    names.append(names.pop(0))
    (tmp_path / 'night.json').write_text(json.dumps(coco))
    mapping = [(k, (k + 1) % 17) for k in range(17)]
    sources[1]['pipeline'] = [dict(type='KeypointConverter', num_keypoints=17, mapping=mapping)]
    assert evaluate(config(tmp_path, scope, joiner, sources)) == expected


def test_mmposes_evaluator_of_several_datasets_takes_two_of_one_format(tmp_path):
    scope, sources, joiner, _ = pose(tmp_path)
    expected = evaluate(config(tmp_path, scope, joiner, named(sources)))
    metrics = [metric_for(scope, source) for source in sources]
    own = dict(type='MultiDatasetEvaluator', metrics=metrics, datasets=sources)
    found = evaluate(config(tmp_path, scope, joiner, named(sources), own))
    assert all(of_source(found, name) == of_source(expected, name) != {} for name in COUNTS)


def test_planned_scales_keep_the_sources_apart(tmp_path):
    scope, sources, joiner, _ = classification(tmp_path)
    expected = evaluate(config(tmp_path, scope, joiner, sources))
    sources[0]['pipeline'].insert(1, dict(type='mmbatch.CenterCrop', scale=32))
    cfg = config(tmp_path, scope, joiner, sources)
    planned = dict(type='mmbatch.MultiScaleSampler', scales=[32], is_training=False)
    cfg.test_dataloader.batch_sampler = planned
    assert evaluate(cfg) == expected and 'source_1/accuracy/top1' in expected


def test_each_validation_logs_its_own_figures_though_the_name_holds_time(tmp_path, monkeypatch):
    def rising(metric, results):
        epoch = MessageHub.get_current_instance().get_info('epoch')
        return {key: value + epoch for key, value in compute(metric, results).items()}

    compute = Accuracy.compute_metrics
    monkeypatch.setattr(Accuracy, 'compute_metrics', rising)
    cfg = load_config(write_token_run(tmp_path), {'randomness.seed': 0})
    cfg.val_dataloader.dataset = dict(
        type='ConcatDataset', datasets=named([cfg.val_dataloader.dataset] * 2)
    )
    cfg.train_cfg.max_epochs, cfg.default_hooks.checkpoint.save_best = 3, 'daytime/accuracy/top5'
    runner = train(cfg, launched=True)
    lines = Path(runner.log_dir, 'vis_data', 'scalars.json').read_text().splitlines()
    logged = [line for line in map(json.loads, lines) if 'accuracy/top5' in line]
    figures = [
        [line[f'{name}/accuracy/top{k}'] for line in logged for k in (1, 5)] for name in COUNTS
    ]
    assert figures[0] == figures[1] and len(set(figures[0])) > 2
    assert list(Path(cfg.work_dir).glob('best_daytime_accuracy_top5*'))


def test_a_source_whose_metric_fails_leaves_the_others_theirs(tmp_path, monkeypatch, capsys):
    scope, sources, joiner, main = classification(tmp_path)
    compute = Accuracy.compute_metrics
    monkeypatch.setattr(
        Accuracy, 'compute_metrics', lambda self, got: compute(self, got) if got[4] else {}
    )
    metrics = evaluate(config(tmp_path, scope, joiner, named(sources)))
    assert {main, f'daytime/{main}'} <= metrics.keys() and not of_source(metrics, 'night')
    assert 'The source night has no metrics this time: IndexError' in capsys.readouterr().out
