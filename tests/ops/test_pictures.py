import cv2
import numpy as np

from mmbatch.ops.pictures.layers import Pixels, Resized, Window, whole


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
