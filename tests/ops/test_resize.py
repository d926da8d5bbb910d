import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mmbatch.ops.resizing.image import MODES, resize_images, resize_nearest

shapes = st.tuples(st.integers(1, 50), st.integers(1, 50))
TOLERANCES = {
    torch.float32: 0.01,
    torch.float64: 0.01,
    torch.float16: 0.26,
    torch.bfloat16: 2.1,
    torch.uint8: 0.51,
}
LAYOUTS = {
    'contiguous': lambda x: x,
    'channels_last': lambda x: x.contiguous(memory_format=torch.channels_last),
    'transposed': lambda x: x.transpose(2, 3),
    'strided': lambda x: x[..., ::2],
    'expanded': lambda x: x[:, :1].expand_as(x),
}


@settings(max_examples=300)
@given(
    shapes,
    shapes,
    st.integers(1, 5),
    st.sampled_from(MODES),
    st.sampled_from(list(TOLERANCES)),
    st.sampled_from(list(LAYOUTS)),
)
def test_pixels_equal_torchs(old, new, channels, mode, dtype, layout):
    generator = torch.Generator().manual_seed(0)
    images = LAYOUTS[layout](torch.randint(256, (2, channels, *old), generator=generator).to(dtype))
    before = images.clone()
    wanted = F.interpolate(images.float(), new, mode=mode)
    if dtype == torch.uint8:
        wanted = wanted.clamp(0, 255)
    resized = resize_images(images, new, mode)
    assert resized.dtype == dtype and torch.equal(images, before)
    torch.testing.assert_close(resized.float(), wanted, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize('layout', [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize('dtype', [torch.float32, torch.uint8])
def test_a_large_batch_is_right_on_several_threads_and_keeps_its_layout(layout, dtype):
    images = torch.randint(256, (3, 3, 333, 1001)).to(dtype).contiguous(memory_format=layout)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        resized = resize_images(images, (416, 1248))
    finally:
        torch.set_num_threads(threads)
    assert resized.is_contiguous(memory_format=layout)
    wanted = F.interpolate(images.float(), (416, 1248), mode='bilinear')
    assert (resized - wanted).abs().max() < (0.55 if dtype == torch.uint8 else 0.05)


def test_gradients_reach_the_images():
    images = torch.rand(1, 1, 4, 4, requires_grad=True)
    resize_images(images, (8, 8)).sum().backward()
    torch.testing.assert_close(images.grad, torch.full_like(images, 4))


@given(shapes, shapes)
def test_nearest_takes_the_pixel_under_each_centre(old, new):
    ids = np.arange(old[0] * old[1]).reshape(old)
    rows, columns = ((np.arange(n) + 0.5) * o / n for o, n in zip(old, new, strict=True))
    wanted = ids[rows.astype(int)][:, columns.astype(int)]
    assert np.array_equal(resize_nearest(ids, new), wanted)
    assert np.array_equal(resize_nearest(torch.from_numpy(ids)[None], new)[0], wanted)


@pytest.mark.parametrize('dtype', [np.uint8, np.int8, bool])
@pytest.mark.parametrize('old', [(0, 5, 5), (1, 1), (2, 3, 150, 1), (5, 333, 200)])
def test_large_masks_take_the_pixel_under_each_centre_too(dtype, old):
    masks = np.random.default_rng(0).integers(-3, 3, old).astype(dtype)[..., ::-1]
    wanted = resize_nearest(masks.astype(np.int64), (411, 530))
    resized = resize_nearest(masks, (411, 530))
    assert resized.dtype == dtype and np.array_equal(resized, wanted)
