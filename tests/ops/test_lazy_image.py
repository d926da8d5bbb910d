import cv2
import numpy as np
import pytest

from mmbatch.ops.lazy.geometry import Cropped, Fitted, Mirrored, Resized, Warped
from mmbatch.ops.lazy.layers import Pixels, Window, whole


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
