"""A source file as mapped memory, and the members of a zip file as parts of that."""

from __future__ import annotations

import io
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np

from relume._format.document import FormatError
from relume._storage import Bytes
from relume.errors import CheckpointError

ZIP = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Mapped(NamedTuple):
    """A file's bytes, both as a stream and as memory. The memory outlives the stream."""

    stream: IO[bytes]
    data: Bytes

    @classmethod
    def of(cls, data: bytes) -> Mapped:
        return cls(io.BytesIO(data), np.frombuffer(data, np.uint8))

    def part(self, start: int, size_bytes: int) -> Bytes:
        if not 0 <= start <= start + size_bytes <= len(self.data):
            raise FormatError("it is cut short")
        return self.data[start : start + size_bytes]


@contextmanager
def mapped(path: str) -> Iterator[Mapped]:
    """The file at `path`."""
    with open(path, "rb") as stream:
        if not stream.peek(1):
            raise FormatError(f"{path} is empty")
        yield Mapped(stream, np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which of a folder's files is damaged."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None


class Zip:
    """A zip file. Only a compressed member is held in memory."""

    def __init__(self, file: Mapped) -> None:
        try:
            self._zip = zipfile.ZipFile(file.stream)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise FormatError(
                f"its zip directory is missing or garbled, as when a file is cut short ({error})"
            ) from None
        self._file = file
        self.members = {each.filename: each for each in self._zip.infolist() if not each.is_dir()}

    def read(self, name: str) -> Bytes:
        """A member's bytes, once they have passed its checksum."""
        if (member := self.members.get(name)) is None:
            raise FormatError(f"it lacks its part {name}")
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
            try:
                return np.frombuffer(self._zip.read(member), np.uint8)
            except (NotImplementedError, RuntimeError) as error:
                raise CheckpointError(
                    f"{name} can't be unpacked: {error}. Pack it again with no password and no compression."
                ) from None
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise FormatError(f"its part {name} can't be unpacked ({error})") from None
        magic, *lengths = _LOCAL_HEADER.unpack(self._file.part(member.header_offset, _LOCAL_HEADER.size).data)
        data = self._file.part(member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.file_size)
        if magic != ZIP or (member.CRC and zlib.crc32(data.data) != member.CRC):  # torch can be told to write none
            raise FormatError(f"its part {name} fails its checksum")
        return data
