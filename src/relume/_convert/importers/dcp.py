"""A folder from torch.distributed.checkpoint.

Its metadata is a pickle. Each name that DCP puts there is answered with an inert stand-in, and any
other is refused, so nothing that the file names is imported or called.
"""

from __future__ import annotations

import io
import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import torch

from relume._convert.importers import pickles, safetensors, torch_save
from relume._convert.importers.files import Mapped
from relume._convert.importers.source import LazyTensor
from relume._format.document import FormatError
from relume._format.manifest import check_extent
from relume._plan.boxes import tiling_fault
from relume._storage import Bytes, Folder
from relume.errors import CheckpointError

_MAX_METADATA_BYTES = 4 << 30
_MAX_ITEMS = 1 << 20
_CACHED_CHUNKS = 4
_METADATA = "torch.distributed.checkpoint.metadata"
_INERT = (
    *(f"{_METADATA}.{name}" for name in ("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties")),
    *(f"{_METADATA}.{kind}StorageMetadata" for kind in ("Tensor", "Bytes", "Chunk")),
    f"{_METADATA}._MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
)
_ALLOWED: dict[str, Any] = {
    "torch.Size": tuple,
    "collections.OrderedDict": OrderedDict,
    **{f"torch.{name}": each for name, each in vars(torch).items() if isinstance(each, torch.dtype)},
    **{name: pickles.stand_in(name) for name in _INERT},
}


def _allowed(name: str) -> Any:
    if name not in _ALLOWED:
        raise CheckpointError(
            f"DCP's metadata names {name}, which is not on the allow-list, since loading it could run code. If you "
            "trust it, load it with torch and import a torch.save file of it."
        )
    return _ALLOWED[name]


class _Item(NamedTuple):
    """A range of a data file. It holds a value or a chunk in torch.save's format, or a chunk's safetensors header."""

    key: str
    file: str
    offset: int
    size_bytes: int


class _Reader:
    """A reader of DCP's data files, which keeps the last few chunks."""

    def __init__(self, folder: Folder, files: Mapping[str, int]) -> None:
        self._folder, self._files = folder, files
        self._header = cache(self._read_header)
        self._turn = threading.Lock()
        self._chunk = lru_cache(_CACHED_CHUNKS)(self.load)

    def load(self, item: _Item) -> Any:
        if safetensors.is_header(self._folder.read(item.file, item.offset, 9).tobytes()):
            return self._header(item.file, item.offset).get(item.key)
        try:
            return torch_save.load(Mapped.of(self._folder.read(item.file, item.offset, item.size_bytes).tobytes()))
        except FormatError as error:
            raise FormatError(f"{item.key} in {item.file}: {error}") from None

    def _read_header(self, file: str, offset: int) -> dict[str, LazyTensor]:
        return safetensors.read_at(self._folder, file, offset, self._files[file], [])[0]

    def read(self, item: _Item, dtype: str, shape: Sequence[int], start: int, out: Bytes) -> None:
        try:
            with self._turn:
                chunk = self._chunk(item)
            if not isinstance(chunk, LazyTensor) or (chunk.dtype, list(chunk.shape)) != (dtype, list(shape)):
                raise FormatError(f"{item.key} in {item.file} is not what the metadata says")
        except FormatError as error:
            raise CheckpointError(
                f"{self._folder.location} is damaged: {error}. Copy it again, or import another checkpoint."
            ) from None
        chunk.pieces[0][1](start, out)


def read(folder: Folder, name: str, files: Mapping[str, int]) -> dict[Any, Any]:
    """The state that was given to `dcp.save`, nested as it was."""
    data = folder.read(name, 0, _MAX_METADATA_BYTES).tobytes()
    try:
        metadata = pickles.load(io.BytesIO(data), answer=_allowed)
    except FormatError as error:
        raise FormatError(f"{name} is not DCP's metadata: {error}") from None
    try:
        return _rebuild(_Reader(folder, files), metadata.state, files)
    except (CheckpointError, FormatError, OSError):
        raise
    except Exception as error:  # a pickle can have any shape
        raise FormatError(f"{name} is not DCP's metadata ({type(error).__name__}: {str(error)[:100]})") from None


def _item(key: str, fields: dict[str, Any], files: Mapping[str, int]) -> _Item:
    item = _Item(key, fields["relative_path"], fields["offset"], fields["length"])
    if item.file not in files:  # which also keeps a path from leading out of the folder
        raise FormatError(f"its metadata names {item.file}, which the folder does not hold")
    if not 0 <= item.offset <= item.offset + item.size_bytes <= files[item.file]:
        raise FormatError(f"{item.file} is cut short")
    if fields.get("transform_descriptors"):
        raise CheckpointError(
            f"{key} was saved through a DCP extension, such as compression. Save it again without that."
        )
    return item


def _rebuild(reader: _Reader, metadata: dict[str, Any], files: Mapping[str, int]) -> dict[Any, Any]:
    items = {
        (index.state["fqn"], index.state.get("offset")): _item(index.state["fqn"], stored.state, files)
        for index, stored in metadata["storage_data"].items()
    }
    if twice := [item for item, count in Counter(items.values()).items() if count > 1 and item.size_bytes]:
        raise CheckpointError(
            f"DCP's safetensors form has kept only one of a rank's chunks of {twice[0].key}. Save it again in DCP's "
            "default form."
        )
    paths = metadata.get("planner_data") or {}
    root: dict[Any, Any] = {}
    for key, described in metadata["state_dict_metadata"].items():
        value = _tensor(reader, key, described.state, items) if described.state else reader.load(items[key, None])
        _insert(root, paths.get(key, (key,)), value)
    return root


def _tensor(reader: _Reader, key: str, fields: dict[str, Any], items: Mapping[Any, _Item]) -> LazyTensor:
    properties, shape = fields["properties"].state, list(fields["size"])
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    tensor = LazyTensor(str(dtype).removeprefix("torch."), dtype.itemsize, shape, [])
    check_extent(shape)
    for chunk in fields["chunks"]:
        offset, part = list(chunk.state["offsets"]), list(chunk.state["sizes"])
        check_extent(offset)
        check_extent(part)
        if prod(part) and all(at + length <= full for at, length, full in zip(offset, part, shape, strict=True)):
            item = items[key, tuple(offset)]
            tensor.pieces.append(((offset, part), partial(reader.read, item, tensor.dtype, part)))
    if fault := tiling_fault(shape, [box for box, _ in tensor.pieces]):
        raise FormatError(f"{key} is not whole: {fault}")
    tensor.pieces.sort(key=lambda piece: list(piece[0][0]))
    return tensor


def _insert(root: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    """In a path, a number is an index into a list, and a string a key in a dict."""
    holder: Any = root
    for at, key in enumerate(path):
        if isinstance(holder, Counter):
            key = int(key)
        following = path[at + 1] if at + 1 < len(path) else None
        # DCP turns every key into a string, and a MultiStepLR would then never reach a milestone.
        is_milestones = key == "milestones" and isinstance(following, str) and following.isdecimal()
        new = value if following is None else [] if type(following) is int else Counter() if is_milestones else {}
        if isinstance(holder, list):
            if not 0 <= key < _MAX_ITEMS:
                raise FormatError("a list in its metadata is too long")
            holder.extend({} for _ in range(key + 1 - len(holder)))  # DCP leaves out empty dicts
            holder[key] = holder[key] or new
        else:
            holder.setdefault(key, new)
        holder = holder[key]
