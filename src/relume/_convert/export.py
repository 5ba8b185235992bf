"""A checkpoint's arrays as safetensors, HDF5 or .npz, with shards joined, in bounded memory."""

from __future__ import annotations

import importlib
import json
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from relume._convert import adapters, datasets, safetensors, scratch
from relume._convert.datasets import FLOATS, Dataset
from relume._convert.leaves import Leaf, Paths, leaves_of, modules_of, path_within, read_arrays, select
from relume._engine.repair.progress import Advance, Watch
from relume._engine.restore.reader import CheckpointReader
from relume._format.container import SAFETENSORS_DTYPES, export_header
from relume._format.document import FormatError, parse
from relume._state.arrays import numpy_dtype
from relume._state.nodes import Node, UnsupportedError
from relume._storage import Bytes, Folder, Storage, open_storage
from relume._text import count, some
from relume.errors import _OptionError

_UNITS = {"": 1, "B": 1} | {
    f"{letter}{kind}B": base**power
    for power, letter in enumerate("KMGT", 1)
    for kind, base in (("", 1000), ("I", 1024))
}
_WEIGHTS = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors(\.index\.json)?")
CONFIG = "config.json"
_WRITERS = {".h5": "hdf5", ".hdf5": "hdf5", ".npz": "npz"}
"""The modules of the formats that hold NumPy's arrays."""


class _Tensor(NamedTuple):
    """A tensor as it will be exported, and the saved array that it comes from."""

    name: str
    dtype: str
    shape: Sequence[int]
    item_bytes: int
    size_bytes: int
    node: Node


class Exporter:
    """Writes one file, or a folder in Hugging Face's layout or PEFT's. Making it checks the options."""

    def __init__(self, destination: str, dtype: str | None, shard_size: str, config: str | None, force: bool) -> None:
        if dtype is not None and dtype not in (*FLOATS, *FLOATS.values()):
            raise _OptionError(f"--dtype must be one of {', '.join(FLOATS.values())}, not {dtype!r}")
        self.dtype = dtype and FLOATS.get(dtype, dtype)
        self._destination, self._shard_bytes, self._force = destination, _parse_size(shard_size), force
        self._storage, self._lone_name = _open_destination(destination)
        if config is not None and self._lone_name:
            raise _OptionError(
                f"--config goes with a folder, and -o names a file, {destination}. Give -o a folder, or leave "
                "--config out."
            )
        self._format = _WRITERS.get(_suffix(self._lone_name or ""))
        self._writer = importlib.import_module(f"relume._convert.{self._format}") if self._format else None
        if self._format and self.dtype == "bfloat16":
            raise _OptionError(f"{self._lone_name} can't hold bfloat16. Use --dtype float16, or a .safetensors file.")
        self._config = None if config is None else _read_config(config, self.dtype)
        self._overflowed: set[str] = set()
        self.lacks_config = False

    def run(
        self,
        checkpoint: AbstractContextManager[CheckpointReader],
        only: Paths,
        skip: Paths,
        rank: int | None,
        watch: Watch,
    ) -> dict[str, Any]:
        """Open `checkpoint` and export it. Returns what was written and what was not."""
        with checkpoint as reader:
            if rank is not None and rank >= len(reader.record.ranks):
                raise _OptionError(
                    f"--rank {rank}: it was saved by {count(len(reader.record.ranks), 'rank')}. Choose a lower one, "
                    "counting from 0."
                )
            leaves = [leaf for leaf in select(leaves_of(reader, rank=rank), only, skip) if not leaf.is_transient]
            found = adapters.Adapters()
            if not self._lone_name and self._config is None:
                found = adapters.find_adapters(modules_of(reader, rank), leaves, bool(only))
            files: Mapping[str, Sequence[_Tensor | Dataset]]
            if self._writer and self._lone_name:
                written, left_out = self._export_datasets(reader, self._writer, self._lone_name, leaves, only, watch)
                files = {self._lone_name: written}
                found.warnings.extend(_stand_ins(written))
            elif found.chosen:
                files, left_out = self._export_adapters(reader, found.chosen, watch), []
            else:
                files = self._export_arrays(reader, leaves, only or (), watch)
                left_out = [leaf.path for leaf in leaves if not leaf.is_array]
        self.lacks_config &= not found.warnings  # a config.json would not help
        tensors = [each for members in files.values() for each in members]
        return {
            "step": reader.record.step,
            "files": list(files),
            "tensors": len(tensors),
            "size_bytes": sum(each.size_bytes for each in tensors),
            "left_out": left_out,
            "overflowed": sorted(self._overflowed),
            "adapters": {each.name: each.folder for each in found.chosen},
            "warnings": found.warnings,
        }

    def _check_room(self, storage: Storage, earlier: Sequence[str]) -> None:
        if earlier and not self._force:
            raise _OptionError(f"{storage.location} has {earlier[0]} already. Add --force to replace it.")

    def _export_arrays(
        self, reader: CheckpointReader, leaves: Sequence[Leaf], only: Sequence[str], watch: Watch
    ) -> dict[str, list[_Tensor]]:
        storage, lone_name = self._storage, self._lone_name
        present = storage.list("")
        earlier = sorted(name for name in present if (name == lone_name if lone_name else _WEIGHTS.fullmatch(name)))
        self._check_room(storage, earlier)
        tensors = _tensors([(_name(leaf.path, only), leaf) for leaf in leaves if leaf.is_array], self.dtype)
        files = {lone_name: tensors} if lone_name else _cut(tensors, self._shard_bytes)
        size_bytes = sum(each.size_bytes for each in tensors)
        if safetensors.INDEX in earlier:  # so that a failure can't leave it naming a mix of old and new files
            storage.delete(safetensors.INDEX)
        with watch("exporting", size_bytes) as advance:
            for name, members in files.items():
                self._write(reader, storage, name, members, advance)
        if not lone_name:
            for name in set(earlier) - set(files):
                storage.delete(name)
            weights = {each.name: name for name, members in files.items() for each in members}
            index = {"metadata": {"total_size": size_bytes}, "weight_map": weights}
            if self._config is not None:
                storage.put(CONFIG, self._config)
            storage.put(safetensors.INDEX, json.dumps(index, indent=2).encode())
            self.lacks_config = self._config is None and CONFIG not in present
        return files

    def _export_datasets(
        self, reader: CheckpointReader, writer: ModuleType, name: str, leaves: Sequence[Leaf], only: Paths, watch: Watch
    ) -> tuple[list[Dataset], list[str]]:
        """Returns what was written, and the paths of the rest."""
        self._check_room(self._storage, [name] if self._storage.exists(name) else [])
        _check_alike(leaf for leaf in leaves if leaf.is_array)
        separator = "/" if self._format == "hdf5" else "."
        found = [datasets.dataset_of(_name(leaf.path, only or (), separator), leaf, self.dtype) for leaf in leaves]
        written = [each for each in found if each is not None]
        _check_names([each.name for each in written])
        writer.check_names(dict.fromkeys(each.name for each in written))
        size_bytes = sum(each.size_bytes for each in written)
        with watch("exporting", size_bytes) as advance, scratch.becoming(self._storage, name) as path:
            writer.write(path, datasets.contents(reader, written, advance, self._overflowed), reader.record.step)
        return written, [*dict.fromkeys(leaf.path for leaf, each in zip(leaves, found, strict=True) if each is None)]

    def _export_adapters(
        self, reader: CheckpointReader, chosen: Sequence[adapters.Adapter], watch: Watch
    ) -> dict[str, list[_Tensor]]:
        files, storages = {}, []
        for each in chosen:
            named = [(name, leaf) for name, versions in each.tensors.items() for leaf in versions]
            files[posixpath.join(each.folder, adapters.WEIGHTS)] = _tensors(named, self.dtype)
            storages.append(
                open_storage(posixpath.join(self._destination, each.folder)) if each.folder else self._storage
            )
            self._check_room(storages[-1], [name for name in storages[-1].list("") if name == adapters.WEIGHTS])
        with watch("exporting", sum(each.size_bytes for members in files.values() for each in members)) as advance:
            for each, storage, members in zip(chosen, storages, files.values(), strict=True):
                if adapters.CONFIG in storage.list(""):  # so that a failure can't leave it beside other weights
                    storage.delete(adapters.CONFIG)
                self._write(reader, storage, adapters.WEIGHTS, members, advance)
                storage.put(adapters.CONFIG, json.dumps(each.config, indent=2, sort_keys=True).encode())
        return files

    def _write(
        self, reader: CheckpointReader, storage: Storage, name: str, tensors: Sequence[_Tensor], advance: Advance
    ) -> None:
        tensors = sorted(tensors, key=lambda each: -each.item_bytes)  # which keeps every one aligned
        header = export_header([each[:5] for each in tensors], reader.record.step)
        nodes = [each.node for each in tensors]

        def chunks() -> Iterator[Bytes]:
            yield np.frombuffer(header, np.uint8)
            for number, data in read_arrays(reader, nodes, [node["item_bytes"] for node in nodes]):
                for chunk in self._converted(tensors[number], data):
                    yield chunk
                    advance(len(chunk))

        storage.store(name, len(header) + sum(each.size_bytes for each in tensors), chunks())

    def _converted(self, tensor: _Tensor, data: Bytes) -> Iterator[Bytes]:
        if tensor.node["dtype"] == tensor.dtype:
            if tensor.node["item_bytes"] != tensor.item_bytes:
                raise FormatError(f"{tensor.name} has a dtype and an item size that do not match")
            yield data
            return
        values = data.view(numpy_dtype(tensor.node["dtype"]))
        for part in datasets.converted(values, tensor.name, numpy_dtype(tensor.dtype), self._overflowed):
            yield part.view(np.uint8)


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([A-Z]*)", text.upper())
    if match is None or match[2] not in _UNITS or float(match[1]) == 0:
        raise _OptionError(f"--shard-size must be like 500MB or 2GiB, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _open_destination(destination: str) -> tuple[Storage, str | None]:
    """The folder to write in, and the file's name if there is to be just one."""
    is_numpy = _suffix(destination) in _WRITERS
    if is_numpy and os.path.isdir(destination):
        raise _OptionError(f"{destination} is a folder. Remove it to get a file, or add a slash to write into it.")
    if is_numpy or (destination.endswith(".safetensors") and not os.path.isdir(destination)):
        folder, name = os.path.split(destination)
        return open_storage(folder or "."), name
    if os.path.isfile(destination) or (
        destination.endswith((".pt", ".pth", ".bin")) and not os.path.isdir(destination)
    ):
        raise _OptionError(f"-o must be a .safetensors file, an .h5 or .npz file, or a folder, not {destination!r}")
    return open_storage(destination), None


def _read_config(path: str, dtype: str | None) -> bytes:
    folder, name = (path, CONFIG) if os.path.isdir(path) else os.path.split(path)
    try:
        settings = parse(Folder(folder).read(name, 0, safetensors.MAX_HEADER_BYTES).tobytes())
    except (OSError, FormatError) as error:
        raise _OptionError(f"--config {path} can't be read: {error}. Name a model's config.json.") from None
    for key in {"dtype", "torch_dtype"} & settings.keys() if dtype else ():
        settings[key] = dtype
    return json.dumps(settings, indent=2).encode()


def _name(path: str, only: Sequence[str], separator: str = ".") -> str:
    path = path_within(path, only[0]) if len(only) == 1 else path
    return re.sub(r"(^|/)\[([0-9]+)\](?=/|$)", r"\1\2", path).replace("/", separator)


def _tensor(name: str, leaf: Leaf, floats: str | None) -> _Tensor:
    dtype, shape = leaf.node["dtype"], leaf.node["shape"]
    with suppress(UnsupportedError):
        dtype = numpy_dtype(dtype).name  # without its byte order
    if dtype not in SAFETENSORS_DTYPES:
        raise _OptionError(f"{leaf.path} has dtype {dtype[:60]}, which safetensors lacks. Leave it out with --skip.")
    dtype = floats if floats and dtype in FLOATS.values() else dtype
    item_bytes = SAFETENSORS_DTYPES[dtype][1]
    return _Tensor(name, dtype, shape, item_bytes, prod(shape) * item_bytes, leaf.node)


def _tensors(arrays: Sequence[tuple[str, Leaf]], dtype: str | None) -> list[_Tensor]:
    _check_alike(leaf for _, leaf in arrays)
    tensors = [_tensor(name, leaf, dtype) for name, leaf in arrays]
    _check_names([each.name for each in tensors], safetensors.METADATA)
    return tensors


def _check_alike(arrays: Iterable[Leaf]) -> None:
    if own := [*dict.fromkeys(leaf.path for leaf in arrays if leaf.ranks)]:
        raise _OptionError(
            f"the ranks saved different values of {some(own, 4)}. Choose one with --rank, or use --skip."
        )


def _check_names(names: Sequence[str], *reserved: str) -> None:
    if not names:
        raise _OptionError(
            "there is no array to export; `relume show` lists what the checkpoint has, and --only and --skip choose "
            "from that"
        )
    [(name, uses)] = Counter([*reserved, *names]).most_common(1)
    if uses > 1:
        raise _OptionError(f"two values would both be named {name!r} in the file. Leave one out with --skip.")


def _stand_ins(written: Sequence[Dataset]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for each in written:
        if each.lacking:
            what = "its bits" if each.dtype == each.source_dtype else "the same values"
            names.setdefault(f"this format has no {each.lacking[:60]}, so {each.dtype} holds {what}", []).append(
                each.name
            )
    return (f"{text} in {some(alike, 4)}" for text, alike in names.items())


def _cut(tensors: Sequence[_Tensor], most_bytes: int) -> dict[str, list[_Tensor]]:
    shards: list[list[_Tensor]] = []
    room_bytes = 0
    for tensor in tensors:
        if not shards or tensor.size_bytes > room_bytes:
            shards.append([])
            room_bytes = most_bytes
        shards[-1].append(tensor)
        room_bytes -= tensor.size_bytes
    return {f"model-{at:05}-of-{len(shards):05}.safetensors": shard for at, shard in enumerate(shards, 1)}
