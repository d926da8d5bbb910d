from pathlib import Path

import torch

from mmbatch.ops.resizing.image import resize_image
from mmbatch.storage.images import channels_first, read_bgr
from tests.harness.token_runs import hue_teacher, stored_maps

#: Written at format version 2. Never write it again: later releases must open it as it is.
VERSION_2 = Path(__file__).parent / 'label_maps_v2'


def test_a_folder_of_format_version_2_opens():
    maps, teacher = stored_maps(VERSION_2 / 'images', VERSION_2 / 'maps'), hue_teacher()
    assert len(maps) == 3
    for name, label_map in maps.items():
        scores, ids = torch.from_numpy(label_map)
        assert scores.shape == (17, 6, 8)
        img = resize_image(read_bgr(VERSION_2 / 'images' / name), teacher.scale, 'bicubic')
        logits = teacher.logits(channels_first(img)[None])[0]
        listed = logits.gather(0, ids.long())
        torch.testing.assert_close(listed.amax(0), logits.amax(0))
        torch.testing.assert_close(scores - scores[0], listed - listed[0], atol=0.1, rtol=0)
