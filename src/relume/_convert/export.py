"""`relume export`."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

import numpy as np
import typer

from relume._cli import launch, places
from relume._cli.arguments import Archive, Json, Locations, Only, Skip, Step, Tag
from relume._cli.output import answering
from relume._convert import safetensors
from relume._convert.leaves import Leaf, Window, check_paths, leaves_of, select, windows
from relume._convert.safetensors import Entry
from relume._engine.audit import Advance
from relume._engine.history import Choice
from relume._engine.messages import size_text
from relume._engine.reading import Reading
from relume._format.document import FormatError, parse
from relume._state.arrays import Node, UnsupportedError, numpy_dtype
from relume._storage import Bytes, Folder, Storage, open_storage
from relume._text import count, some
from relume.errors import _OptionError

_FLOATS = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_UNITS = {"": 1, "B": 1} | {
    f"{letter}{kind}B": base**power
    for power, letter in enumerate("KMGT", 1)
    for kind, base in (("", 1000), ("I", 1024))
}
_WEIGHTS = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors(\.index\.json)?")
_CONFIG = "config.json"
_ELEMENTS_AT_ONCE = 1 << 20


class _Tensor(NamedTuple):
    entry: Entry
    node: Node


def export(
    locations: Locations,
    destination: Annotated[
        str,
        typer.Option(
            "-o", "--output", metavar="PATH", help="A .safetensors file, or a folder for Hugging Face's sharded layout."
        ),
    ],
    only: Only = None,
    skip: Skip = None,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="DTYPE", help="Convert floats: bfloat16, float16, float32, float64."),
    ] = None,
    shard_size: Annotated[str, typer.Option("--shard-size", metavar="SIZE", help="Of a folder's files.")] = "5GB",
    config: Annotated[
        str | None, typer.Option("--config", metavar="FILE", help="A config.json to copy into the folder.")
    ] = None,
    rank: Annotated[
        int | None, typer.Option("--rank", min=0, metavar="N", help="Whose value to take where the ranks differ.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier export.")] = False,
    step: Step = None,
    tag: Tag = None,
    archive: Archive = None,
    is_json: Json = False,
) -> None:
    """Write a checkpoint's arrays as safetensors, with shards joined, in bounded memory.

    With one --only, tensors are named as in that object's state_dict.
    """
    with answering(is_json) as output:
        launch.insist_on_one_process("export")
        dtype, most_bytes = _float_name(dtype), _parse_size(shard_size)
        storage, lone_name = _open_destination(destination)
        if config is not None and lone_name:
            raise _OptionError("--config goes with a folder, and -o names a file")
        settings = None if config is None else _read_config(config, dtype)
        with places.reading(output, locations, archive, Choice.of(step, tag)) as reading:
            present = storage.list("")
            earlier = sorted(name for name in present if (name == lone_name if lone_name else _WEIGHTS.fullmatch(name)))
            if earlier and not force:
                raise _OptionError(f"{storage.location} has {earlier[0]} already. Add --force to replace it.")
            if rank is not None and rank >= len(reading.record.ranks):
                raise _OptionError(f"--rank {rank}: it was saved by {count(len(reading.record.ranks), 'rank')}")
            leaves = leaves_of(reading, rank=rank)
            check_paths(leaves, [*(only or ()), *(skip or ())])
            leaves = [leaf for leaf in select(leaves, only, skip) if not leaf.is_transient]
            tensors = _tensors(leaves, only or (), dtype)
            files = {lone_name: tensors} if lone_name else _cut(tensors, most_bytes)
            size_bytes = sum(each.entry.size_bytes for each in tensors)
            overflowed: set[str] = set()
            if safetensors.INDEX in earlier:  # so that a failure can't leave it naming a mix of old and new files
                storage.delete(safetensors.INDEX)
            with output.watch("exporting", size_bytes) as advance:
                for name, members in files.items():
                    _write(reading, storage, name, members, overflowed, advance)
        if not lone_name:
            for name in set(earlier) - set(files):
                storage.delete(name)
            weights = {each.entry.name: name for name, members in files.items() for each in members}
            index = {"metadata": {"total_size": size_bytes}, "weight_map": weights}
            if settings is not None:
                storage.put(_CONFIG, settings)
            storage.put(safetensors.INDEX, json.dumps(index, indent=2).encode())
        left_out = [leaf.path for leaf in leaves if not leaf.is_array]
        facts = {"step": reading.record.step, "files": list(files), "tensors": len(tensors), "size_bytes": size_bytes}
        output.document(facts | {"left_out": left_out, "overflowed": sorted(overflowed)})
        output.line(
            f"Wrote step {reading.record.step} to {destination}: {count(len(tensors), 'tensor')}, "
            f"{size_text(size_bytes)} in {count(len(files), 'file')}."
        )
        if left_out:
            output.line(f"Left out, since they are not arrays: {some(left_out, 4)}.")
        if overflowed:
            output.warn(f"values too large for {dtype} became infinite in {some(sorted(overflowed))}")
        if not lone_name and settings is None and _CONFIG not in present:
            output.line(f"from_pretrained also needs a {_CONFIG} there: model.config.save_pretrained({destination!r}).")


def _float_name(dtype: str | None) -> str | None:
    if dtype is not None and dtype not in (*_FLOATS, *_FLOATS.values()):
        raise _OptionError(f"--dtype must be one of {', '.join(_FLOATS.values())}, not {dtype!r}")
    return dtype and _FLOATS.get(dtype, dtype)


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([A-Z]*)", text.upper())
    if match is None or match[2] not in _UNITS or float(match[1]) == 0:
        raise _OptionError(f"--shard-size must be like 500MB or 2GiB, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def _open_destination(destination: str) -> tuple[Storage, str | None]:
    """The folder to write in, and the file's name if there is to be just one."""
    if destination.endswith(".safetensors") and not os.path.isdir(destination):
        folder, name = os.path.split(destination)
        return open_storage(folder or "."), name
    if os.path.isfile(destination) or (
        destination.endswith((".pt", ".pth", ".bin")) and not os.path.isdir(destination)
    ):
        raise _OptionError(f"-o must be a .safetensors file or a folder, not {destination!r}")
    return open_storage(destination), None


def _read_config(path: str, dtype: str | None) -> bytes:
    folder, name = (path, _CONFIG) if os.path.isdir(path) else os.path.split(path)
    try:
        settings = parse(Folder(folder).read(name, 0, safetensors.MOST_HEADER_BYTES).tobytes())
    except (OSError, FormatError) as error:
        raise _OptionError(f"--config {path} can't be read: {error}") from None
    for key in {"dtype", "torch_dtype"} & settings.keys() if dtype else ():
        settings[key] = dtype
    return json.dumps(settings, indent=2).encode()


def _name(leaf: Leaf, only: Sequence[str]) -> str:
    path = leaf.path
    if len(only) == 1 and path != only[0].rstrip("/"):
        path = path[len(only[0].rstrip("/")) + 1 :]
    return re.sub(r"(^|/)\[([0-9]+)\](?=/|$)", r"\1\2", path).replace("/", ".")


def _exported_dtype(leaf: Leaf, dtype: str | None) -> str:
    name = str(leaf.node["dtype"])
    with suppress(UnsupportedError):
        name = numpy_dtype(name).name  # without its byte order
    if name not in safetensors.DTYPES:
        raise _OptionError(f"{leaf.path} has dtype {name[:60]}, which safetensors lacks. Leave it out with --skip.")
    return dtype if dtype and name in _FLOATS.values() else name


def _tensors(leaves: Sequence[Leaf], only: Sequence[str], dtype: str | None) -> list[_Tensor]:
    arrays = [leaf for leaf in leaves if leaf.is_array]
    if not arrays:
        raise _OptionError("there is no array to export; `relume show` lists what the checkpoint has")
    if own := [*dict.fromkeys(leaf.path for leaf in arrays if leaf.ranks)]:
        raise _OptionError(
            f"the ranks saved different values of {some(own, 4)}. Choose one with --rank, or use --skip."
        )
    tensors = [
        _Tensor(Entry(_name(leaf, only), _exported_dtype(leaf, dtype), leaf.node["shape"]), leaf.node)
        for leaf in arrays
    ]
    [(name, uses)] = Counter([safetensors.METADATA, *(each.entry.name for each in tensors)]).most_common(1)
    if uses > 1:
        raise _OptionError(f"two values would both be named {name!r} in the file. Leave one out with --skip.")
    return tensors


def _cut(tensors: Sequence[_Tensor], most_bytes: int) -> dict[str, list[_Tensor]]:
    shards: list[list[_Tensor]] = []
    room_bytes = 0
    for tensor in tensors:
        if not shards or tensor.entry.size_bytes > room_bytes:
            shards.append([])
            room_bytes = most_bytes
        shards[-1].append(tensor)
        room_bytes -= tensor.entry.size_bytes
    return {f"model-{at:05}-of-{len(shards):05}.safetensors": shard for at, shard in enumerate(shards, 1)}


def _write(
    reading: Reading, storage: Storage, name: str, tensors: Sequence[_Tensor], overflowed: set[str], advance: Advance
) -> None:
    tensors = sorted(tensors, key=lambda each: -each.entry.item_bytes)  # which keeps every one aligned
    header = safetensors.dump_header(
        (each.entry for each in tensors), {"format": "pt", "step": str(reading.record.step)}
    )

    def chunks() -> Iterator[Bytes]:
        yield np.frombuffer(header, np.uint8)
        window = Window(reading, [each.node for each in tensors])
        for batch in windows((each.node, each.node["item_bytes"]) for each in tensors):
            for span, data in zip(batch, window.read(batch), strict=True):
                for chunk in _converted(tensors[span.number], data, overflowed):
                    yield chunk
                    advance(len(chunk))

    storage.store(name, len(header) + sum(each.entry.size_bytes for each in tensors), chunks())


def _converted(tensor: _Tensor, data: Bytes, overflowed: set[str]) -> Iterator[Bytes]:
    if tensor.node["dtype"] == tensor.entry.dtype:
        if tensor.node["item_bytes"] != tensor.entry.item_bytes:
            raise FormatError(f"{tensor.entry.name} has a dtype and an item size that do not match")
        yield data
        return
    values = data.view(numpy_dtype(tensor.node["dtype"]))
    for start in range(0, len(values), _ELEMENTS_AT_ONCE):
        before = values[start : start + _ELEMENTS_AT_ONCE]
        with np.errstate(all="ignore"):
            after = before.astype(numpy_dtype(tensor.entry.dtype))
            if (infinite := np.isinf(after)).any() and np.isfinite(before[infinite]).any():
                overflowed.add(tensor.entry.name)
        yield after.view(np.uint8)
