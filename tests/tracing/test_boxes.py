import numpy as np
import pytest
import torch

from mmbatch import compat
from mmbatch.tracing.boxes import NumpyBoxes, get_numpy_box_type, restore_host_boxes

WARP = np.array([[0.9, 0.13, -20.7], [-0.11, 1.3, 8.1], [0, 0, 1]], np.float32)
OPERATIONS = [
    lambda boxes: boxes.rescale_((0.37, 1.9)),
    lambda boxes: boxes.translate_((-31, 7.3)),
    lambda boxes: boxes.clip_((300, 411, 3)),
    lambda boxes: boxes.flip_((300, 411)),
    lambda boxes: boxes.flip_((300, 411), direction='diagonal'),
    lambda boxes: boxes.project_(WARP),
    lambda boxes: boxes.resize_((1.1, 0.7)),
    lambda boxes: boxes.widths,
    lambda boxes: boxes.heights,
    lambda boxes: boxes.is_inside((300, 411)),
    lambda boxes: boxes.cat([boxes, boxes.clone()]).tensor,
    lambda boxes: boxes[np.arange(len(boxes)) % 2 == 0].tensor,
    lambda boxes: boxes[1:].tensor,
]


@pytest.mark.parametrize('count', [0, 1, 5, 80])
def test_numpy_boxes_equal_the_hosts_bit_for_bit(count):
    compat.apply()
    bbox = pytest.importorskip('mmdet.structures.bbox')
    draws = np.random.default_rng(count)
    _, create = get_numpy_box_type(bbox.get_box_type, 'hbox')
    for _ in range(20):
        listed = draws.uniform(-50, 500, (count, 4)).tolist()
        ours, hosts = (make(listed, dtype=torch.float32) for make in (create, bbox.HorizontalBoxes))
        assert isinstance(ours, NumpyBoxes)
        for operation in draws.choice(OPERATIONS, 6):
            torch.testing.assert_close(operation(ours), operation(hosts), rtol=0, atol=0)
        assert type(restore_host_boxes(ours)) is type(hosts)
        torch.testing.assert_close(vars(ours), vars(hosts), rtol=0, atol=0)
