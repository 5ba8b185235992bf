"""torch.save's three forms: a zip file, a row of pickles (before version 1.6), and a tar file (before 0.2).

torch's restricted loader refuses a whole file for one object, and any pickle protocol but 2. Its other loader runs
code. So the files are taken apart here.
"""

from __future__ import annotations

import functools
import io
import re
import struct
import sys
import tarfile
from typing import Any

from relume._convert.importers import pickles
from relume._convert.importers.files import ZIP, Mapped, Zip
from relume._convert.importers.pickles import Call, name_of, stand_in
from relume._convert.importers.rebuilding import Build, as_bytes
from relume._convert.importers.torch_values import Storage, Views, storage_dtype
from relume._format.document import FormatError
from relume.errors import _OptionError

_MAGIC = 0x1950A86A20F9469CFC6C
_REFERENCE = stand_in("storage")
_AS_TEXT = re.compile(r"\('storage', <class '([\w.]+)'>, '(\w+)', '[^']*', (\d+)")
"""Protocol 0 writes a reference as its text."""


def load(file: Mapped) -> Any:
    """What was saved, with a `LazyTensor` for each tensor and an `Unread` for whatever is not data."""
    try:
        if file.data[:4].tobytes() == ZIP:
            return _load_zip(Zip(file))
        return _load_tar(file) if _is_tar(file) else _load_row(file)
    except (FormatError, _OptionError):
        raise
    except (ValueError, TypeError, LookupError, struct.error, tarfile.TarError) as error:
        raise FormatError(f"it is cut short or garbled ({str(error)[:100]})") from None


def _is_tar(file: Mapped) -> bool:
    return file.data[257:262].tobytes() == b"ustar" and file.data[0] != 0x80


def _refer(reference: Any) -> Any:
    if isinstance(reference, str) and (found := _AS_TEXT.match(reference)):
        reference = "storage", stand_in(found[1]), found[2], "cpu", int(found[3]), None
    if isinstance(reference, str):
        return stand_in(reference.partition("<class '")[2].partition("'")[0] or "reference")
    return reference[1] if reference[0] == "module" else _REFERENCE(*reference[1:])


def _load_zip(archive: Zip) -> Any:
    name = min((each for each in archive.members if each.rpartition("/")[2] == "data.pkl"), key=len, default=None)
    if name is None:
        raise _OptionError(
            "it is a zip file, but neither torch.save's nor NumPy's. Unpack it, and import what it holds."
        )
    top = name.removesuffix("data.pkl")
    if f"{top}constants.pkl" in archive.members:
        raise _OptionError("it is a TorchScript program. Load it yourself if you trust it, and save its state_dict().")
    read = functools.cache(archive.read)
    order = read(f"{top}byteorder").tobytes().decode() if f"{top}byteorder" in archive.members else "little"

    def storage(call: Call, build: Build) -> Storage:
        return Storage(read(f"{top}data/{call.arguments[1]}"), storage_dtype(name_of(call.arguments[0])))

    record = pickles.load(io.BytesIO(read(name).data), _refer)
    return Views(order != sys.byteorder).rebuilder({_REFERENCE.name: storage}).build(record)


def _next_storage(file: Mapped, kind: Any) -> Storage:
    """A count of items, and then those."""
    dtype, [count] = storage_dtype(name_of(kind)), struct.unpack("<q", file.stream.read(8))
    storage = Storage(file.part(file.stream.tell(), count * dtype.itemsize), dtype)
    file.stream.seek(len(storage.data), io.SEEK_CUR)
    return storage


def _part_of(storage: Storage, start: int, count: int) -> Storage:
    item_bytes = storage.dtype.itemsize
    return Storage(storage.data[start * item_bytes : (start + count) * item_bytes], storage.dtype)


def _load_row(file: Mapped) -> Any:
    views, first = Views(sys.byteorder != "little"), pickles.load(file.stream)
    if type(first) is not int or first != _MAGIC:  # from pickle.dump, in which each storage is a file of this form
        return views.rebuilder({"torch.storage._load_from_bytes": _embedded}).build(first)
    kinds = {}

    def refer(reference: Any) -> Any:
        if isinstance(found := _refer(reference), Call):
            kinds[found.arguments[1]] = found.arguments[0]
        return found

    _, _, record, keys = (pickles.load(file.stream, refer) for _ in range(4))
    storages = {key: _next_storage(file, kinds[key]) for key in keys}

    def storage(call: Call, build: Build) -> Storage:
        if call.arguments[1] not in storages:
            raise FormatError("it lacks one of its storages")
        whole, part = storages[call.arguments[1]], call.arguments[4]
        return whole if part is None else _part_of(whole, *part[1:])

    return views.rebuilder({_REFERENCE.name: storage}).build(record)


def _embedded(call: Call, build: Build) -> Any:
    return _load_row(Mapped.of(bytes(as_bytes(build(call.arguments[0])))))


def _load_tar(file: Mapped) -> Any:
    stream, views, known = file.stream, Views(sys.byteorder != "little"), dict[int, Any]()
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        starts = {each.name: each.offset_data for each in archive}
    if not starts.keys() >= {"storages", "tensors", "pickle"}:
        raise _OptionError("it is a tar file, but not torch.save's. Unpack it, and import what it holds.")
    stream.seek(starts["storages"])
    for _ in range(pickles.load(stream)):
        key, _, kind = pickles.load(stream)
        known[key] = _next_storage(file, kind)
    for key, whole, start, count in pickles.load(stream):
        known[key] = _part_of(known[whole], start, count)
    stream.seek(starts["tensors"])
    for _ in range(pickles.load(stream)):
        key, storage, _ = pickles.load(stream)
        [axes] = struct.unpack("<i4x", stream.read(8))
        *numbers, offset = struct.unpack(f"<{2 * axes + 1}q", stream.read(16 * max(axes, 0) + 8))
        known[key] = views.view(known[storage], offset, numbers[:axes] or [0], numbers[axes:] or [1])
    stream.seek(starts["pickle"])
    record = pickles.load(stream, lambda key: key[0] if type(key) is tuple else known[int(key)])
    return views.rebuilder({}).build(record)
