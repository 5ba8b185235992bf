"""Files that a job appends to, as a part of its state."""

from __future__ import annotations

import ctypes
import gc
import io
import itertools
import math
import os
import shutil
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import xxhash

from relume._storage.system import System
from relume.errors import _OptionError

_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 8 << 20, 32, 64 << 10
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def _sync_with_name(path: str) -> None:
    with (system := System()).opened(path, os.O_RDONLY) as descriptor:
        system.sync_file(descriptor)
    with suppress(OSError):  # the folder is the program's, and may not be readable
        system.sync_folder(os.path.dirname(path))


def _is_plain_file(value: Any) -> bool:
    """False for a compressed one, which can't be cut at a flush."""
    inner = value.buffer if type(value) is io.TextIOWrapper else value
    return type(inner) in _FILES and isinstance(getattr(inner, "name", None), (str, bytes, os.PathLike))


def _path_of(file: Any) -> Any:
    """Its `name` may be relative to a working directory that the program has left."""
    with suppress(OSError, ValueError):
        return os.readlink(f"/proc/self/fd/{file.fileno()}")
    return file.name


def is_appending(value: Any) -> bool:
    """Whether it is an ordinary file that was opened with "a"."""
    with suppress(ValueError):  # it has been detached
        return type(value) in _FILES and _is_plain_file(value) and "a" in getattr(value, "mode", "")
    return False


class Output(ABC):
    """Something that grows at its end. Its length counts bytes or rows."""

    path: str
    name: str
    """The path, and for a part of a file, which."""
    unit, unit_bytes = "bytes", 1

    @abstractmethod
    def flush(self) -> None:
        """Make all that the job has written durable."""

    @abstractmethod
    def length(self) -> int: ...

    @abstractmethod
    def _read(self, start: int, end: int) -> bytes: ...

    @abstractmethod
    def _copy_out(self, start: int, side: str) -> None: ...

    @abstractmethod
    def _truncate(self, length: int) -> None: ...

    @abstractmethod
    def _copy_in(self, side: str) -> None: ...

    def remove_if_empty(self) -> None:  # noqa: B027
        """A script may write its header only where there is no file."""

    def follow(self) -> None:  # noqa: B027
        """Have the job's handles go on from its present end."""

    def checksum(self, length: int) -> str:
        """Of its first part. That of a long one goes by samples, which include both ends."""
        size = max(_SAMPLE_BYTES // self.unit_bytes, 1)
        starts = {(length - size) * at // (_SAMPLES - 1) for at in range(_SAMPLES)}
        if length * self.unit_bytes <= _WHOLE_BYTES:
            starts = set(range(0, length, size))
        checksum = xxhash.xxh3_128()
        for start in sorted(starts):
            checksum.update(self._read(start, min(start + size, length)))
        return checksum.hexdigest()

    def mark(self) -> dict[str, Any]:
        """Where it ends now."""
        self.flush()
        return {"name": self.name, "length": (length := self.length()), "checksum": self.checksum(length)}

    def doubt(self, mark: dict[str, Any]) -> str | None:
        """How it fails to start with what it had at that mark."""
        self.flush()
        if (length := self.length()) < mark["length"]:
            return f"has {length} {self.unit}, and had {mark['length']}"
        return None if self.checksum(mark["length"]) == mark["checksum"] else "has other contents than it had"

    def cut(self, length: int) -> str:
        """Move what lies past that length to a file beside it, whose path it returns."""
        side = next(each for at in itertools.count(1) if not os.path.lexists(each := f"{self.path}.cut{at}"))
        self._copy_out(length, side)
        _sync_with_name(side)
        self._truncate(length)
        self.flush()
        return side

    def put_back(self, side: str) -> None:
        """Undo a cut."""
        self._copy_in(side)
        self.flush()
        os.unlink(side)


class _File(Output):
    """A file of bytes."""

    def __init__(self, path: Any, handle: Any = None) -> None:
        self.name = self.path = os.path.realpath(os.fsdecode(path))
        self._handles = weakref.WeakSet([] if handle is None else [handle])
        self._descriptors: list[int] = []
        self._searches = handle is None

    def _open_handles(self) -> list[Any]:
        """With only a path, the program may have rows waiting in a buffer that we have not been shown."""
        if self._searches:
            descriptors = [each for each in map(int, os.listdir("/dev/fd")) if self._is_open_as(each)]
            known = {each.fileno() for each in self._handles if not each.closed}
            if descriptors != self._descriptors or not known <= {*descriptors} or len(known) < len(self._handles):
                files = (each for each in (gc.get_objects() if descriptors else ()) if type(each) in _FILES)
                self._handles = weakref.WeakSet(each for each in files if self._is_open_as(each))
                self._descriptors = descriptors
            if descriptors:
                ctypes.CDLL(None).fflush(None)
        return sorted((each for each in self._handles if not each.closed), key=lambda each: _FILES.index(type(each)))

    def _is_open_as(self, handle: Any) -> bool:
        with suppress(OSError, ValueError):
            return os.path.samestat(os.fstat(handle if type(handle) is int else handle.fileno()), os.stat(self.path))
        return False

    def flush(self) -> None:
        for handle in self._open_handles():
            handle.flush()
        with suppress(FileNotFoundError):
            _sync_with_name(self.path)

    def remove_if_empty(self) -> None:
        if not (self.length() or self._open_handles() or self._descriptors):
            os.unlink(self.path)

    def follow(self) -> None:
        for handle in self._open_handles():
            if handle.writable():
                handle.seek(0, os.SEEK_END)

    def length(self) -> int:
        return os.path.getsize(self.path) if os.path.exists(self.path) else 0

    def _read(self, start: int, end: int) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(end - start)

    def _copy_out(self, start: int, side: str) -> None:
        with open(self.path, "rb") as file, open(side, "xb") as copy:
            shutil.copymode(self.path, side)
            file.seek(start)
            shutil.copyfileobj(file, copy)

    def _truncate(self, length: int) -> None:
        os.truncate(self.path, length)

    def _copy_in(self, side: str) -> None:
        with open(side, "rb") as copy, open(self.path, "ab") as file:
            shutil.copyfileobj(copy, file)


class _Rows(Output):
    """An HDF5 dataset, along the axis that can grow."""

    unit = "rows"

    def __init__(self, dataset: Any) -> None:
        growing = [at for at, most in enumerate(dataset.maxshape) if most is None or most > dataset.shape[at]]
        if not growing or dataset.chunks is None:
            raise _OptionError(f"the dataset {dataset.name} can't grow. Create it with maxshape=(None, ...).")
        self._dataset, self._axis, self._inside, self._opener = dataset, growing[0], dataset.name, type(dataset.file)
        self.path = os.path.abspath(dataset.file.filename)
        self.name = f"{self.path}:{dataset.name}"
        self.unit_bytes = max(
            dataset.dtype.itemsize * math.prod(dataset.shape[: self._axis] + dataset.shape[self._axis + 1 :]), 1
        )

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        if self._dataset:
            yield self._dataset
        else:  # the script has closed its file
            with self._opener(self.path, "r+") as file:
                yield file[self._inside]

    def _between(self, start: int, end: int | None) -> tuple[slice, ...]:
        return (*[slice(None)] * self._axis, slice(start, end))

    def flush(self) -> None:
        if self._dataset:
            self._dataset.file.flush()
        _sync_with_name(self.path)

    def length(self) -> int:
        with self._opened() as dataset:
            return int(dataset.shape[self._axis])

    def _read(self, start: int, end: int) -> bytes:
        with self._opened() as dataset:
            rows = dataset[self._between(start, end)]
        return (
            repr([np.asarray(each).tolist() for each in rows.flat]).encode()
            if rows.dtype.hasobject
            else bytes(rows.tobytes())
        )

    def _append(self, source: Any, start: int, target: Any) -> None:
        size = max(_WHOLE_BYTES // self.unit_bytes, 1)
        for at in range(start, source.shape[self._axis], size):
            rows, end = source[self._between(at, at + size)], target.shape[self._axis]
            target.resize(end + rows.shape[self._axis], self._axis)
            target[self._between(end, None)] = rows

    def _copy_out(self, start: int, side: str) -> None:
        with self._opened() as dataset, self._opener(side, "x") as file:
            shape = [0 if at == self._axis else each for at, each in enumerate(dataset.shape)]
            self._append(
                dataset, start, file.create_dataset(self._inside, shape, dataset.dtype, maxshape=dataset.maxshape)
            )

    def _truncate(self, length: int) -> None:
        with self._opened() as dataset:
            dataset.resize(length, self._axis)

    def _copy_in(self, side: str) -> None:
        with self._opened() as dataset, self._opener(side, "r") as file:
            self._append(file[self._inside], 0, dataset)


class Appended:
    """A file that the job appends to, as a part of its state: a path, an open file, or a resizable h5py dataset.

        ckpt.track(series=relume.Appended("series.csv"))

    A save records its length, and a resume cuts it back to that, so each row is there once. What is cut off goes to a
    file beside it.
    """

    __module__ = "relume"

    def __init__(self, target: Any) -> None:
        self._output: Output
        if isinstance(target, (str, bytes, os.PathLike)):
            self._output = _File(target)
        elif type(target) in _FILES and _is_plain_file(target):
            self._output = _File(_path_of(target), target)
        elif hasattr(target, "maxshape"):
            self._output = _Rows(target)
        else:
            raise _OptionError(
                f"Appended takes a path, a file from open(), or a resizable h5py dataset, not {target!r}. "
                "For a compressed file, give its path, and close it before each step ends."
            )
        if os.path.exists(self._output.path) and not os.path.isfile(self._output.path):
            raise _OptionError(f"{self._output.path} is no ordinary file, so it can't be cut back")

    def __repr__(self) -> str:
        return f"Appended({self._output.name!r})"


def output_of(value: Any) -> Output | None:
    """For an `Appended`, or a file that was opened to append."""
    if isinstance(value, Appended):
        return value._output
    return _File(path, value) if is_appending(value) and os.path.isfile(path := _path_of(value)) else None


def choose_mark(marks: list[Any], live: Any) -> Any:
    """Of several ranks' marks, the one for that file."""
    name = getattr(output_of(live), "name", None)
    return max(marks, key=lambda each: (each["name"] == name, each["length"]))
