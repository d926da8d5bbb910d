"""mmdet's CocoMetric on files as vendors write them. The model finds every object exactly."""

import copy
import json
from pathlib import Path

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import InstanceData

import tests.harness.oracles  # noqa: F401
from mmbatch.engine.launcher import evaluate
from mmbatch.errors import InputError
from mmbatch.evaluation import host_metrics
from tests.evaluation.test_by_source import config, detection, named, pose


@MODELS.register_module(force=True)
class PerfectDetector(BaseModel):
    """With ``num_classes``, it also sees an object of the last class, with a low score."""

    def __init__(self, num_classes=None):
        super().__init__()
        self.weight, self.num_classes = torch.nn.Parameter(torch.zeros(1)), num_classes

    def forward(self, inputs, data_samples, mode):
        for sample in data_samples:
            boxes, labels = sample.gt_instances.bboxes.tensor, sample.gt_instances.labels
            scores = torch.ones(len(boxes))
            if self.num_classes:
                boxes = torch.cat([boxes, torch.tensor([[0.0, 0, 3, 3]])])
                labels = torch.tensor([*labels, self.num_classes - 1])
                scores = torch.tensor([*scores, 0.1])
            sample.pred_instances = InstanceData(bboxes=boxes, scores=scores, labels=labels)
        return data_samples


def perfect(folder, sources, evaluator=None, **model):
    cfg = config(folder, 'mmdet', dict(type='ConcatDataset'), sources, evaluator)
    cfg.model = dict(type='PerfectDetector', **model)
    return evaluate(cfg)


def edit(source, change):
    path = Path(source['data_root'], source['ann_file'])
    coco = json.loads(path.read_text())
    change(coco)
    path.write_text(json.dumps(coco))


def test_an_object_whose_id_is_0_is_matched(tmp_path, real_data):
    _, (source, _), _, main = detection(tmp_path)
    path = real_data / 'chess/valid/_annotations.coco.json'
    coco = json.loads(path.read_text())
    assert coco['annotations'][0]['id'] == 0
    source.update(data_root=str(path.parent), ann_file=path.name, data_prefix=dict(img=''))
    source['metainfo'] = dict(classes=[category['name'] for category in coco['categories']])
    assert perfect(tmp_path, [source])[main] == 1


def test_each_of_several_sources_may_number_its_annotations_from_0(tmp_path):
    _, sources, _, main = detection(tmp_path)
    for source in sources:
        edit(source, lambda coco: coco['annotations'][0].update(id=0))
    metrics = perfect(tmp_path, named(sources))
    assert [metrics[name + main] for name in ('', 'daytime/', 'night/')] == [1, 1, 1]


@pytest.mark.parametrize('count', [1, 2])
def test_a_source_that_lists_fewer_classes_than_the_model_is_scored(tmp_path, count):
    _, sources, _, main = detection(tmp_path)
    edit(sources[0], lambda coco: coco['categories'].pop())
    evaluator = dict(type='CocoMetric', ann_file=str(tmp_path / 'red.json'), classwise=True)
    metrics = perfect(tmp_path, named(sources)[:count], evaluator, num_classes=2)
    assert metrics[main] == metrics['coco/red_precision'] == 1
    assert count == 1 or metrics[f'daytime/{main}'] == metrics[f'night/{main}'] == 1


@pytest.mark.parametrize('count', [1, 2])
def test_a_metric_with_no_file_is_given_the_datasets_labels(tmp_path, count):
    _, sources, _, main = detection(tmp_path)
    metrics = perfect(tmp_path, named(sources)[:count], dict(type='CocoMetric'))
    assert metrics[main] == 1 and (count == 1 or metrics[f'night/{main}'] == 1)


def test_a_joined_file_is_kept_only_if_it_has_each_sources_images_under_their_ids(tmp_path):
    _, sources, _, main = detection(tmp_path)
    files = [tmp_path / source['ann_file'] for source in sources]
    red, blue = (json.loads(file.read_text()) for file in files)
    for image, label in zip(blue['images'], blue['annotations'], strict=True):
        label['id'] = label['image_id'] = image['id'] = image['id'] + 100
    renumbered = json.dumps(blue)
    for folder, coco in (('red', red), ('blue', blue)):
        for image in coco['images']:
            image['file_name'] = f'{folder}/{image["file_name"]}'
    joined = red | {part: red[part] + blue[part] for part in ('images', 'annotations')}
    (tmp_path / 'all.json').write_text(json.dumps(joined))
    evaluator = dict(type='CocoMetric', ann_file=str(tmp_path / 'all.json'))
    with pytest.raises(InputError, match="doesn't have .*blue/0.png as image 0"):
        perfect(tmp_path, sources, evaluator)
    files[1].write_text(renumbered)
    assert perfect(tmp_path, sources, evaluator)[main] == 1


def test_a_voc_source_beside_coco_ones_is_refused_by_name(tmp_path, real_data):
    _, (source, _), _, _ = detection(tmp_path)
    (tmp_path / 'VOC2007').symlink_to(real_data / 'blood-cells')
    listed = next((tmp_path / 'VOC2007/ImageSets/Main').iterdir())
    voc = dict(type='VOCDataset', ann_file=str(listed), pipeline=source['pipeline'])
    voc.update(data_prefix=dict(sub_data_root=str(tmp_path / 'VOC2007')), test_mode=True)
    joiner = dict(type='ConcatDataset', ignore_keys=['classes', 'palette', 'dataset_type'])
    with pytest.raises(InputError, match=f"can't read .*{listed.name}.*VOCDataset"):
        evaluate(config(tmp_path, 'mmdet', joiner, [source, voc]))


def test_an_mpii_source_beside_coco_ones_is_refused_by_name(tmp_path):
    scope, (source, other), joiner, _ = pose(tmp_path)
    person = dict(image='0.jpg', center=[9, 9], scale=1, joints=[[5, 5]] * 16, joints_vis=[1] * 16)
    (tmp_path / 'mpii.json').write_text(json.dumps([person]))
    other.update(type='MpiiDataset', ann_file=str(tmp_path / 'mpii.json'))
    with pytest.raises(InputError, match="can't read .*mpii.json.*MpiiDataset"):
        evaluate(config(tmp_path, scope, joiner, [source, other]))


def test_other_ranks_parse_the_metrics_file_only_if_it_is_used(tmp_path, monkeypatch, capsys):
    _, (source, _), _, _ = detection(tmp_path)
    from mmdet.evaluation import CocoMetric

    host_metrics.parse_only_on_rank_0()
    file = Path(source['data_root'], source['ann_file'])
    wanted = CocoMetric(str(file))._coco_api
    assert 'loading annotations' in capsys.readouterr().out
    monkeypatch.setattr(host_metrics, 'is_main_process', lambda: False)
    metric, other = CocoMetric(str(file)), CocoMetric(str(file))
    file.unlink()
    assert 'loading annotations' not in capsys.readouterr().out
    assert metric._coco_api.get_img_ids() == wanted.get_img_ids()
    assert type(metric._coco_api) is type(wanted)
    assert copy.deepcopy(other)._coco_api.dataset == wanted.dataset
