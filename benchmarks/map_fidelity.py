"""How far the targets from stored label maps are from the teacher's own."""

import numpy as np
import torch
from torchvision.ops import roi_align
from torchvision.transforms import RandomResizedCrop

from benchmarks.top5_maps import top5_maps, write_map
from mmbatch import LoadLabelMap
from mmbatch.engine.labelling import find_images
from mmbatch.engine.teacher import timm_teacher
from mmbatch.label_maps.files import map_name
from mmbatch.ops.resizing.image import resize_image
from mmbatch.storage.images import channels_first, read_bgr

#: Each view's token grid and temperature. All but the first are of a random crop.
VIEWS = {
    'whole image': (1, 1),
    'random crop': (1, 1),
    '14×14 tokens': (14, 1),
    '14×14 tokens at temperature 4': (14, 4),
}


class MapFidelity:
    """Compares the folder ``maps`` with maps of format 1, which it writes into ``scratch``."""

    def __init__(self, images, maps, teacher, scratch, every=1):
        names, step = find_images(str(images)), LoadLabelMap(maps)
        self.samples = [{'img_path': str(images / n), 'img_name': n} for n in names[::every]]
        model, scale, logits = timm_teacher(teacher), tuple(step.manifest.scale), []
        for sample in self.samples:
            img = resize_image(read_bgr(sample['img_path'], 2 * max(scale)), scale, 'bicubic')
            logits.append(model.logits(channels_first(img)[None])[0])
            write_map(scratch / map_name(sample['img_name']), top5_maps(logits[-1][None])[0])
        self.logits = torch.stack(logits).contiguous()
        self.ours, self.top5 = self.read(step), self.read(LoadLabelMap(scratch))
        self.our_bytes = _bytes(maps.glob('*.safetensors')) / len(names)
        self.top5_bytes = _bytes(scratch.rglob('*.pt')) / len(self.samples)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            blank, ranges = torch.empty(1000, 1000), ((0.08, 1), (3 / 4, 4 / 3))
            crops = torch.tensor([RandomResizedCrop.get_params(blank, *ranges) for _ in logits])
        self.crops = torch.cat([crops[:, :2], crops[:, :2] + crops[:, 2:]], 1) / 1000

    def read(self, step):
        return [step(dict(sample))['label_map'] for sample in self.samples]

    def distances(self, maps):
        """Each view's mean total variation from the teacher's, for (2, k, H, W) ``maps``."""
        scores, ids = torch.from_numpy(np.array(maps)).unbind(1)
        stored = torch.zeros_like(self.logits).scatter_add_(1, ids.long(), scores)
        found = {}
        for view, (grid, temperature) in VIEWS.items():
            crops = self.crops if found else torch.tensor([[0.0, 0, 1, 1]] * len(maps))
            boxes = list(crops[:, None] * stored.shape[-1])
            own, kept = (
                roi_align(each / temperature, boxes, grid, aligned=True).softmax(1)
                for each in (self.logits, stored)
            )
            found[view] = float((own - kept).abs().sum(1).mean() / 2)
        return found


def _bytes(paths):
    return sum(path.stat().st_size for path in paths)
