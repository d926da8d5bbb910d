import numpy as np
import pytest
from PIL import Image, ImageOps

from mmbatch.datasets.images import channels_first, read_image, read_image_scale, walk_images
from mmbatch.errors import InputError
from mmbatch.ops.resizing.image import resize_image
from tests.harness.token_runs import write_image

NOISE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)


def halves():
    img = Image.new('RGB', (48, 32), (200, 40, 40))
    img.paste((40, 40, 200), (0, 0, 16, 16))
    return img


@pytest.mark.parametrize(
    ('mode', 'kind'),
    [
        ('L', 'JPEG'),
        ('CMYK', 'JPEG'),
        ('RGBA', 'PNG'),
        ('LA', 'PNG'),
        ('P', 'PNG'),
        ('RGB', 'WEBP'),
    ],
)
def test_any_colour_mode_decodes_as_in_pillow_whatever_the_suffix(tmp_path, mode, kind):
    path = tmp_path / 'é x.1.JPEG'
    halves().convert(mode).save(path, kind, quality=95)
    with Image.open(path) as img:
        expected = np.asarray(img.convert('RGB'), int)
    assert np.abs(read_image(path)[..., ::-1] - expected).mean() < 2


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    write_image(tmp_path / 'a.png', np.full((4, 4), 0x8080, np.uint16))
    assert (read_image(tmp_path / 'a.png') == 128).all()


@pytest.mark.parametrize('orientation', range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation):
    path, exif = tmp_path / 'a.jpg', Image.Exif()
    exif[274] = orientation
    halves().save(path, exif=exif, quality=95)
    with Image.open(path) as img:
        upright = ImageOps.exif_transpose(img)
    assert read_image_scale(path) == upright.size
    assert np.abs(read_image(path)[..., ::-1] - np.asarray(upright, int)).mean() < 2


@pytest.mark.parametrize('kind', ['.jpg', '.png'])
@pytest.mark.parametrize('kept', [0, 0.001, 0.7])
def test_a_file_cut_short_is_an_error_that_names_it(tmp_path, kind, kept):
    path = tmp_path / f'cut{kind}'
    write_image(path, NOISE, kind)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f'cut{kind}'):
        read_image(path)


def test_a_jpeg_may_have_more_pixels_than_pillow_allows(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, 'MAX_IMAGE_PIXELS', 1000)
    write_image(path := tmp_path / 'a.jpg', np.tile(NOISE, (10, 10, 1)), '.jpg')
    path.write_bytes(path.read_bytes() + b'a trailer')
    assert read_image(path, 75).shape == (75, 113, 3)


def test_bytes_after_a_jpeg_are_harmless(tmp_path):
    write_image(path := tmp_path / 'a.jpg', NOISE, '.jpg')
    whole = read_image(path)
    path.write_bytes(path.read_bytes() + b'\xff\xda a video')
    assert (read_image(path) == whole).all()


@pytest.mark.parametrize(
    ('min_side', 'shape'), [(75, (75, 113)), (76, (150, 225)), (301, (600, 900))]
)
def test_a_reduced_decode_keeps_the_short_side_asked_for(tmp_path, min_side, shape):
    write_image(path := tmp_path / 'a.jpg', np.tile(NOISE, (10, 10, 1)), '.jpg')
    assert read_image(path, min_side).shape[:2] == shape


@pytest.mark.parametrize('scale', [(20, 31), (130, 40), (1, 1), (90, 60)])
@pytest.mark.parametrize('mode', ['bilinear', 'bicubic'])
def test_resizing_gives_pillows_pixels(scale, mode):
    # Mid-tones: where bicubic overshoots, the clipping depends on which axis is resized first.
    img = NOISE // 2 + 64
    expected = Image.fromarray(img).resize(scale, Image.Resampling[mode.upper()])
    assert np.abs(resize_image(img, scale, mode) - np.asarray(expected, int)).max() <= 2


@pytest.mark.parametrize('img', [NOISE, NOISE[::-1, 3:40], NOISE[:1, :1], NOISE.astype('f4')])
def test_channels_move_to_the_front(img):
    assert (channels_first(img).numpy() == img.transpose(2, 0, 1)).all()


def test_the_walk_follows_links_and_passes_over_litter(tmp_path):
    for name in ['b/2.PNG', 'b/deep/1.jpg', 'b/._2.png', '__MACOSX/3.png', '.cache/4.png']:
        write_image(tmp_path / name)
    (tmp_path / 'b' / 'Thumbs.db').touch()
    (tmp_path / 'a').symlink_to(tmp_path / 'b' / 'deep')
    (tmp_path / 'b' / 'up').symlink_to(tmp_path)
    assert list(walk_images(str(tmp_path))) == ['a/1.jpg', 'b/2.PNG', 'b/deep/1.jpg']
