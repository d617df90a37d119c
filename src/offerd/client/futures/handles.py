"""Pickling a shared value, and the handle that stands for it in calls."""

import errno
import operator
import os
import pickle
import pkgutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, Self, TypeVar

import cloudpickle

from offerd.client.futures.remote import KEY_BYTES, sealed_file

T = TypeVar("T")

INLINE_BYTES = 1 << 16  # A smaller value travels with each call, so that it does not cost each process an open file.
ALIGNMENT = 64  # Of each array, for vector instructions.

_noted: ContextVar[list["Shared"]] = ContextVar("noted")


class Shared:
    """What `ClusterExecutor.share` returns. `size` is the bytes of the pickled value."""

    def __init__(self, owner: object, key: bytes, size: int, nested: list["Shared"], loading: tuple[Any, ...]) -> None:
        self.owner, self.size, self.nested = owner, size, nested
        self.key = key  # Empty if the value travels with each call.
        self._loading = loading  # What `__reduce__` returns.

    def __repr__(self) -> str:
        return f"<Shared value of {self.size:,} bytes>"

    def __reduce__(self) -> tuple[Any, ...]:
        if (noted := _noted.get(None)) is None:
            raise pickle.PicklingError("The handle of a shared value can be given only to its executor's calls.")
        noted += [*self.nested, self]
        return self._loading

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self


def noting_handles(dump: Callable[[object], T], value: object) -> tuple[T, list[Shared]]:
    """Pickle the value, and list the handles in it, with those that are in their values."""
    handles: list[Shared] = []
    token = _noted.set(handles)
    try:
        return dump(value), handles
    finally:
        _noted.reset(token)


def write_value(value: object, owner: object, cache: bool) -> tuple[Shared, int | None]:
    """The value's handle, and its file unless it is small. The file has the pickle, and then each array's memory."""
    pieces: list[Any] = []
    arrays: list[pickle.PickleBuffer] = []
    try:
        pickler = _ValuePickler(SimpleNamespace(write=pieces.append), buffer_callback=arrays.append)
        nested = list(dict.fromkeys(noting_handles(pickler.dump, value)[1]))
    except Exception as error:
        raise pickle.PicklingError(f"The value cannot be sent to a worker: {error}") from error
    buffers, size = [it.raw() for it in arrays], sum(map(len, pieces))
    if not cache and (total := size + sum(map(len, buffers))) < INLINE_BYTES:
        load = partial(pickle.loads, buffers=list(map(bytes, buffers)))
        return Shared(owner, b"", total, nested, (load, (b"".join(pieces),))), None
    spans = [(0, size)]
    for buffer in buffers:
        start = size + -size % ALIGNMENT
        pieces += bytes(start - size), buffer
        spans.append((start, size := start + len(buffer)))
    try:
        file = sealed_file(pieces)
    except OSError as error:
        if error.errno == errno.EMFILE:
            error.add_note("Each shared value is an open file. Share several in one list, or raise `ulimit -n`.")
        raise
    key, is_cached = os.urandom(KEY_BYTES), cache or type(value) in (bytes, str)
    return Shared(owner, key, size, nested, (operator.call, (_WorkersLoader(), key, spans, is_cached))), file


def is_array(value: Any) -> bool:
    """Whether it is an array of NumPy's that workers can read in place."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) in (numpy.ndarray, numpy.memmap) and not value.dtype.hasobject


class _WorkersLoader:
    """Is unpickled as the worker's function that loads a shared value. A worker cannot import offerd."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, ("__main__:shared_values.load",)


class _ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """NumPy would put a slice, an array of times or a mapped file into the pickle, which each call copies."""
        if not is_array(value):
            return super().reducer_override(value)
        numpy = sys.modules["numpy"]
        array = numpy.asarray(value, order="F" if value.flags.f_contiguous else "C")
        if array.dtype.kind in "mM":
            return numpy.ndarray.view, (array.view("i8"), array.dtype)
        return array.__reduce_ex__(self.proto)
