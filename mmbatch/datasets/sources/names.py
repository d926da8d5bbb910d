"""Matches names regardless of letter case, spaces, hyphens and underscores."""

import difflib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from mmbatch.storage.text import fold_name, normalize_name

# A hyphen at either end is a sign, as in the grade 'A-'. Unicode has several hyphens and dashes.
_SEPARATORS = re.compile(r'(?<=[^\s_])[\s_\-\u2010-\u2015]+(?=[^\s_])|[\s_]+')
#: The wide letters and digits that Chinese and Japanese keyboards type, with their usual forms.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_SEVERAL = -2


@lru_cache(maxsize=2**16)
def name_key(name: str) -> str:
    """Return what two names must share to match. Numbers stay apart, so '1-2' is not '12'."""
    folded = fold_name(name).translate(_FULL_WIDTH)

    def joint(found: re.Match[str]) -> str:
        around = folded[: found.start()][-1:], folded[found.end() :][:1]
        return ' ' * all(map(str.isdigit, around))

    return _SEPARATORS.sub(joint, folded) or folded


class NameIndex:
    """Finds a name's position in a list.

    If the list has several names that match, such as 'A' and 'a', only the exact spelling is found.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int] = {}
        for name in names:
            self._append(name)

    def find(self, name: str) -> int:
        """Return the position, or -1."""
        position = self._loose.get(name_key(name), -1)
        return self._exact.get(normalize_name(name), -1) if position == _SEVERAL else position

    def __contains__(self, name: str) -> bool:
        return self.find(name) >= 0

    def add(self, name: str) -> None:
        """Append the name, unless it matches one in the list."""
        if name not in self:
            self._append(normalize_name(name))

    def _append(self, name: str) -> None:
        position, key = len(self.names), name_key(name)
        self.names.append(name)
        self._exact.setdefault(normalize_name(name), position)
        self._loose[key] = _SEVERAL if key in self._loose else position


def listed(names: Sequence[str], most: int = 12) -> str:
    """Quote the first names for a message."""
    more = f' and {len(names) - most:,} more' if names[most:] else ''
    return (', '.join(map(repr, names[:most])) or 'none') + more


def did_you_mean(name: str, names: Sequence[str]) -> str:
    """Return a sentence that suggests the most similar name, with a space before it, or ''."""
    by_key = {name_key(known)[:100]: known for known in names}
    close = difflib.get_close_matches(name_key(name)[:100], by_key, 1, 0.7)
    return f' Did you mean {by_key[close[0]]!r}?' if close else ''
