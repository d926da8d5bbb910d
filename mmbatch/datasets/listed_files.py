"""Finds on the disk the images that a list names."""

import os

from mmbatch.storage.text import loose_name


class ListedFiles:
    """Finds listed paths with one look at each folder, rather than one at each file."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.exact: dict[str, set[str]] = {}
        self.loose: dict[str, dict[str, list[str]]] = {}

    def find(self, listed: str) -> str | None:
        folder, slash, name = listed.rpartition('/')
        if name in self.exact.get(folder + slash, ()):
            return listed
        path = os.path.normpath(listed.replace('\\', '/'))
        if os.path.isabs(path):
            path = os.path.relpath(path, self.root)
        found = ''
        for part in path.split(os.sep):
            spelled = part if part == '..' else self._spelling(found, part)
            if spelled is None:
                return None
            found += f'{spelled}/'
        return found[:-1]

    def _spelling(self, folder: str, name: str) -> str | None:
        if folder not in self.exact:
            path = os.path.join(self.root, folder)
            self.exact[folder] = set(os.listdir(path)) if os.path.isdir(path) else set()
        if name in self.exact[folder]:
            return name
        if folder not in self.loose:
            self.loose[folder] = {}
            for present in self.exact[folder]:
                self.loose[folder].setdefault(loose_name(present), []).append(present)
        matches = self.loose[folder].get(loose_name(name), [])
        return matches[0] if len(matches) == 1 else None
