"""Tells left keypoints from right ones by their names, and finds likely left-right swaps."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

_SIDES = {'left': 'left', 'l': 'left', 'right': 'right', 'r': 'right'}
#: Pairs whose left-to-right lines point the same way in any pose.
_RIGID = (('eye', 'ear'), ('shoulder', 'hip'), ('eye', 'shoulder'), ('ear', 'shoulder'))
#: Each limb bone, with its parent bone.
_LIMBS = (
    (('shoulder', 'elbow'), ('shoulder', 'hip')),
    (('elbow', 'wrist'), ('shoulder', 'elbow')),
    (('hip', 'knee'), ('shoulder', 'hip')),
    (('knee', 'ankle'), ('hip', 'knee')),
)


def side_and_part(name: str) -> tuple[str | None, str]:
    """Split a name such as left_eye, L_Eye or leftEye into its side (or None) and the rest."""
    words = [word.lower() for word in re.findall(r'[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+', name)]
    side = next((_SIDES[word] for word in words if word in _SIDES), None)
    return side, ' '.join(word for word in words if word not in _SIDES)


def swapped_sides(keypoints: np.ndarray, names: Sequence[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each sign of a swap, with a mask of the (M, K, 3) ``keypoints`` that show it.

    Where all of a body is swapped, only a face shows it: the rest looks as it would from behind.
    """
    indices = {side_and_part(name): index for index, name in enumerate(names)}

    def point(side: str | None, part: str) -> np.ndarray:
        """Return the keypoint of each annotation as x + iy, or NaN where it has no label."""
        if (side, part) not in indices:
            return np.full(len(keypoints), np.nan, np.complex64)
        x, y, visibility = keypoints[:, indices[side, part]].T
        return np.where(visibility > 0, x + 1j * y, np.nan)

    parts = {part for pair in (*_RIGID, *(bone for bone, _ in _LIMBS)) for part in pair}
    left, right = ({part: point(side, part) for part in parts} for side in ('left', 'right'))
    across = {part: left[part] - right[part] for part in parts}
    # With the eyes level and the left one on our right, the nose is below them.
    nose = (point(None, 'nose') - (left['eye'] + right['eye']) / 2) / across['eye']
    is_clear = (abs(across['eye']) >= 4) & (abs(nose.real) < 0.75)
    yield (
        'has a mirrored face: its left eye is where the right one belongs',
        is_clear & (nose.imag < -0.2),
    )

    def length(upper: str, lower: str) -> np.ndarray:
        return (abs(left[upper] - left[lower]) + abs(right[upper] - right[lower])) / 2

    for upper, lower in _RIGID:
        rotation = across[upper] / across[lower]
        # Seen from the side, a pair is narrow and may point either way.
        least = np.maximum((0.2 if upper == 'shoulder' else 0.1) * length(upper, lower), 4)
        is_wide = np.minimum(abs(across[upper]), abs(across[lower])) > least
        yield _crossed(upper, lower), is_wide & (rotation.real < -0.7 * abs(rotation))
    for (upper, lower), other in _LIMBS:
        crosswise = (abs(left[upper] - right[lower]) + abs(right[upper] - left[lower])) / 2
        # Folded arms and crossed legs cross too, but their bones are no longer than usual.
        is_long = length(upper, lower) > (1.0 if 'hip' in other[1] else 1.3) * length(*other)
        yield _crossed(upper, lower), is_long & (crosswise < 0.7 * length(upper, lower))


def _crossed(upper: str, lower: str) -> str:
    return f'has left and right one way round at its {upper}s, and the other at its {lower}s'
