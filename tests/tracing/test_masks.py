import numpy as np
import pytest

from mmbatch.tracing.masks import decode_rle


def test_a_mask_is_decoded_as_cocos_tools_decode_it():
    tools, draws = pytest.importorskip('pycocotools.mask'), np.random.default_rng(0)
    for _ in range(300):
        shape = draws.integers(1, 300, 2)
        (y1, y2), (x1, x2) = (sorted(draws.integers(-40, side + 40, 2).clip(0)) for side in shape)
        mask = np.zeros(shape, np.uint8, order='F')
        part = mask[y1:y2, x1:x2]
        part[...] = draws.random(part.shape) < draws.choice([0.002, 0.5, 1])
        assert np.array_equal(decode_rle(tools.decode, tools.encode(mask)), mask)
