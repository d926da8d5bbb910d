import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import datasets
from torchvision.transforms import v2

import mmbatch
from mmbatch.errors import InputError
from mmbatch.storage.memory_file import is_supported

NOISE = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)


@pytest.mark.parametrize('orientation', [1, 3, 6])
@pytest.mark.parametrize(
    ('name', 'mode'), [('a.jpg', 'RGB'), ('a.jpg', 'L'), ('ä b.png', 'RGB'), ('a.png', 'P')]
)
def test_without_a_loader_it_gives_pillows_upright_pixels(tmp_path, name, mode, orientation):
    (exif := Image.Exif())[274] = orientation
    Image.fromarray(NOISE).convert(mode).save(tmp_path / name, exif=exif)
    image = mmbatch.read_image(tmp_path / name)
    expected = ImageOps.exif_transpose(Image.open(tmp_path / name)).convert('RGB')
    assert (image.mode, image.size) == ('RGB', expected.size)
    assert np.abs(np.asarray(image, int) - np.asarray(expected)).max() <= 2


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r'gone\.jpg: No such file'):
        mmbatch.read_image(tmp_path / 'gone.jpg')


def scribble(image):
    """Writes to its input, which must not reach the cache."""
    copied = image.copy()
    image.paste(0, (0, 0, 40, 30))
    return copied


@pytest.mark.skipif(not is_supported(), reason='the cache needs Linux')
def test_torchvisions_image_folder_gives_the_same_batches_from_the_cache(tmp_path):
    def batches(reader):
        transform = v2.Compose([scribble, v2.RandomResizedCrop(16), v2.PILToTensor()])
        dataset = datasets.ImageFolder(tmp_path, transform, loader=reader)
        loader = mmbatch.PlannedLoader(dataset, mmbatch.MultiSourceSampler(dataset, 2, seed=0))
        first = [images for images, _ in loader]
        loader.image_cache.take_hit_rate()
        loader.set_epoch(1)
        return torch.cat(first + [images for images, _ in loader]), loader.image_cache

    (tmp_path / 'cat').mkdir()
    for number in range(6):
        Image.fromarray(NOISE + number).save(tmp_path / 'cat' / f'{number}.png')
    ours, cache = batches(mmbatch.read_image)
    assert torch.equal(ours, batches(datasets.folder.pil_loader)[0])
    assert cache.take_hit_rate() == 1
