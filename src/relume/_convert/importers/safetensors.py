"""Reading other tools' safetensors files. Only their headers are loaded."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

from relume._convert.importers.source import LazyTensor
from relume._format.container import SAFETENSORS_DTYPES
from relume._format.document import FormatError, integer, parse, row, typed
from relume._format.manifest import check_extent
from relume._plan.boxes import tiling_fault
from relume._storage import Bytes, Folder
from relume.errors import CheckpointError, _OptionError

_MAX_HEADER_BYTES = 100_000_000

_DTYPES = {code: (name, item_bytes) for name, (code, item_bytes) in SAFETENSORS_DTYPES.items()} | {
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def read(folder: Folder, files: list[str], notes: list[str]) -> dict[str, LazyTensor]:
    """The tensors of all `files`, by name. Adds to `notes`."""
    state: dict[str, LazyTensor] = {}
    spread, sizes = set[str](), folder.list("")
    for name in files:
        tensors, metadata = read_at(folder, name, 0, sizes.get(name, 0), notes)
        if "relume" in metadata:
            raise _OptionError(f"{name} is one rank's part of a Relume checkpoint. Use its run as init_from.")
        offsets = _saved_offsets(metadata)
        for key, tensor in tensors.items():
            if key in state and not (key in offsets and key in spread):
                raise FormatError(f"{key} is in two of its files")
            state[key] = _joined(key, state.get(key), tensor, offsets[key]) if key in offsets else tensor
        spread |= offsets.keys() & tensors.keys()
        # safetensors' save_model drops all but one name of a tied weight, and says so here.
        for dropped, kept in metadata.items():
            if dropped != "format" and isinstance(kept, str) and kept in state:
                state.setdefault(dropped, state[kept])
    for key in sorted(spread):
        if fault := tiling_fault(state[key].shape, [box for box, _ in state[key].pieces]):
            raise _OptionError(f"{key} is not whole: {fault}. Give the folder that holds all of DCP's shards.")
    return state


def is_header(start: bytes) -> bool:
    """Whether a file's first nine bytes are those of safetensors."""
    return start[5:9] == b"\0\0\0{"


def read_at(
    folder: Folder, name: str, position: int, file_bytes: int, notes: list[str]
) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """The tensors and the metadata under the header at `position` in a file."""
    header_bytes = int.from_bytes(folder.read(name, position, 8).tobytes(), "little")
    integer(header_bytes, "its header's size", 2, min(_MAX_HEADER_BYTES, file_bytes - position - 8))
    fields = parse(folder.read(name, position + 8, header_bytes).tobytes())
    metadata = typed(fields.pop("__metadata__", None) or {}, dict, "its metadata")
    tensors, body = {}, position + 8 + header_bytes
    for key, entry in fields.items():
        code, shape = typed(typed(entry, dict, key).get("dtype"), str, f"the dtype of {key}"), entry.get("shape", ())
        check_extent(shape)
        start, stop = (typed(each, int, "an offset") for each in row(entry.get("data_offsets"), "a span", 2))
        bits = _DTYPES[code][1] * 8 if code in _DTYPES else _PACKED_BITS.get(code)
        if not 0 <= start <= stop <= file_bytes - body or (bits and (stop - start) * 8 != prod(shape) * bits):
            raise FormatError(f"{key} does not lie inside the file, which may be cut short")
        if code in _DTYPES:
            dtype, item_bytes = _DTYPES[code]
        elif code == "F4" and shape[-1] % 2 == 0:  # torch counts pairs
            dtype, item_bytes, shape = "float4_e2m1fn_x2", 1, [*shape[:-1], shape[-1] // 2]
        else:
            notes.append(f"torch has no dtype for {key}, which is {code[:20]}{shape}, so it is kept as its bytes.")
            dtype, item_bytes, shape = "uint8", 1, [stop - start]
        tensors[key] = LazyTensor.whole(dtype, item_bytes, shape, partial(_read_range, folder, name, body + start))
    return tensors, metadata


def _saved_offsets(metadata: dict[str, Any]) -> dict[str, list[int]]:
    """In a file from DCP: where each tensor lies in the whole that it is a shard of."""
    shards = parse(typed(metadata.get("DCP_SHARDING_INFO", "{}"), str, "its list of shards").encode())
    offsets = {key: typed(each, dict, key).get("saved_offsets") for key, each in shards.items()}
    return {key: each for key, each in offsets.items() if each is not None}


def _joined(key: str, whole: LazyTensor | None, shard: LazyTensor, offset: list[int]) -> LazyTensor:
    check_extent(offset)
    whole = whole or LazyTensor(shard.dtype, shard.item_bytes, [0] * len(offset), [])
    if whole.dtype != shard.dtype or not len(whole.shape) == len(shard.shape) == len(offset):
        raise FormatError(f"the shards of {key} do not fit together")
    whole.shape = [max(full, at + length) for full, at, length in zip(whole.shape, offset, shard.shape, strict=True)]
    if shard.size_bytes and (offset, shard.shape) not in (box for box, _ in whole.pieces):
        whole.pieces.append(((offset, shard.shape), shard.pieces[0][1]))
        whole.pieces.sort(key=lambda piece: list(piece[0][0]))
    return whole


def _read_range(folder: Folder, name: str, position: int, start: int, out: Bytes) -> None:
    data = folder.read(name, position + start, len(out))
    if len(data) != len(out):
        raise CheckpointError(
            f"{name} in {folder.location} was cut short while it was being read. Import it again once nothing writes "
            "to it."
        )
    out[:] = data
