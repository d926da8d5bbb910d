import argparse
import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from PIL import Image

import mmbatch
from benchmarks.map_fidelity import MapFidelity
from mmbatch.cli.main import main
from mmbatch.engine.launcher import load_config, train
from mmbatch.engine.teacher import trained_teacher
from mmbatch.errors import InputError
from tests.harness.processes import finish
from tests.harness.token_runs import (
    colour_teacher,
    damage_map,
    label_folder,
    paint_blocks,
    stored_maps,
    write_image,
)
from tests.label_maps.test_label_map_files import VERSION_1

TEACHER = 'resnet18.a1_in1k'


def label(*arguments):
    return main(['label', *map(str, arguments), '--device', 'cpu'])


def files_of(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob('*') if p.is_file()}


def small_config(folder, *transforms):
    pipeline = [
        {'type': 'mmbatch.LoadImage'},
        *transforms,
        {'type': 'mmbatch.RandomResizedCrop', 'scale': (48, 32)},
        {'type': 'mmbatch.PackClsInputs'},
    ]
    dataset = {
        'type': 'mmbatch.ImageFolder',
        'data_root': str(folder / 'images'),
        'pipeline': pipeline,
    }
    settings = {
        'model': {
            'type': 'mmbatch.TokenLabelClassifier',
            'backbone': {'type': 'mmbatch.SmallCNN', 'widths': (8, 8)},
            'num_classes': 3,
        },
        'train_dataloader': {
            'batch_size': 4,
            'dataset': dataset,
            'sampler': {'type': 'DefaultSampler'},
        },
        'train_cfg': {'by_epoch': True, 'max_epochs': 1},
        'optim_wrapper': {'optimizer': {'type': 'SGD', 'lr': 0.1}},
        'work_dir': str(folder / f'work{len(transforms)}'),
    }
    path = folder / 'config.py'
    path.write_text(''.join(f'{name} = {value!r}\n' for name, value in settings.items()))
    return path


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    """Four images of three classes, and a teacher trained on them."""
    folder = tmp_path_factory.mktemp('trained')
    paint_blocks(folder / 'images', 4)
    train(load_config(str(small_config(folder))))
    return folder


@pytest.fixture
def label_args(trained, tmp_path):
    shutil.copytree(trained / 'images', tmp_path / 'images')
    return tmp_path / 'images', tmp_path / 'maps', '--teacher', trained / 'work0' / 'epoch_1.pth'


def test_four_images_and_a_three_class_teacher_label_load_and_train(label_args, tmp_path):
    assert label(*label_args) == 0
    manifest = json.loads((label_args[1] / 'manifest.json').read_text())
    assert manifest['classes'] == ['0red', '1green', '2blue']
    assert manifest['scale'] == [48, 32]
    assert stored_maps(*label_args[:2])['0red/3.png'].shape == (2, 3, 8, 12)
    config = small_config(tmp_path, {'type': 'mmbatch.LoadLabelMap', 'root': str(label_args[1])})
    runner = train(load_config(str(config)))
    assert 0 < runner.message_hub.get_scalar('train/loss_token').current() / 4**2 < 10


def test_unreadable_images_are_listed_and_the_rest_are_done(label_args, capsys):
    images, maps = label_args[:2]
    write_image(images / '0red' / "[b]é v1.2's $x.JPEG")
    Image.new('CMYK', (20, 9)).save(images / '0red' / 'cmyk.jpg')
    (images / '0red' / '[red]empty.jpg').touch()
    (images / '2blue' / 'text.png').write_text('no image')
    assert label(*label_args, '--workers', 1, '--batch-size', 3) == 1
    errors = capsys.readouterr().err
    assert '[red]empty.jpg' in errors and 'text.png' in errors
    assert len(mmbatch.ImageFolder(images, [mmbatch.LoadLabelMap(maps)])) == 8
    (images / '0red' / '[red]empty.jpg').unlink()
    (images / '2blue' / 'text.png').unlink()
    assert len(stored_maps(images, maps)) == 6


def test_a_second_run_makes_only_what_is_missing_and_shards_make_the_same(
    label_args, tmp_path, capsys
):
    label(*label_args, '--batch-size', 3)
    shared = (label_args[0], tmp_path / 'shared', *label_args[2:], '--batch-size', 3)
    label(*shared, '--shard', '1/2')
    assert 'Wrote 1 label maps' in capsys.readouterr().out
    label(*shared, '--shard', '0/2')
    np.testing.assert_equal(stored_maps(*shared[:2]), stored_maps(*label_args[:2]))
    write_image(label_args[0] / '0red/0.jpg')  # Beside 0.png.
    assert label(*label_args) == 0
    assert f'Wrote 1 label maps to {label_args[1]}; 4 were there' in capsys.readouterr().out
    assert len(stored_maps(*label_args[:2])) == 5


def test_a_damaged_file_of_maps_is_made_again(label_args, capsys):
    label(*label_args)
    before, part = stored_maps(*label_args[:2]), damage_map(label_args[1])
    assert label(*label_args) == 0
    assert f'Removed the damaged {part}' in capsys.readouterr().out
    np.testing.assert_equal(stored_maps(*label_args[:2]), before)


def test_a_folder_of_format_1_is_labelled_again_and_keeps_its_files(label_args, capsys):
    shutil.copytree(VERSION_1 / 'maps', label_args[1])
    assert label(*label_args) == 1
    assert files_of(label_args[1]) == files_of(VERSION_1 / 'maps')
    manifest = json.loads((label_args[1] / 'manifest.json').read_text())
    manifest['weights_sha256'] = trained_teacher(str(label_args[3])).fingerprint()
    (label_args[1] / 'manifest.json').write_text(json.dumps(manifest))
    assert label(*label_args) == 0
    assert 'has format 1' in capsys.readouterr().out
    assert len(stored_maps(*label_args[:2])) == 4 and len(list(label_args[1].rglob('*.pt'))) == 3
    assert manifest.items() <= json.loads((label_args[1] / 'manifest-v1.json').read_text()).items()


def test_the_error_for_a_missing_map_gives_the_command_that_makes_it(label_args):
    label(*label_args, '--batch-size', 1, '--shard', '0/2')
    with pytest.raises(InputError, match=f'`mmbatch label {label_args[0]} {label_args[1]}`'):
        mmbatch.ImageFolder(label_args[0], [mmbatch.LoadLabelMap(label_args[1])])


def test_a_teacher_that_knows_nothing_is_called_weak_before_the_labelling(label_args, capsys):
    label(*label_args, '--size', 16)
    assert 'too weak' in capsys.readouterr().out.partition('The size is 16x16')[0]


def test_a_subset_keeps_the_teachers_logits_of_its_classes_in_its_order(
    label_args, tmp_path, capsys
):
    (subset := tmp_path / 'subset.txt').write_text('2blue\n0red\n')
    label(*label_args)
    assert label(label_args[0], tmp_path / 'two', *label_args[2:], '--subset', subset) == 0
    assert mmbatch.LoadLabelMap(tmp_path / 'two').manifest.classes == ['2blue', '0red']
    three, two = (
        stored_maps(label_args[0], tmp_path / name)['0red/0.png'][0] for name in ('maps', 'two')
    )
    np.testing.assert_allclose(two[0] - two[1], three[2] - three[0], atol=0.002)
    assert label(*label_args, '--subset', subset) == 1
    assert 'with classes' in capsys.readouterr().err
    subset.write_text('0red\npink\n')
    assert label(*label_args, '--subset', subset) == 1
    assert "'pink', which is no class" in capsys.readouterr().err


def test_a_folder_is_never_finished_by_another_teacher(label_args, tmp_path, capsys):
    label_folder(colour_teacher(), label_args[0], label_args[1])
    write_image(label_args[0] / '0red/new.png')
    before = files_of(label_args[1])
    assert label(*label_args) == 1
    assert 'started by the teacher colours' in capsys.readouterr().err
    assert files_of(label_args[1]) == before
    (label_args[1] / 'manifest.json').unlink()
    assert label(*label_args) == 1
    assert 'teacher is unknown' in capsys.readouterr().err


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (['--teacher', 'gone.pth'], 'gone.pth does not exist'),
        (['--teacher', __file__], "Can't read the checkpoint"),
        (['--teacher', 'resnet_18'], 'resnet_18'),
        (['--teacher', Path(__file__).parent], 'is a folder'),
        (['--teacher', 'no/such'], 'no/such'),
        (['--size', '0'], '--size'),
        (['--shard', '2/2'], '--shard'),
        (['--weights', 'a.pth'], '--weights goes with'),
    ],
)
def test_a_mistake_gives_a_short_message(label_args, capsys, options, message):
    assert label(*label_args, *options) == 1
    assert message in capsys.readouterr().err
    assert not label_args[1].exists()


def test_a_checkpoints_config_is_read_and_never_run(label_args, trained, tmp_path, capsys):
    from mmbatch.engine.checkpoint.reading import read_checkpoint

    stored = read_checkpoint(str(label_args[3]))
    mark = tmp_path / 'ran'
    for text in (
        f'open({str(mark)!r}, "w")',
        'model = dict(type="mmbatch.TokenLabelClassifier", num_classes=3, '
        f'backbone=dict(type="os.makedirs", name={str(mark)!r}))',
    ):
        torch.save({'state_dict': stored['state_dict'], 'meta': {'cfg': text}}, tmp_path / 'a.pth')
        assert label(*label_args[:3], tmp_path / 'a.pth') == 1
        assert '--config' in capsys.readouterr().err
        assert not mark.exists()
    assert label(*label_args[:3], tmp_path / 'a.pth', '--config', trained / 'config.py') == 0


def test_a_timm_model_takes_the_users_weights_and_classes(label_args, tmp_path):
    net = pytest.importorskip('timm').create_model('test_resnet', num_classes=3)
    torch.save({'state_dict': net.state_dict(), 'args': argparse.Namespace()}, tmp_path / 'a.pth')
    options = ['--weights', tmp_path / 'a.pth', '--classes', label_args[0], '--size', 64]
    assert label(*label_args[:3], 'test_resnet', *options) == 0
    manifest = mmbatch.LoadLabelMap(label_args[1]).manifest
    assert (manifest.classes, manifest.map_shape) == (['0red', '1green', '2blue'], [2, 3, 2, 2])


def test_bare_weights_need_their_classes_where_timm_would_order_them_otherwise(label_args, capsys):
    net = pytest.importorskip('timm').create_model('test_resnet', num_classes=3)
    torch.save(net.state_dict(), weights := label_args[0].parent / 'a.pth')
    (label_args[0] / '1green').rename(label_args[0] / '10green')
    assert label(*label_args[:3], 'test_resnet', '--weights', weights) == 1
    assert "Class 1 is '2blue' if the weights were trained by timm" in capsys.readouterr().err


@pytest.fixture(scope='module')
def photos(real_data, tmp_path_factory):
    """The ImageNet samples, and their maps from a published teacher."""
    pytest.importorskip('timm')
    images, maps = real_data / 'imagenet-samples', tmp_path_factory.mktemp('photos')
    with (
        contextlib.redirect_stderr(io.StringIO()) as errors,
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        status = label(images, maps, '--teacher', TEACHER)
    if "timm can't make" in errors.getvalue():
        pytest.skip(f'{TEACHER} could not be downloaded')
    assert status == 0, errors.getvalue()
    return images, maps, printed.getvalue()


def test_the_chosen_size_is_finer_than_the_teachers_own_and_its_maps_are_reported(photos):
    assert 'The size is 288x288 pixels, for maps of 9x9 cells' in photos[2]
    report = photos[2].splitlines()[-1]
    top, true_class, correct = map(float, re.findall(r'\d[\d.]*\d', report))
    assert report.startswith('In the new maps') and top >= true_class > 0.6 and correct > 70


def test_the_maps_keep_the_teachers_predictions_in_few_bytes(photos, tmp_path):
    found = MapFidelity(photos[0], photos[1], TEACHER, tmp_path, every=3)
    ours, old = found.distances(found.ours), found.distances(found.top5)
    assert max(ours['whole image'], ours['random crop']) <= 0.15
    assert all(ours[view] <= old[view] for view in old)
    assert found.our_bytes <= 2 * found.top5_bytes


def test_the_whole_image_target_is_the_teachers_prediction(photos):
    import timm

    net = timm.create_model(TEACHER, pretrained=True).eval()
    view = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    transforms = [mmbatch.LoadImage(), mmbatch.LoadLabelMap(photos[1]), mmbatch.PackClsInputs()]
    dataset = mmbatch.ImageFolder(photos[0], transforms, ann_file='labels.txt')
    samples = pseudo_collate([dataset[index] for index in range(len(dataset))])['data_samples']
    targets = mmbatch.TokenLabelMixup(0.0)(torch.zeros(120, 3, 1, 1), samples)[1].dense()
    with torch.no_grad():
        views = (view(Image.open(sample.img_path).convert('RGB'))[None] for sample in samples)
        predicted = torch.cat([net(one).argmax(1) for one in views])
    assert (targets[:, :, 1].argmax(1) == predicted).float().mean() >= 0.75


def test_killed_part_way_and_run_again_it_gives_the_same_maps(photos, tmp_path, capsys):
    arguments = [photos[0], tmp_path, '--teacher', TEACHER, '--size', 288]
    command = [sys.executable, '-m', 'mmbatch', 'label', *map(str, arguments), '--device', 'cpu']
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(tmp_path.glob('*.safetensors')):
            time.sleep(0.01)
        process.kill()
    assert label(*arguments) == 0
    assert 0 < int(re.search(r'Wrote (\d+)', capsys.readouterr().out)[1]) < 120
    np.testing.assert_equal(stored_maps(photos[0], tmp_path), stored_maps(*photos[:2]))


def test_a_timm_vit_learns_from_the_maps_through_tools_train(photos, tmp_path):
    (tmp_path / 'config.py').write_text(f"""
model = dict(type='mmbatch.TokenLabelClassifier', backbone='vit_tiny_patch16_224',
             timm_args=dict(depth=2, embed_dim=48, img_size=64))
train_dataloader = dict(
    batch_size=12, num_workers=1, collate_fn=dict(type='mmbatch.fast_collate'),
    sampler=dict(type='DefaultSampler'),
    batch_sampler=dict(type='mmbatch.MultiScaleSampler', scales=[64, (96, 48)], divided_factor=16),
    dataset=dict(type='mmbatch.ImageFolder', data_root={str(photos[0])!r}, ann_file='labels.txt',
                 pipeline=[dict(type='mmbatch.LoadImage'),
                           dict(type='mmbatch.LoadLabelMap', root={str(photos[1])!r}),
                           dict(type='mmbatch.RandomResizedCrop'), dict(type='mmbatch.RandomFlip'),
                           dict(type='mmbatch.RandAugment'), dict(type='mmbatch.PackClsInputs')]))
train_cfg = dict(by_epoch=True, max_epochs=16)
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.003))
randomness = dict(seed=0)
""")
    finish('train', tmp_path / 'config.py', tmp_path / 'run')
    log = next(tmp_path.rglob('scalars.json')).read_text().splitlines()
    first, *_, last = map(json.loads, log)
    assert last['loss_cls'] < first['loss_cls'] - 0.3
    assert last['loss_token'] < first['loss_token'] - 0.3
