"""Reads Pascal VOC's labels: an XML file for each image."""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

import numpy as np

from mmbatch.datasets.formats.annotations import Annotations, Note, Texts
from mmbatch.datasets.formats.files import (
    MAX_LABEL_BYTES,
    MAX_LIST_BYTES,
    ListedFiles,
    check_file,
    list_folder,
    mirror_folder,
    read_bytes,
    subfolder,
)
from mmbatch.datasets.formats.images import read_scales
from mmbatch.errors import InputError
from mmbatch.storage.image_files import ALL_SUFFIXES, walk_files, walk_images
from mmbatch.storage.text import fold_name, normalize_name, read_lines

_LABEL_FOLDERS = ('annotations', 'annotation', 'labels', 'xmls', 'xml')
_IMAGE_FOLDERS = ('jpegimages', 'images', 'imgs', 'img', 'data')
_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')
#: Annotators overshoot an image's edge, and programs round its size.
_TOLERANCE = 1.05


class _Object(NamedTuple):
    name: str
    box: list[float] | None
    is_difficult: bool


class _Record(NamedTuple):
    path: str
    file_name: str
    scale: list[float]
    objects: list[_Object]


@dataclass(frozen=True)
class VocFiles:
    """A split's XML files, relative to ``labels``, and the folder of its images.

    Attributes:
        unlabelled: For each entry of the split's list that has no XML file, where it is written.
    """

    labels: str
    names: list[str]
    images: str
    unlabelled: dict[str, str]


def labels_in(folder: str) -> str | None:
    """Return the folder or its usual sub-folder, if that holds XML files."""
    for each in filter(None, (*(subfolder(folder, name) for name in _LABEL_FOLDERS), folder)):
        names = list_folder(each) if each == folder else walk_files(each, ('.xml',))
        if any(name.lower().endswith('.xml') for name in names):
            return each
    return None


def is_image_set(path: str) -> bool:
    """Return whether ``path`` is a list such as ImageSets/Main/train.txt."""
    return 'imagesets' in path.lower().split(os.sep)[-3:-1]


def find_files(path: str, images: str | None) -> VocFiles:
    """Find the files of a folder, or of a list in ImageSets."""
    root = path
    if not os.path.isdir(path):
        root = path[: path.lower().rindex(f'{os.sep}imagesets{os.sep}')] or os.sep
    if (labels := labels_in(root)) is None:
        raise InputError(f'{root} has no XML files, and no folder Annotations with some.')
    names, unlabelled = (
        (list(walk_files(labels, ('.xml',))), {}) if root == path else _listed(path, labels)
    )
    if not names:
        raise InputError(f'{path} names no image that has an XML file in {labels}.')
    beside = mirror_folder(labels, _LABEL_FOLDERS, _IMAGE_FOLDERS)
    return VocFiles(labels, list(dict.fromkeys(names)), images or beside or root, unlabelled)


def _listed(path: str, labels: str) -> tuple[list[str], dict[str, str]]:
    check_file(path, MAX_LIST_BYTES)
    files, names, unlabelled = ListedFiles(labels), [], {}
    for number, line in read_lines(path):
        if (name := line.strip().strip('"')).startswith('#'):
            continue
        stem = os.path.splitext(name)[0] if name.lower().endswith((*ALL_SUFFIXES, '.xml')) else name
        if found := files.find_ending(f'{stem}.xml'):
            names.append(found)
        else:
            unlabelled[name] = f'Line {number} of {path}'
    return names, unlabelled


def read_voc(path: str, images: str | None = None) -> Annotations:
    """Read a folder of XML files, or those that a list in ImageSets names.

    As in mmdet, 1 is taken from each coordinate, because VOC counts pixels from 1.
    """
    found = find_files(path := os.path.abspath(path), images)
    pairs, notes = _pair_with_images(found, is_whole=os.path.isdir(path))
    scales, damaged = read_scales(found.images, list(pairs))
    pairs = {file: pairs[file] for file, scale in zip(pairs, scales, strict=True) if scale[0]}
    scales = scales[scales[:, 0] > 0]
    notes += _check_scales(found.images, pairs, scales.tolist())
    counts = [len(record.objects) for record in pairs.values()]
    objects = [each for record in pairs.values() for each in record.objects]
    names = {name: index for index, name in enumerate(sorted({o.name for o in objects} - {''}))}
    boxes = np.array([each.box or [0] * 4 for each in objects], float).reshape(-1, 4)
    return Annotations.of(
        'voc',
        path,
        found.images,
        list(pairs),
        np.repeat(np.arange(len(pairs)), counts),
        class_names=list(names),
        notes=notes + damaged,
        label_files=Texts.of(record.path for record in pairs.values()),
        scales=scales,
        ids=np.array([number for count in counts for number in range(1, count + 1)], np.int64),
        classes=np.array([names.get(each.name, -1) for each in objects], np.int64),
        # Many tools count from 0, and their 0 stays on the image. Fractions stay, to be reported.
        boxes=np.where(
            (boxes >= 1) & (boxes.max(1, keepdims=True, initial=0) > 1), boxes - 1, boxes
        ),
        has_box=np.array([each.box is not None for each in objects], bool),
        is_crowd=np.array([each.is_difficult for each in objects], bool),
    )


def _pair_with_images(found: VocFiles, is_whole: bool) -> tuple[dict[str, _Record], list[Note]]:
    """Return each image's record. An XML file's own name counts before the name inside it."""
    by_stem: dict[str, list[str]] = {}
    for file in (files := list(walk_images(found.images))):
        by_stem.setdefault(_stem(file), []).append(file)
    pairs: dict[str, _Record] = {}
    notes = []
    for name in found.names:
        record = _read_record(os.path.join(found.labels, name))
        inside = os.path.join(os.path.dirname(name), record.file_name)
        matches = by_stem.get(_stem(name)) or by_stem.get(_stem(inside), [])
        if len(matches) > 1:
            named = [f for f in matches if os.path.basename(f) == record.file_name]
            if len(named) != 1:
                raise InputError(
                    f'{record.path} could belong to {matches[0]} or to {matches[1]}. Keep one.'
                )
            matches = named
        if not matches:
            notes.append(('no_image', record.path, 'has no image, and is left out'))
        elif (other := pairs.setdefault(matches[0], record)) is not record:
            raise InputError(f'Both {other.path} and {record.path} label {matches[0]}. Keep one.')
    if not pairs:
        raise InputError(
            f'{found.images} has no image for the {len(found.names):,} XML files of '
            f"{found.labels}. Give the images' folder as the source's `images`."
        )
    left_out = list(files) if is_whole else []
    for name, where in found.unlabelled.items():  # CVAT lists the images that have no object too.
        if _stem(name) not in by_stem:
            raise InputError(
                f'{where} names {name!r:.200}, which has no XML file in {found.labels} and no '
                'image. Remove the line, or add the files.'
            )
        left_out += by_stem[_stem(name)]
    for file in (file for file in left_out if file not in pairs):
        text = 'has no XML file, and is left out'
        notes.append(('no_labels', os.path.join(found.images, file), text))
    return pairs, notes


def _stem(name: str) -> str:
    """Return a name without its suffixes, of which 'a.jpg.xml' has two."""
    name = fold_name(name).removesuffix('.xml')
    return os.path.splitext(name)[0] if name.endswith(ALL_SUFFIXES) else name


def _check_scales(folder: str, pairs: dict[str, _Record], scales: list[list[float]]) -> list[Note]:
    """Note each declared size that is wrong. Refuse it if the boxes may refer to that size."""
    wrong = [
        (os.path.join(folder, file), record, scale)
        for (file, record), scale in zip(pairs.items(), scales, strict=True)
        if record.scale != scale and all(side > 1 for side in record.scale)
    ]
    # A box beyond its declared size shows that the tool wrote sizes which it didn't use.
    are_unused = not all(_fits(record, record.scale) for _, record, _ in wrong)
    notes = []
    for file, record, scale in wrong:
        text = 'is {:g}×{:g}, but its XML file says {:g}×{:g}'.format(*scale, *record.scale)
        is_larger = (np.array(scale) > np.multiply(record.scale, _TOLERANCE)).any()
        may_be_meant = not _fits(record, scale) or (is_larger and not are_unused)
        if record.objects and may_be_meant and _fits(record, record.scale):
            raise InputError(
                f'{file} {text}, and the boxes in {record.path} fit that size. The image may have '
                'been resized, or turned by its EXIF tag, after it was labelled. Correct the '
                'boxes, or restore the image. If the boxes are right, correct or remove <size>.'
            )
        notes.append(('wrong_size', file, f"{text}. The image's own size is used"))
    return notes


def _fits(record: _Record, scale: list[float]) -> bool:
    corners = np.array([each.box[2:] for each in record.objects if each.box]).reshape(-1, 2)
    return not (corners > np.multiply(scale, _TOLERANCE)).any()


def _read_record(path: str) -> _Record:
    from defusedxml import DefusedXmlException, ElementTree

    try:
        root: Element = ElementTree.fromstring(read_bytes(path, MAX_LABEL_BYTES).lstrip())
    except DefusedXmlException as error:
        raise InputError(
            f'{path} declares XML entities, which are not read. Remove them.'
        ) from error
    except InputError:
        raise
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"Can't read {path} as XML: {error!s:.200}.") from error
    for element in root.iter():
        element.tag = element.tag.rpartition('}')[2].lower()
    if root.tag != 'annotation':
        raise InputError(
            f'{path} begins with <{root.tag:.80}>, but a Pascal VOC file begins with <annotation>. '
            'Export the labels as Pascal VOC, COCO or YOLO.'
        )
    objects = []
    # Only an object's own fields count. Its <part> elements have names and boxes too.
    for each in root.iter('object'):
        box = each.find('bndbox')
        corners = None if box is None else [_number(box.findtext(name)) for name in _CORNERS]
        is_difficult = fold_name(each.findtext('difficult', '')) in ('1', '1.0', 'true', 'yes')
        objects.append(_Object(normalize_name(each.findtext('name', '')), corners, is_difficult))
    file_name = root.findtext('filename', '').strip().replace('\\', '/').rpartition('/')[2]
    scale = [_number(root.findtext(f'size/{side}')) for side in ('width', 'height')]
    return _Record(path, file_name, scale, objects)


def _number(text: str | None) -> float:
    try:
        number = float((text or '').replace(',', '.'))
    except ValueError:
        return math.nan
    return number if abs(number) < 2**31 else math.nan
