from importlib.util import find_spec

import cv2
import pytest

from mmbatch.cli.main import main
from mmbatch.demo.stick_figures import draw_sets


@pytest.mark.skipif(find_spec('mmpose') is None, reason='needs mmpose')
def test_the_demo_reports_what_the_model_received_and_draws_its_predictions(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    sets = {'day': (20, 0.0), 'night': (3, 1.0), 'unseen_day': (6, 0), 'unseen_night': (6, 1)}
    draw_sets(tmp_path / 'data/stick-figures', sets)
    short = ['train_cfg.max_epochs=1', 'train_dataloader.sampler.epoch_size=24']
    short += ['param_scheduler=None', 'model.test_cfg.score_thr=0.0', 'model.test_cfg.nms_pre=3']
    config = 'mmbatch::demo/yoloxpose_stick_figures.py'
    assert main(['train', config, '--work-dir', 'run', '--cfg-options', *short]) == 0
    report = ' '.join(capsys.readouterr().out.partition('The model received')[2].split())
    assert report.startswith('18 images from day 75.0% 6 images from night 25.0%')
    assert 'COCO AP on unseen images: 0.' in report
    assert 'on those of day 0.' in report and 'on those of night 0.' in report
    assert cv2.imread('run/predictions.png').shape == (384, 1152, 3)
