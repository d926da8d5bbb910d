"""What ``inspect`` shows of a data file's sources."""

import cv2
import pytest
from mmengine.config import Config

from mmbatch import compat
from mmbatch.report.display.tables import print_summary
from mmbatch.report.step import batches_at
from mmbatch.report.summary import summarise
from tests.datasets.sources.drawn import coco, pictures, rtmdet_pipeline


@pytest.fixture
def cfg(tmp_path):
    compat.apply()
    pytest.importorskip('mmdet.datasets')
    sources = {}
    for number, name in enumerate(('cat', '[bold]dog')):
        folder = tmp_path / f'source{number}'
        sources[folder.name] = dict(train=coco(folder, [[name]] * 3), share=1 + number)
        pictures(folder, 3, first_grey=10 + 3 * number)
    dataset = dict(type='mmbatch.Sources', data=dict(sources=sources), pipeline=rtmdet_pipeline())
    loader = dict(dataset=dataset, batch_size=8, sampler=dict(type='mmbatch.MultiSourceSampler'))
    run = dict(train_cfg=dict(by_epoch=True, max_epochs=3), randomness=dict(seed=0))
    model = dict(data_preprocessor=dict(type='DetDataPreprocessor'))
    return Config(dict(train_dataloader=loader, default_scope='mmdet', model=model, **run))


def test_the_summary_has_the_table_of_classes(cfg, capsys):
    print_summary(summary := summarise(cfg))
    assert summary['name_tables'][0]['rows'][1:] == [['cat', '3', '-'], ['[bold]dog', '-', '3']]
    assert '[bold]dog - 3' in ' '.join(capsys.readouterr().out.split())


def test_a_sampler_that_ignores_the_shares_is_refused(cfg):
    cfg.train_dataloader.sampler = dict(type='DefaultSampler')
    with pytest.raises(ValueError, match="DefaultSampler doesn't follow the data file's share"):
        summarise(cfg)


def test_each_sample_of_a_step_lists_the_files_of_its_own_mosaic(cfg):
    cfg.train_dataloader.dataset.pipeline[2].center_ratio_range = (1, 1)
    (batch,) = batches_at(cfg, 2)
    for image, files, index in zip(
        batch.arguments['inputs'], batch.files, batch.indices, strict=True
    ):
        assert files[0] == batch.dataset.get_data_info(index)['img_path']
        greys = {int(cv2.imread(file)[0, 0, 0]) for file in files}
        assert greys == set(image.unique().tolist()) - {0, 114}
