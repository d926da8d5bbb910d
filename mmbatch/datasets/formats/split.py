"""Says where one split of an export is, and knows the names that splits go by."""

import re
from dataclasses import dataclass

SPLIT_NAMES = {
    **dict.fromkeys(('train', 'training'), 'train'),
    **dict.fromkeys(('val', 'valid', 'validation', 'dev', 'eval'), 'val'),
    **dict.fromkeys(('test', 'testing'), 'test'),
}


@dataclass(frozen=True)
class Split:
    """One split of an export, found but not yet read.

    Attributes:
        format: As in ``Annotations``.
        path: The absolute path of its annotation file, list or folder.
        name: 'train', 'val' or 'test'. It chooses among the splits that ``path`` may hold.
        images: The folder of its images, if the user gave one.
        missing: If the export lacks the split, the error message for whoever uses it.
    """

    format: str
    path: str
    name: str = 'train'
    images: str | None = None
    missing: str | None = None


def words_of(name: str) -> list[str]:
    """Return the words in a file's name, in lower case: 'instances_Train2017' has two."""
    return [word.lower() for word in re.findall(r'[A-Z]+(?![a-z])|[A-Z]?[a-z]+', name)]


def split_in(name: str) -> str | None:
    """Return the split that a file's name mentions, which may also be 'trainval'."""
    words = words_of(name)
    splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
    if 'trainval' in words or {'train', 'val'} <= set(splits):
        return 'trainval'
    return splits[0] if splits else None
