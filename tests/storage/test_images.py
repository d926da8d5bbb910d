import numpy as np
import pytest
from PIL import Image, ImageOps

from mmbatch import LoadImage
from mmbatch.errors import InputError
from mmbatch.ops.resizing.image import resize_image
from mmbatch.storage.image_files import walk_images
from mmbatch.storage.images import channels_first, read_bgr, read_image_scale
from tests.harness.token_runs import write_image

NOISE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)


def halves():
    img = Image.new('RGB', (48, 32), (200, 40, 40))
    img.paste((40, 40, 200), (0, 0, 16, 16))
    return img


@pytest.mark.parametrize(
    ('mode', 'file_type'),
    [
        ('L', 'JPEG'),
        ('CMYK', 'JPEG'),
        ('RGBA', 'PNG'),
        ('LA', 'PNG'),
        ('P', 'PNG'),
        ('RGB', 'WEBP'),
    ],
)
def test_any_colour_mode_decodes_as_in_pillow_whatever_the_suffix(tmp_path, mode, file_type):
    path = tmp_path / 'é x.1.JPEG'
    halves().convert(mode).save(path, file_type, quality=95)
    with Image.open(path) as img:
        expected = np.asarray(img.convert('RGB'), int)
    assert np.abs(read_bgr(path)[..., ::-1] - expected).mean() < 2


def test_sixteen_bits_are_scaled_not_clipped(tmp_path):
    write_image(tmp_path / 'a.png', np.full((4, 4), 0x8080, np.uint16))
    assert (read_bgr(tmp_path / 'a.png') == 128).all()


@pytest.mark.parametrize('orientation', range(1, 9))
def test_exif_orientation_is_applied(tmp_path, orientation):
    path, exif = tmp_path / 'a.jpg', Image.Exif()
    exif[274] = orientation
    halves().save(path, exif=exif, quality=95)
    with Image.open(path) as img:
        upright = ImageOps.exif_transpose(img)
    assert read_image_scale(path) == upright.size
    assert np.abs(read_bgr(path)[..., ::-1] - np.asarray(upright, int)).mean() < 2


@pytest.mark.parametrize('file_type', ['.jpg', '.png'])
@pytest.mark.parametrize('kept', [0, 0.001, 0.7])
def test_a_file_cut_short_is_an_error_that_names_it(tmp_path, file_type, kept):
    path = tmp_path / f'cut{file_type}'
    write_image(path, NOISE, file_type)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f'cut{file_type}'):
        read_bgr(path)


def test_a_jpeg_may_have_more_pixels_than_pillow_allows(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, 'MAX_IMAGE_PIXELS', 1000)
    write_image(path := tmp_path / 'a.jpg', np.tile(NOISE, (10, 10, 1)), '.jpg')
    path.write_bytes(path.read_bytes() + b'a trailer')
    assert read_bgr(path, 75).shape == (75, 113, 3)
    assert read_image_scale(str(path)) == (900, 600)
    assert LoadImage(75)({'img_path': path})['img'].shape == (75, 113, 3)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_bytes_after_a_jpeg_are_harmless(tmp_path):
    write_image(path := tmp_path / 'a.jpg', NOISE, '.jpg')
    whole = read_bgr(path)
    path.write_bytes(path.read_bytes() + b'\xff\xda a video')
    assert (read_bgr(path) == whole).all()


@pytest.mark.parametrize(
    ('min_side', 'shape'), [(75, (75, 113)), (76, (150, 225)), (301, (600, 900))]
)
def test_a_reduced_decode_keeps_the_short_side_asked_for(tmp_path, min_side, shape):
    write_image(path := tmp_path / 'a.jpg', np.tile(NOISE, (10, 10, 1)), '.jpg')
    assert read_bgr(path, min_side).shape[:2] == shape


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


def test_the_walk_follows_links_and_skips_system_files(tmp_path):
    for name in ['b/2.PNG', 'b/deep/1.jpg', 'b/._2.png', '__MACOSX/3.png', '.cache/4.png']:
        write_image(tmp_path / name)
    (tmp_path / 'b' / 'Thumbs.db').touch()
    (tmp_path / 'a').symlink_to(tmp_path / 'b' / 'deep')
    (tmp_path / 'b' / 'up').symlink_to(tmp_path)
    assert list(walk_images(str(tmp_path))) == ['a/1.jpg', 'b/2.PNG', 'b/deep/1.jpg']


def ink(colour, alpha=255):
    """A stroke on a transparent ground of the same colour."""
    img = Image.new('RGBA', (48, 32), (*colour, 0))
    img.paste((*colour, alpha), (0, 0, 16, 8))
    return img


def laid_over(ground, img):
    under = Image.new('RGBA', img.size, ground)
    return np.asarray(Image.alpha_composite(under, img.convert('RGBA')), int)[..., 2::-1]


@pytest.mark.parametrize(
    ('mode', 'file_type'),
    [
        ('RGBA', 'PNG'),
        ('LA', 'PNG'),
        ('P', 'PNG'),
        ('RGBA', 'WEBP'),
        ('RGBA', 'TIFF'),
        ('LA', 'TIFF'),
    ],
)
@pytest.mark.parametrize(
    ('drawn', 'ground'),
    [(ink((0, 0, 0)), 'white'), (ink((200, 90, 0), 128), 'white'), (ink((255,) * 3), 'black')],
)
def test_transparency_lies_over_white_unless_white_hides_all(
    tmp_path, mode, file_type, drawn, ground
):
    drawn.convert(mode).save(path := tmp_path / 'a.png', file_type, lossless=True)
    expected = laid_over(ground, drawn.convert(mode))
    assert np.ptp(expected) > 50
    assert np.abs(read_bgr(path) - expected).max() <= 1


@pytest.mark.parametrize(('mode', 'key'), [('L', 0), ('RGB', (0, 0, 0))])
def test_a_transparent_colour_lies_over_white(tmp_path, mode, key):
    img = Image.new(mode, (4, 4))
    img.paste('#010101', (0, 0, 2, 4))
    img.save(path := tmp_path / 'a.png', transparency=key)
    assert read_bgr(path)[0, :, 0].tolist() == [1, 1, 255, 255]


@pytest.mark.parametrize('alpha', [0, 255])
def test_an_unused_alpha_channel_changes_nothing(tmp_path, alpha):
    write_image(tmp_path / 'a.png', np.dstack([NOISE, np.full((60, 90), alpha, np.uint8)]))
    assert (read_bgr(tmp_path / 'a.png') == NOISE).all()


@pytest.mark.parametrize('file_type', ['.png', '.tif', '.pgm'])
@pytest.mark.parametrize(('low', 'high'), [(0, 255), (0, 4095), (0, 16383), (30000, 30900)])
def test_an_unclear_range_is_refused_by_name(tmp_path, file_type, low, high):
    write_image(
        path := tmp_path / f'scan{file_type}', np.array([[low, high]], np.uint16), file_type
    )
    with pytest.raises(InputError, match=f'scan{file_type}.* {low} to {high}') as caught:
        read_bgr(path)
    assert type(caught.value) is InputError


@pytest.mark.parametrize('values', [[0, 0], [0, 9 * 257], [300, 65535]])
def test_a_clear_sixteen_bit_range_keeps_its_high_byte(tmp_path, values):
    write_image(path := tmp_path / 'a.png', np.array([values], np.uint16))
    assert read_bgr(path)[0, :, 0].tolist() == [value // 256 for value in values]


@pytest.mark.parametrize(
    'data', [b'P5\n# scan 7\n2 1\n4095\n\0\0\x0f\xff', b'P5 2 1 15\n\0\x0f', b'P2 2 1 15\n0 15\n']
)
def test_a_pgm_is_scaled_by_the_white_that_it_declares(tmp_path, data):
    (tmp_path / 'a.pgm').write_bytes(data)
    assert read_bgr(tmp_path / 'a.pgm')[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize('orientation', range(1, 9))
@pytest.mark.parametrize('mode', ['RGB', 'RGBA', 'L'])
@pytest.mark.parametrize('file_type', ['TIFF', 'PNG', 'WEBP'])
def test_every_format_is_turned_upright_and_measured_so(tmp_path, file_type, mode, orientation):
    path, exif = tmp_path / 'a.tif', Image.Exif()
    exif[274] = orientation
    img = halves().convert(mode)
    img.save(path, file_type, exif=exif, lossless=True)
    img.getexif()[274] = orientation
    upright = ImageOps.exif_transpose(img).convert('RGB')
    assert read_image_scale(path) == upright.size
    assert (read_bgr(path)[..., ::-1] == np.asarray(upright)).all()
