"""A file of named arrays, which all processes of a machine map into memory and so share."""

import ast
import mmap
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing import context, reduction
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

Arrays = dict[str, np.ndarray]

_ALIGNMENT = 64


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a line of text that describes the arrays, and then their bytes."""
    header = {name: (dtype_to_descr(array.dtype), array.shape) for name, array in arrays.items()}
    file.write(ascii(header).encode() + b'\n')
    for array in arrays.values():
        file.write(bytes(-file.tell() % _ALIGNMENT))
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def read_arrays(file: BinaryIO) -> Arrays:
    """Return a copy of the file's arrays. Raise ``ValueError`` if the file is not whole."""
    return _parse(file.read())


def map_arrays(file: BinaryIO) -> Arrays:
    """Return the file's arrays as ``MappedArray``s. Raise ``ValueError`` if it is not whole."""
    mapped = _MappedFile(os.dup(file.fileno()))
    return {name: mapped.array(name) for name in mapped.arrays}


def _parse(content: bytes | mmap.mmap) -> Arrays:
    end, arrays = content.find(b'\n') + 1, {}
    try:
        for name, (descr, shape) in ast.literal_eval(content[:end].decode()).items():
            start = end + -end % _ALIGNMENT
            arrays[name] = np.ndarray(shape, descr_to_dtype(descr), content, start)
            end = start + arrays[name].nbytes
    except (SyntaxError, TypeError, AttributeError) as error:
        raise ValueError('the file is damaged') from error
    if end != len(content):
        raise ValueError('the file is damaged')
    return arrays


class _MappedFile:
    """An open file. A spawned process inherits it, as its path may be deleted by then."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        _allow_more_files(descriptor)
        self.arrays = _parse(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))

    def array(self, name: str) -> 'MappedArray':
        array = self.arrays[name].view(MappedArray)
        array.origin = self, name
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (reduction.DupFd(self._descriptor),)


def _allow_more_files(descriptor: int) -> None:
    """Raise the limit on open files as it gets near. A hundred sources may reach the usual one."""
    import resource  # Windows lacks it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 4 * descriptor:
        with suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (2 * soft if hard < 0 else min(2 * soft, hard), hard)
            )


def _inherit(descriptor: Any) -> _MappedFile:
    return _MappedFile(descriptor.detach())


class MappedArray(np.ndarray):
    """A read-only array in a file. ``deepcopy`` and spawned workers share it, and don't copy it.

    Its slices, the results of arithmetic and all other pickles of it are plain arrays.
    """

    #: The file and the array's name in it. NumPy doesn't pass this on to views and copies.
    origin: tuple[_MappedFile, str] | None = None

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array) if array.ndim else array[()]

    def __deepcopy__(self, memo: Any) -> Any:
        return self if self.origin else np.array(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.origin and context.get_spawning_popen():
            return _MappedFile.array, self.origin
        return np.asarray(self).__reduce_ex__(protocol)
