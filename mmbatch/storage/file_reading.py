"""Reads a file from a disk or through one of MMEngine's file back ends, and retries on failure."""

import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple, TypeVar

from mmengine import fileio
from mmengine.fileio.backends import LocalBackend, backends, prefix_to_backends

from mmbatch.errors import DamagedFileError, InputError, ReadError

T = TypeVar('T')
#: The seconds to wait before each new attempt, after an error such as EIO or a lost connection.
LONG_PAUSES: tuple[float, ...] = (0.1, 0.5, 2, 8)
#: The same after an error that is usually final: the file is missing, forbidden or incomplete.
SHORT_PAUSES: tuple[float, ...] = (0.1, 0.5)
_USUALLY_FINAL = (
    DamagedFileError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError
)  # fmt: skip
#: Pauses are left out once they have been in vain for this many files. The data is then wrong, or
#: the dataset skips missing files. Each success takes a little off the count.
_MAX_IN_VAIN, _CREDIT_FOR_SUCCESS = 4, 0.001
_LOCAL_ARGS: tuple[object, ...] = (None, {}, {'backend': 'local'}, {'backend': 'disk'})
#: That count, for each kind of pauses.
_in_vain: dict[tuple[float, ...], float] = {}
_this_thread = threading.local()


class Backend(NamedTuple):
    """Where a loading transform reads from.

    Attributes:
        args: Its ``backend_args``, or its ``file_client_args``.
        is_file_client: Whether they are ``file_client_args``, which have a registry of their own.
    """

    args: dict[str, Any] | None = None
    is_file_client: bool = False

    def is_local(self, path: str) -> bool:
        if self.args not in _LOCAL_ARGS or '://' in path:
            return False
        # A user may have registered a back end in place of the local one.
        return self.is_file_client or {backends['local'], prefix_to_backends['']} == {LocalBackend}

    def instance(self, path: str) -> Any:
        """Return this thread's instance. The main thread has MMEngine's, as under the host."""
        if threading.current_thread() is threading.main_thread():
            if self.is_file_client:
                return fileio.FileClient.infer_client(self.args, path)
            return fileio.get_file_backend(path, backend_args=self.args, enable_singleton=True)
        instances, key = vars(_this_thread), repr((self, path.rpartition('://')[0]))
        if key not in instances and self.is_file_client:
            # FileClient gives all callers one instance, so only its class is taken from there.
            cls = type(fileio.FileClient.infer_client(self.args, path).client)
            args = {k: v for k, v in (self.args or {}).items() if k not in ('backend', 'prefix')}
            instances[key] = cls(**args)
        elif key not in instances:
            instances[key] = fileio.get_file_backend(path, backend_args=self.args)
        return instances[key]


def read_image_bytes(path: str | os.PathLike[str], backend: Backend | None = None) -> bytes:
    """Read a file once. With no ``backend``, it is a local one."""
    path = os.fspath(path)
    remote = None if backend is None or backend.is_local(path) else backend.instance(path)
    try:
        if remote is not None:
            # memcached returns a view of a buffer that the next read overwrites.
            return bytes(remote.get(path))
        with open(path, 'rb', buffering=0) as file:
            return file.read()
    except Exception as error:  # Each back end has exceptions of its own.
        reason = getattr(error, 'strerror', None) or f'{type(error).__name__}: {error}'
        raise ReadError(f"Can't read the image {path}: {reason}.") from error


def with_retries(action: Callable[[], T]) -> T:
    """Call ``action``. If it fails to read a file, or gets incomplete bytes, pause and call again.

    An error that has been through this function is not tried again by an outer call of it.
    """
    for attempt in count():
        try:
            result = action()
        except Exception as error:
            pauses = _pauses_after(error)
            in_vain = _in_vain.get(pauses, 0)
            if attempt >= len(pauses):
                if pauses:
                    _in_vain[pauses] = min(in_vain, _MAX_IN_VAIN) + 1
                vars(error)['was_retried'] = True
                raise
        else:
            for pauses, in_vain in list(_in_vain.items()):
                _in_vain[pauses] = max(in_vain - _CREDIT_FOR_SUCCESS, 0)
            break
        if in_vain < _MAX_IN_VAIN:
            time.sleep(pauses[attempt])
    return result


def error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and those that led to it. mmpose, for one, raises each error anew."""
    while error is not None:
        yield error
        error = error.__context__


def _pauses_after(error: Exception) -> tuple[float, ...]:
    errors = list(error_chain(error))
    if any('was_retried' in vars(one) for one in errors):
        return ()
    if any(isinstance(one, _USUALLY_FINAL) for one in errors):
        return SHORT_PAUSES
    frames = (frame for one in errors for frame, _ in traceback.walk_tb(one.__traceback__))
    modules = {str(frame.f_globals.get('__name__')) for frame in frames}
    if any(module.startswith('mmengine.fileio') for module in modules) or any(
        isinstance(one, (ReadError, ConnectionError, TimeoutError)) or getattr(one, 'errno', None)
        for one in errors
    ):
        return LONG_PAUSES
    # These are the ways in which Pillow and the hosts' loaders fail on incomplete bytes.
    is_undecoded = isinstance(error, OSError) or 'mmcv.transforms.loading' in modules
    return SHORT_PAUSES if is_undecoded and not isinstance(error, InputError) else ()
