"""Writes small exports in each format."""

import io
import json

from PIL import Image

from mmbatch.datasets.formats.exports import find_splits
from mmbatch.datasets.formats.reading import read_split

WIDTH, HEIGHT = 64, 48
BOX = [8, 12, 24, 36]
YOLO_LINE = '1 0.25 0.5 0.25 0.5\n'


def jpeg(orientation=1):
    exif, file = Image.Exif(), io.BytesIO()
    exif[274] = orientation
    Image.new('RGB', (WIDTH, HEIGHT)).save(file, 'JPEG', exif=exif)
    return file.getvalue()


JPEG = jpeg()


def write(root, files):
    """Write each file. Its content is bytes, text, a value for JSON, or None for an image."""
    for name, content in files.items():
        if isinstance(content, (dict, list)):
            content = json.dumps(content)
        content = content.encode() if isinstance(content, str) else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink(missing_ok=True)  # Overwriting a file waits for the disk.
        (root / name).write_bytes(JPEG if content is None else content)
    return root


def coco(file='a.jpg', annotations=({},), categories=((1, 'cat'), (2, 'dog')), **image):
    plain = {'image_id': 1, 'category_id': 2, 'bbox': [8, 12, 16, 24]}
    return {
        'images': [{'id': 1, 'file_name': file, 'width': WIDTH, 'height': HEIGHT, **image}],
        'annotations': [{'id': id_, **plain, **each} for id_, each in enumerate(annotations)],
        'categories': [{'id': id_, 'name': name} for id_, name in categories],
    }


def voc(file='a.jpg', scale=(WIDTH, HEIGHT), box=(9, 13, 25, 37), more=''):
    corners = '<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>'.format(*box)
    size = '<size><width>{}</width><height>{}</height></size>'.format(*scale)
    dog = f'<object>{more}<name>dog</name><bndbox>{corners}</bndbox></object>'
    return f'<annotation><filename>{file}</filename>{size}{dog}</annotation>'


def read(path, split='train', **options):
    return read_split(find_splits(path, **options)[split])


def objects(found, task='boxes'):
    """Return the image's name, the class and the box of each usable row."""
    rows = found.usable(task).nonzero()[0]
    names = [found.files[found.image[row]].rpartition('/')[2] for row in rows]
    classes = [found.class_names[found.classes[row]] for row in rows]
    return list(zip(names, classes, found.boxes[rows].tolist(), strict=True))
