"""A checkpoint's arrays as safetensors, HDF5 or .npz, with shards joined, in bounded memory."""

from __future__ import annotations

import importlib
import json
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np

from relume._convert import adapters
from relume._convert.average import Average
from relume._convert.datasets import FLOATS, Dataset, contents, dataset_of, widened
from relume._convert.leaves import Leaf, Paths, leaves_of, modules_of, path_within, select
from relume._convert.names import respelt
from relume._engine.events import Advance, Watch
from relume._engine.restore.reader import CheckpointReader
from relume._format.container import SAFETENSORS_DTYPES, export_header
from relume._format.document import FormatError, parse
from relume._policy import amounts
from relume._state.arrays import numpy_dtype
from relume._storage import Folder, Storage, open_storage
from relume._storage.system import System
from relume._text import count, some
from relume.errors import _OptionError

_WEIGHTS = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors(\.index\.json)?")
CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
_CHUNK_BYTES = 8 << 20
_WRITERS = {".h5": "hdf5", ".hdf5": "hdf5", ".npz": "npz"}
"""The modules of the formats other than safetensors."""


class Exporter:
    """An export to one file, or to a folder in Hugging Face's layout or PEFT's. Making it checks the options."""

    def __init__(self, destination: str, dtype: str | None, shard_size: str, config: str | None, force: bool) -> None:
        if dtype is not None and dtype not in FLOATS:
            raise _OptionError(f"--dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
        self._shard_bytes = amounts.size_bytes(shard_size, "--shard-size")
        if not self._shard_bytes:
            raise _OptionError(f"--shard-size must be like 500MB or 2GiB, not {shard_size!r}")
        self._destination, self._dtype, self._force = destination, dtype, force
        self._storage, self._lone_name = _open_destination(destination)
        if config is not None and self._lone_name:
            raise _OptionError(
                f"--config goes with a folder, and -o names a file, {destination}. Give -o a folder, or leave "
                "--config out."
            )
        self._format = _WRITERS.get(_suffix(self._lone_name or ""))
        self._writer = importlib.import_module(f"relume._convert.{self._format}") if self._format else None
        if self._format and dtype == "bfloat16":
            raise _OptionError(f"{self._lone_name} can't hold bfloat16. Use --dtype float16, or a .safetensors file.")
        self._config = None if config is None else _read_config(config, dtype)
        self._overflowed: set[str] = set()
        self._respelt: list[str] = []
        self.lacks_config = False

    def run(
        self,
        checkpoints: Sequence[AbstractContextManager[CheckpointReader]],
        only: Paths,
        skip: Paths,
        rank: int | None,
        watch: Watch,
    ) -> dict[str, Any]:
        """Export the last of `checkpoints`, with the mean of all their weights. Returns what was written."""
        with ExitStack() as stack:
            *earlier, reader = readers = [stack.enter_context(each) for each in checkpoints]
            if rank is not None and rank >= (ranks := min(len(each.record.ranks) for each in readers)):
                raise _OptionError(
                    f"--rank {rank}: it was saved by {count(ranks, 'rank')}. Choose a lower one, counting from 0."
                )
            self._average = Average(earlier, reader, rank)
            leaves = [leaf for leaf in select(leaves_of(reader, rank=rank), only, skip) if not leaf.is_transient]
            chosen, warnings = list[adapters.Adapter](), list[str]()
            if not self._lone_name and self._config is None:
                chosen, warnings = adapters.find_adapters(modules_of(reader, rank), leaves, bool(only))
            if chosen:
                files, left_out = self._export_adapters(reader, chosen, watch), list[str]()
            else:
                files, left_out = self._export_values(reader, leaves, only or (), watch)
        self.lacks_config &= not warnings  # a config.json would not help
        if self._respelt:
            warnings.append(f"this format has no room for some names as they are, so {some(self._respelt, 20)}")
        tensors = [each for members in files.values() for each in members]
        return {
            "step": reader.record.step,
            "averaged_steps": [each.record.step for each in readers] if earlier else [],
            "files": list(files),
            "tensors": len(tensors),
            "size_bytes": sum(each.size_bytes for each in tensors),
            "left_out": left_out,
            "overflowed": sorted(self._overflowed),
            "adapters": {each.name: each.folder for each in chosen},
            "warnings": [*warnings, *_stand_ins(tensors)],
        }

    def _check_room(self, storage: Storage, earlier: Sequence[str]) -> None:
        if earlier and not self._force:
            raise _OptionError(f"{storage.location} has {earlier[0]} already. Add --force to replace it.")

    def _export_values(
        self, reader: CheckpointReader, leaves: Sequence[Leaf], only: Sequence[str], watch: Watch
    ) -> tuple[dict[str, list[Dataset]], list[str]]:
        """Returns what each file holds, and the paths of the rest."""
        storage, lone_name = self._storage, self._lone_name
        present = storage.list("")
        earlier = sorted(name for name in present if (name == lone_name if lone_name else _WEIGHTS.fullmatch(name)))
        self._check_room(storage, earlier)
        separator = "/" if self._format == "hdf5" else "."
        written, left_out = self._datasets([(_name(leaf.path, only, separator), leaf) for leaf in leaves])
        files = {lone_name: written} if lone_name else _cut(written, self._shard_bytes)
        size_bytes = sum(each.size_bytes for each in written)
        if _INDEX in earlier:  # so that a failure can't leave it naming a mix of old and new files
            storage.delete(_INDEX)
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
            storage.put(_INDEX, json.dumps(index, indent=2).encode())
            self.lacks_config = self._config is None and CONFIG not in present
        return files, left_out

    def _export_adapters(
        self, reader: CheckpointReader, chosen: Sequence[adapters.Adapter], watch: Watch
    ) -> dict[str, list[Dataset]]:
        files, storages = {}, []
        for each in chosen:
            named = [(name, leaf) for name, versions in each.tensors.items() for leaf in versions]
            files[posixpath.join(each.folder, adapters.WEIGHTS)] = self._datasets(named)[0]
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

    def _datasets(self, named: Sequence[tuple[str, Leaf]]) -> tuple[list[Dataset], list[str]]:
        """The values as this format holds them, and the paths of those that it leaves out."""
        if own := [*dict.fromkeys(leaf.path for _, leaf in named if leaf.is_array and leaf.ranks)]:
            raise _OptionError(
                f"the ranks saved different values of {some(own, 4)}. Choose one with --rank, or use --skip."
            )
        written, left_out = [], []
        for name, leaf in named:
            if dataset := dataset_of(name, leaf, self._dtype) if leaf.is_array or self._writer else None:
                dataset = dataset._replace(earlier=self._average.versions(leaf))
                written.append(widened(dataset) if self._writer else _as_tensor(dataset, leaf.path))
            else:
                left_out.append(leaf.path)
        if not written:
            raise _OptionError(
                "there is no array to export; `relume show` lists what the checkpoint has, and --only and --skip "
                "choose from that"
            )
        names = respelt([each.name for each in written], self._format)
        self._respelt += [
            f"{each.name!a} is {name!a}" for each, name in zip(written, names, strict=True) if each.name != name
        ]
        return [each._replace(name=name) for each, name in zip(written, names, strict=True)], [*dict.fromkeys(left_out)]

    def _write(
        self, reader: CheckpointReader, storage: Storage, name: str, datasets: Sequence[Dataset], advance: Advance
    ) -> None:
        if self._writer:
            stream = contents(reader, datasets, advance, self._overflowed, self._average)
            with _becoming(storage, name) as path:
                self._writer.write(path, stream, reader.record.step)
            return
        datasets = sorted(datasets, key=lambda each: -each.dtype.itemsize)  # which keeps every one aligned
        entries = [(each.name, each.dtype.name, each.shape, each.dtype.itemsize, each.size_bytes) for each in datasets]
        header = np.frombuffer(export_header(entries, reader.record.step), np.uint8)
        stream = contents(reader, datasets, advance, self._overflowed, self._average)
        chunks = chain([header], (part.view(np.uint8) for _, parts in stream for part in parts))
        storage.store(name, len(header) + sum(each.size_bytes for each in datasets), chunks)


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
        settings = parse(Folder(folder).read(name, 0, 1 << 30).tobytes())
    except (OSError, FormatError) as error:
        raise _OptionError(f"--config {path} can't be read: {error}. Name a model's config.json.") from None
    for key in {"dtype", "torch_dtype"} & settings.keys() if dtype else ():
        settings[key] = dtype
    return json.dumps(settings, indent=2).encode()


def _name(path: str, only: Sequence[str], separator: str) -> str:
    path = path_within(path, only[0]) if len(only) == 1 else path
    return re.sub(r"(^|/)\[([0-9]+)\](?=/|$)", r"\1\2", path).replace("/", separator)


def _as_tensor(dataset: Dataset, path: str) -> Dataset:
    """For safetensors, which has one byte order."""
    if (dtype := dataset.lacking or dataset.dtype.name) not in SAFETENSORS_DTYPES:
        raise _OptionError(f"{path} has dtype {dtype[:60]}, which safetensors lacks. Leave it out with --skip.")
    return dataset._replace(dtype=numpy_dtype(dtype))


def _stand_ins(written: Sequence[Dataset]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for each in written:
        if each.lacking:
            what = "its bits" if each.dtype == each.source_dtype else "the same values"
            text = f"this format has no {each.lacking[:60]}, so {each.dtype} holds {what}"
            names.setdefault(text, []).append(each.name)
    return (f"{text} in {some(alike, 4)}" for text, alike in names.items())


def _cut(tensors: Sequence[Dataset], most_bytes: int) -> dict[str, list[Dataset]]:
    shards: list[list[Dataset]] = []
    room_bytes = 0
    for tensor in tensors:
        if not shards or tensor.size_bytes > room_bytes:
            shards.append([])
            room_bytes = most_bytes
        shards[-1].append(tensor)
        room_bytes -= tensor.size_bytes
    return {f"model-{at:05}-of-{len(shards):05}.safetensors": shard for at, shard in enumerate(shards, 1)}


@contextmanager
def _becoming(storage: Storage, name: str) -> Iterator[str]:
    """A path to write, which becomes `name` unless that fails. For a bucket it lies in the temporary folder."""
    system = System()
    folder = storage if isinstance(storage, Folder) else Folder(tempfile.gettempdir())
    temporary = f"{name}.{system.token()}.tmp"
    path = os.path.join(folder.location, temporary)
    try:
        folder.touch(temporary)
        yield path
        with system.opened(path, os.O_RDWR) as descriptor:
            size_bytes = system.size(descriptor)
            system.sync_file(descriptor)
        if folder is storage:
            system.rename(path, os.path.join(folder.location, name))
            folder.sync("")
        else:
            chunks = (folder.read(temporary, at, _CHUNK_BYTES) for at in range(0, size_bytes, _CHUNK_BYTES))
            storage.store(name, size_bytes, chunks)
    except OSError as error:
        raise error if error.filename or not error.errno else OSError(error.errno, error.strerror, path) from None
    finally:
        folder.delete(temporary)
