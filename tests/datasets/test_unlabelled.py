"""The pixels of a sample tell which sources are in it, so they are the oracle for its mask."""

from collections import Counter

import numpy as np
import pytest
from mmengine.dataset import DefaultSampler
from mmengine.registry import DATASETS, init_default_scope
from torch.utils.data import DataLoader

from mmbatch import MultiSourceSampler, PlannedLoader, Sources, compat
from mmbatch.datasets.unlabelled import SampleParts, maskable_classes
from mmbatch.engine.loops.loader import plan_training
from mmbatch.errors import InputError
from tests.harness.partial_sources import CLASSES, SIDE, SOURCES, write_sources

compat.apply()
pytest.importorskip('mmdet')
SIZE = (SIDE, SIDE)
LOAD = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations', with_bbox=True)]
PACK = dict(type='PackDetInputs')
#: With its centre fixed, a mosaic shows each of its four images whole.
TILES = dict(img_scale=SIZE, center_ratio_range=(1, 1))
BLEND = dict(img_scale=(2 * SIDE, 2 * SIDE), ratio_range=(1, 1), flip_ratio=1)


@pytest.fixture(scope='module')
def data(tmp_path_factory):
    return write_sources(tmp_path_factory.mktemp('sources'))


@pytest.fixture(autouse=True)
def scope():
    init_default_scope('mmdet')


def mixed(data, *transforms, load=LOAD):
    if all('Cached' in one['type'] for one in transforms):
        return Sources(data, pipeline=[*load, *transforms, PACK])
    wrapper = dict(type='MultiImageMixDataset', pipeline=[*transforms, PACK])
    return DATASETS.build(dict(wrapper, dataset=Sources(data, pipeline=load)))


def samples_of(dataset, count=96, planned=True, **options):
    if planned:
        sampler = MultiSourceSampler(dataset, 8, seed=0, epoch_size=count)
        batches = PlannedLoader(dataset, sampler, collate_fn=list, **options)
    else:  # The host's sampler, as the train loop would plan it.
        stock = DataLoader(dataset, 8, sampler=DefaultSampler(dataset, seed=0), collate_fn=list)
        loader = plan_training(stock, seed=0)
        batches = [batch for _ in range(count // len(dataset)) for batch in loader]
    return [sample for batch in batches for sample in batch]


def sources_in(sample):
    """Return the source of each quarter of the image or, if it is a blend, both sources."""
    image, found = sample['inputs'].numpy(), []
    quarter = image.shape[1] // 4
    for pixel in image[:, quarter :: 2 * quarter, quarter :: 2 * quarter].reshape(3, -1).T:
        pairs = ((a, b) for a in SOURCES for b in SOURCES if a <= b)
        blends = {(a, b): np.add(SOURCES[a][0], SOURCES[b][0]) / 2 for a, b in pairs}
        (pair,) = [pair for pair, color in blends.items() if np.abs(color - pixel).max() < 3]
        found += dict.fromkeys(pair)
    return found


def class_lists_in(sample):
    return {tuple(SOURCES[name][1]) for name in sources_in(sample)} - {()}


def masked(sample):
    return {CLASSES[label] for label in sample['data_samples'].unlabelled_classes}


def expected_mask(sample):
    boxed = {CLASSES[label] for label in sample['data_samples'].gt_instances.labels}
    return {name for own in class_lists_in(sample) for name in CLASSES if name not in own} - boxed


def test_a_plain_sample_masks_what_its_source_does_not_label(data):
    samples = samples_of(mixed(data), 32)
    found = {(sample['data_samples'].source_name, *sorted(masked(sample))) for sample in samples}
    assert found == {
        ('cats', 'bird', 'dog'), ('kittens', 'bird', 'dog'), ('pets', 'cat'), ('empty',)
    }  # fmt: skip


def test_a_class_with_a_box_in_the_sample_is_not_masked(data):
    data = {**data, 'sources': {**data['sources']}}
    data['sources']['pets'] = {**data['sources']['pets'], 'annotates': ['dog']}
    data['sources']['cats'] = {**data['sources']['cats'], 'annotates': 'all'}
    pets = [one for one in samples_of(mixed(data), 32) if sources_in(one)[0] == 'pets']
    found = {(int(one['data_samples'].gt_instances.labels), *sorted(masked(one))) for one in pets}
    assert found == {(1, 'bird', 'cat'), (2, 'cat')}


def test_nothing_is_masked_if_the_sources_agree_nor_a_class_that_none_labels(data):
    agreeing = {name: data['sources'][name] for name in ('cats', 'kittens', 'empty')}
    dataset = mixed({**data, 'sources': agreeing})
    assert maskable_classes(dataset) is None
    assert 'unlabelled_classes' not in samples_of(dataset, 8)[0]['data_samples']
    with_fox = mixed({**data, 'classes': [*CLASSES, 'fox']})
    assert maskable_classes(with_fox).tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ('types', 'options'),
    [
        (['CachedMosaic'], {}),
        (['CachedMosaic'], dict(planned=False)),
        (['CachedMosaic', 'CachedMixUp'], dict(num_workers=1)),
        (['Mosaic'], {}),
        (['Mosaic'], dict(swap=False)),
        (['Mosaic'], dict(planned=False)),
        (['Mosaic', 'MixUp'], dict(recent_partners=True)),
    ],
    ids=str,
)
def test_partners_label_the_samples_classes_or_are_backgrounds(data, types, options):
    transforms = [dict(type=name, **(TILES if 'Mosaic' in name else BLEND)) for name in types]
    samples = samples_of(mixed(data, *transforms), **options)
    assert all(len(class_lists_in(sample)) <= 1 for sample in samples)
    assert all(masked(sample) == expected_mask(sample) for sample in samples)
    together = {frozenset(sources_in(sample)) for sample in samples}
    assert any({'cats', 'kittens'} <= one for one in together)
    own = [one for one in samples if one['data_samples'].source_name == 'empty']
    assert {classes for one in own for classes in class_lists_in(one)} == {
        ('cat',),
        ('dog', 'bird'),
    }


def test_copy_paste_pastes_objects_of_sources_that_label_the_same_classes(data):
    load = [LOAD[0], dict(type='LoadAnnotations', with_mask=True)]
    samples = samples_of(mixed(data, dict(type='CopyPaste', selected=False), load=load))
    colors = {color: name for name, (color, _) in SOURCES.items()}
    pairs = {
        tuple(colors[tuple(sample['inputs'][:, at, at].tolist())] for at in (0, 12))
        for sample in samples
    }
    assert {('cats', 'kittens'), ('empty', 'pets')} <= pairs
    assert not [pair for pair in pairs if 'pets' in pair and {'cats', 'kittens'} & {*pair}]


def test_without_the_swap_a_sample_masks_what_any_of_its_parts_does_not_label(data):
    transforms = dict(type='CachedMosaic', **TILES), dict(type='CachedMixUp', **BLEND)
    # The first samples fill the caches, and are not mosaics.
    samples = samples_of(mixed(data, *transforms), 160, swap=False)[80:]
    samples += samples_of(mixed(data, transforms[0]), swap=False)
    assert all(masked(sample) == expected_mask(sample) for sample in samples)
    assert any(len(class_lists_in(sample)) == 2 and masked(sample) for sample in samples)


def test_each_source_keeps_its_share_of_the_partners():
    shares, draws = {(b'a',): 0.6, (b'b',): 0.1, (): 0.3}, np.random.default_rng(0)
    kinds, partners = list(shares), Counter()
    stream = (kinds[at] for at in draws.choice(3, 200_000, p=list(shares.values())))
    for _ in range(8000):
        parts = SampleParts(np.ones(1, bool))
        parts.add(next(stream))
        partners.update(next(filter(parts.admit, stream)) for _ in range(3))
    assert {kind: count / 24_000 for kind, count in partners.items()} == pytest.approx(
        shares, abs=0.015
    )


def test_a_mixing_transform_whose_parts_cannot_be_known_is_refused(data):
    from mmdet.datasets.transforms import CachedMosaic

    class PasteFromDisk:
        def __call__(self, results):
            return results

    for transform in (PasteFromDisk(), type('Tiles', (CachedMosaic,), {})()):
        dataset = Sources(data, pipeline=[*LOAD, transform, PACK])
        with pytest.raises(InputError, match=f'{type(transform).__name__} takes.*annotates: all'):
            samples_of(dataset)
