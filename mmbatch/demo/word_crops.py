"""Word crops and their texts, for the example of batches whose width follows their words."""

import os

from mmengine.dataset import BaseDataset

from mmbatch.errors import InputError
from mmbatch.registry import DATASETS
from mmbatch.storage.images import read_image_scale
from mmbatch.storage.text import read_lines


@DATASETS.register_module()
class WordCrops(BaseDataset):
    """Dataset of word images. ``ann_file`` is tab-separated, with columns ``file`` and ``text``."""

    def load_data_list(self) -> list[dict[str, str | int]]:
        lines = read_lines(self.ann_file)
        rows = [[cell.strip() for cell in line.split('\t')] for _, line in lines]
        header = [cell.lower() for cell in rows[0]] if rows else []
        entries = [dict(zip(header, row, strict=False)) for row in rows[1:]]
        if not entries or not all(entry.get('file') and 'text' in entry for entry in entries):
            raise InputError(
                f"{self.ann_file} must have the tab-separated columns 'file' and 'text' under a "
                f'header, in every line. Its first line is {header}.'
            )
        return [self._describe(entry['file'], entry['text']) for entry in entries]

    def _describe(self, name: str, text: str) -> dict[str, str | int]:
        path = os.path.join(self.data_prefix['img_path'], name)
        width, height = read_image_scale(path)
        return {'img_path': path, 'text': text, 'width': width, 'height': height}
