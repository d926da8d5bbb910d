"""The rules that find wrong labels in ``Annotations``, whichever dataset they came from."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mmbatch.datasets.checks.geometry import geometry_findings
from mmbatch.datasets.checks.labels import Finding, Level, indices_of
from mmbatch.datasets.formats.annotations import Annotations

#: For 'bbox', 'keypoints' and 'area', a mask of the rows in which that field reaches a loss.
InLoss = Mapping[str, np.ndarray]

_NOTE_LEVELS: dict[str, Level] = {'damaged_file': 'fault', 'no_image': 'fault'}


def label_findings(
    found: Annotations, in_loss: InLoss, skeleton: Sequence[str] = ()
) -> Iterator[Finding]:
    """``skeleton`` has the keypoints' names in the dataset's metainfo."""
    for kind, file, text in found.notes:
        yield Finding(kind, _NOTE_LEVELS.get(kind, 'doubt'), text, file=file)
    boxes = found.xywh if found.format == 'coco' else found.boxes
    for row in indices_of(~np.isfinite(found.boxes).all(1)):
        yield not_finite(found, row, 'bbox', boxes[row], in_loss)
    for row in indices_of(~np.isfinite(found.keypoints).all((1, 2))):
        yield not_finite(found, row, 'keypoints', found.keypoints[row], in_loss)
    for row in indices_of(found.image < 0):
        yield Finding.about(found, row, 'no_image', 'fault', 'has an image_id which no image has')
    for row in indices_of(found.classes < 0) if found.class_names else ():
        text = "has a class that the file doesn't list, or none"
        yield Finding.about(found, row, 'unknown_class', 'fault', text)
    yield from geometry_findings(found, keypoint_names(found, skeleton))


def keypoint_names(found: Annotations, skeleton: Sequence[str]) -> Sequence[str]:
    """Return the keypoints' names. The file's come first, as the metainfo may be the model's."""
    names = found.keypoint_names or skeleton
    return names if len(names) == found.keypoints.shape[1] else ()


def not_finite(
    found: Annotations, row: int, field: str, values: np.ndarray, in_loss: InLoss
) -> Finding:
    """Return the finding that a row's ``values`` in ``field`` aren't finite."""
    where = ''
    if field == 'keypoints':
        point = int(np.flatnonzero(~np.isfinite(values))[0]) // 3
        values, where = values[point], f' for keypoint {point}'
    shown = ', '.join(f'{value:g}' for value in values).replace('nan', 'NaN or null')
    text = f'has "{field}": {shown if len(values) == 1 else f"[{shown}]"}{where}'
    stops = field in in_loss and bool(in_loss[field][row])
    return Finding.about(found, row, 'not_finite', 'fault', text, stops)


def wrong_size(found: Annotations, image: int, width: float, height: float) -> Finding | None:
    """Return a finding if an image's own size is not the one that its annotation gives."""
    w, h = found.scales[image].tolist()
    if not (abs(w - width) >= 1 or abs(h - height) >= 1):
        return None
    text = f'is {width:g}×{height:g}, but its annotation says {w:g}×{h:g}'
    text += '. An EXIF tag may turn it' * ((w, h) == (height, width))
    is_rounded = abs(w - width) <= 1 + 0.02 * width and abs(h - height) <= 1 + 0.02 * height
    return Finding('wrong_size', 'fault', text, image, stops=not is_rounded)


def explain_wrong_size(file: str, finding: Finding, origin: str) -> str:
    """Return the message with which a run stops for a finding of ``wrong_size``."""
    return (
        f'{file} {finding.text}. If the image was resized or turned after it was labelled, the '
        f'labels in {origin} are in the wrong places. If they are right, correct or remove its '
        '"width" and "height" there. `mmbatch check` lists and draws such images.'
    )
