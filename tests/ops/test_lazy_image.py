import copy
import operator
import pickle

import cv2
import numpy as np
import pytest

from mmbatch.ops.lazy.geometry import Cropped, Fitted, Mirrored, Resized, Warped, shift_origin
from mmbatch.ops.lazy.image import LazyImage, rendered
from mmbatch.ops.lazy.layers import (
    Blended,
    Canvas,
    Deferred,
    Pixels,
    Recolored,
    Sliced,
    Window,
    content_of,
    whole,
)


def test_a_window_of_a_resized_image_is_that_part_of_the_whole():
    draws = np.random.default_rng(0)
    for _ in range(300):
        old = draws.integers(1, 200, 2)
        new = draws.integers(1, 300, 2) if draws.random() < 0.7 else old + draws.integers(0, 3, 2)
        noise = draws.integers(0, 256, (old[1], old[0], 3), np.uint8)
        resized = Resized(Pixels(noise), tuple(new.tolist()), cv2.INTER_LINEAR)
        (x1, x2), (y1, y2) = (sorted(draws.choice(side + 1, 2, False).tolist()) for side in new)
        window, expected = Window(x1, y1, x2, y2), cv2.resize(noise, resized.size)
        assert np.array_equal(resized.render(whole(resized)), expected)
        # Black beside white, a 32nd of a pixel off along both axes.
        assert np.abs(resized.render(window) - window.of(expected).astype(int)).max() <= 16


@pytest.mark.parametrize(
    'moving',
    [
        lambda below: Mirrored(below, True, False),
        lambda below: Mirrored(below, True, True),
        lambda below: Cropped(below, Window(5, 8, 45, 38), (90, 50), 'bilinear'),
        lambda below: Fitted(below, (96, 80), (100, 100), 'bilinear', False, (0,)),
        lambda below: Warped(
            below, (99, 99), np.array([[1.5, 0.5, 3], [-0.4, 1.2, 30], [0, 0, 1]]), (0, 0, 0)
        ),
    ],
)
def test_a_layers_matrix_says_where_its_pixels_go(moving):
    image = np.zeros((40, 60, 3), np.uint8)
    image[14:22, 20:32] = 255
    layer = moving(Pixels(image))
    mass = cv2.moments(layer.render(whole(layer))[..., 0])
    centre = np.array([mass['m10'], mass['m01']]) / mass['m00'] + 0.5
    assert centre == pytest.approx((layer.matrix @ [26, 18, 1])[:2], abs=0.05)


def random_layers(draws, depth, size):
    """Return a layer on top of others, and its pixels as OpenCV computes them with no shortcut."""
    width, height = size
    color = [(114, 114, 114), (114, 114, 114), (0, 90, 200)][draws.integers(3)]
    other_size = tuple(draws.integers(1, 100, 2).tolist())
    kind = draws.choice(['paste', 'paste', 'warp', 'resize', 'mirror', 'blend', 'recolor', 'slice'])
    if not depth:
        pixels = cv2.resize(draws.integers(0, 256, (3, 3, 3), np.uint8), size)
        deferred = Deferred(size, lambda select: select(pixels).copy())
        return deferred if draws.random() < 0.5 else Pixels(pixels), pixels
    if kind == 'paste':
        pasted, board = [], np.full((height + 300, width + 300, 3), color, np.uint8)
        for _ in range(draws.integers(4)):
            layer, pixels = random_layers(draws, depth - 1, other_size)
            x, y = draws.integers(-40, size).tolist()
            Window(0, 0, *other_size).moved(x + 100, y + 100).of(board)[...] = pixels
            pasted.append((layer, x, y))
        return Canvas(size, color, pasted), board[100:-200, 100:-200]
    if kind == 'slice':
        below, pixels = random_layers(draws, depth - 1, (width + 30, height + 30))
        part = Window(0, 0, *size).moved(*draws.integers(0, 31, 2).tolist())
        return Sliced(below, part), part.of(pixels)
    below, pixels = random_layers(draws, depth - 1, other_size if kind == 'warp' else size)
    if kind == 'warp':
        matrix = cv2.getRotationMatrix2D((0, 0), draws.choice([0, 0, 20]), draws.uniform(0.3, 2))
        matrix[:, 2] = draws.uniform(-20, size) / 2
        pixels = cv2.warpAffine(pixels, matrix, size, borderValue=color)
        return Warped(below, size, shift_origin(matrix, 0.5), color), pixels
    if kind == 'resize':
        below, pixels = random_layers(draws, depth - 1, other_size)
        return Resized(below, size, cv2.INTER_LINEAR), cv2.resize(pixels, size)
    if kind == 'mirror':
        return Mirrored(below, True, False), cv2.flip(pixels, 1)
    if kind == 'blend':
        second, more = random_layers(draws, depth - 1, size)
        return Blended(below, second), (0.5 * pixels + 0.5 * more).astype(np.uint8)
    # More saturation would turn a difference of 1 in a grey pixel into a large one.
    gains = draws.integers((-9, -40, -40), (9, 1, 40))
    hsv = cv2.cvtColor(np.ascontiguousarray(pixels), cv2.COLOR_BGR2HSV) + gains
    hsv[..., 0] %= 180
    pixels = cv2.cvtColor(hsv.clip(0, 255).astype(np.uint8), cv2.COLOR_HSV2BGR)
    return Recolored(below, tuple(gains.tolist())), pixels


def test_layers_that_skip_their_padding_give_the_pixels_of_plain_opencv():
    draws, padded = np.random.default_rng(0), 0
    for _ in range(600):
        size = tuple(draws.integers(1, 100, 2).tolist())
        layer, expected = random_layers(draws, draws.integers(1, 5), size)
        (x1, x2), (y1, y2) = (sorted(draws.choice(side + 1, 2, False).tolist()) for side in size)
        for window in whole(layer), Window(x1, y1, x2, y2):
            gap = np.abs(layer.render(window) - window.of(expected).astype(int))
            assert gap.max() <= 16  # A part of a resized image may be a 32nd of a pixel off.
        if content := content_of(layer):
            for part in whole(layer).without(content.window):
                assert (part.of(expected) == content.padding).all()
                padded += 1
    assert padded > 300


def test_skipping_the_padding_changes_no_recoloured_pixel():
    draws = np.random.default_rng(0)
    for _ in range(200):
        noise = Pixels(draws.integers(0, 256, (5, draws.integers(1, 200), 3), np.uint8))
        size, place = (int(draws.integers(1, 400)), 9), draws.integers(-5, (200, 9)).tolist()
        canvas = Canvas(size, (114, 114, 114), [(noise, *place)])
        gains = tuple(draws.integers(-30, 30, 3).tolist())
        window = Window(int(draws.integers(size[0])), 1, *size)
        plain = Recolored(Pixels(canvas.render(whole(canvas))), gains)
        assert np.array_equal(Recolored(canvas, gains).render(window), plain.render(window))


def random_key(draws, shape):
    spans = [sorted(draws.integers(-1, side + 2, 2).tolist()) for side in shape[:2]]
    rows, columns = (
        slice(*span) if draws.random() < 0.6 else slice(None, None, draws.choice([1, -1, -1, 2]))
        for span in spans
    )
    keys = [(rows, columns)] * 4 + [(rows, columns, ...), (rows, columns, slice(None))]
    keys += [rows, (..., slice(None, None, -1)), (rows, columns, 0), (rows, ...), 0, None]
    return keys[draws.integers(len(keys))]


def paste(image, other, key):
    image[key] = other[key]


def paint(image, other, key):
    image[key] = 7


#: Each takes two images and an index. The first ones can stay lazy.
LAZY_OPERATIONS = [
    paste,
    lambda a, b, key: a[key],
    lambda a, b, key: a.copy(),
    lambda a, b, key: a.astype(np.float32),
    lambda a, b, key: a.astype('uint8'),
    lambda a, b, key: np.flip(a, axis=1),
    lambda a, b, key: np.flip(a, axis=(0, 1)),
    lambda a, b, key: a * 0.5,
    lambda a, b, key: 0.5 * a + 0.5 * b,
    lambda a, b, key: (0.5 * a.astype(np.float32) + b * 0.5).astype(np.uint8),
    lambda a, b, key: a * 3,
    lambda a, b, key: a * 2.0,
    lambda a, b, key: (1, 2, 3) * a,
]
OTHER_OPERATIONS = [
    paint,
    *(
        lambda a, b, key, name=name: getattr(operator, name)(a, b)
        for name in ['add', 'sub', 'mul', 'lt', 'eq', 'xor', 'iadd', 'imul', 'matmul']
    ),
    lambda a, b, key: a // 2,
    lambda a, b, key: 255 - a,
    lambda a, b, key: -a,
    lambda a, b, key: 0.3 * a + 0.7 * b,
    lambda a, b, key: a.astype(np.int8),
    lambda a, b, key: a.astype(np.uint8, copy=False),
    lambda a, b, key: a.fill(3),
    lambda a, b, key: a.T,
    lambda a, b, key: a.view(),
    lambda a, b, key: a.mean(axis=2),
    lambda a, b, key: a[b > 99],
    lambda a, b, key: paint(a, b, b > 99),
    lambda a, b, key: np.array([len(a), a.size, a.ndim, a.nbytes, 7 in a, bool(a[:1, :1, 0])]),
    lambda a, b, key: next(iter(a)),
    lambda a, b, key: np.asarray(a),
    lambda a, b, key: np.array(a),
    lambda a, b, key: np.flip(a, 2),
    lambda a, b, key: np.flip(a, axis=[0, 1]),
    lambda a, b, key: np.copyto(a, b),
    lambda a, b, key: np.clip(b, 9, 99, out=a),
    lambda a, b, key: np.maximum(a, b, out=a),
    lambda a, b, key: np.concatenate([a, b]),
    lambda a, b, key: copy.copy(a),
    lambda a, b, key: copy.deepcopy(a),
    lambda a, b, key: pickle.loads(pickle.dumps(a)),
]


def outcome(operation, *args):
    try:
        return operation(*args)
    except (TypeError, ValueError, IndexError, StopIteration, OverflowError) as error:
        return type(error)


@pytest.mark.filterwarnings('ignore::RuntimeWarning')
def test_a_lazy_image_behaves_as_an_array_under_random_operations():
    draws, stayed_lazy = np.random.default_rng(0), 0
    for _ in range(1500):
        first, second = draws.integers(0, 256, (2, 6, 8, 3), np.uint8)
        first.flags.writeable = second.flags.writeable = False  # As the image cache's are.
        layers = [Pixels(first), Pixels(second), Canvas((8, 6), (1, 50, 100))]
        images = [LazyImage(layer) for layer in layers]
        arrays = [layer.render(whole(layer)).copy() for layer in layers]
        for _ in range(8):
            operations = LAZY_OPERATIONS if draws.random() < 0.75 else OTHER_OPERATIONS
            operation = operations[draws.integers(len(operations))]
            i, j = draws.integers(len(images), size=2)
            key = random_key(draws, arrays[i].shape)
            expected = outcome(operation, arrays[i], arrays[j], key)
            found = outcome(operation, images[i], images[j], key)
            if not isinstance(expected, np.ndarray):
                assert found == expected
            elif expected.ndim == 3:
                images, arrays = [*images, found], [*arrays, expected]
            else:
                np.testing.assert_array_equal(found, expected, strict=True)
        # Only now, so that a write must also have reached the views that were made before it.
        for image, array in zip(images, arrays, strict=True):
            stayed_lazy += isinstance(image, LazyImage) and image.is_pending
            assert (image.shape, image.dtype) == (array.shape, array.dtype)
            np.testing.assert_array_equal(rendered(image), array, strict=True)
    assert stayed_lazy > 2000
