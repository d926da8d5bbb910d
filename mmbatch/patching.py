"""Helpers for patching another package: inside a context, or once it has been imported."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_ABSENT = object()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of ``owner`` inside this context, and restore the old one afterwards."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def when_imported(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Call ``patch`` on a module, now or once it is imported. Importing it here would be slow."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    _IMPORT_HOOK.waiting[name] = patch
    if _IMPORT_HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORT_HOOK)


class _ImportHook(MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[ModuleType], None]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        specs = (one.find_spec(name, path, target) for one in sys.meta_path if one is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.waiting[name](module)

            vars(spec.loader)['exec_module'] = execute_and_patch
        return spec


_IMPORT_HOOK = _ImportHook()
