"""Reading other tools' safetensors files. Only their headers are loaded."""

from __future__ import annotations

from functools import partial
from math import prod

from relume._convert.lazy import LazyTensor
from relume._format.container import SAFETENSORS_DTYPES
from relume._format.document import FormatError, integer, parse, row, typed
from relume._format.manifest import check_extent
from relume._storage import Bytes, Folder
from relume.errors import CheckpointError, _OptionError

INDEX = "model.safetensors.index.json"
METADATA = "__metadata__"
MAX_HEADER_BYTES = 100_000_000

_DTYPES = {code: (name, item_bytes) for name, (code, item_bytes) in SAFETENSORS_DTYPES.items()}


def read(folder: Folder, files: list[str]) -> dict[str, LazyTensor]:
    """The tensors of all `files`, by name."""
    state: dict[str, LazyTensor] = {}
    sizes = folder.list("")
    for name in files:
        header_bytes = int.from_bytes(folder.read(name, 0, 8).tobytes(), "little")
        integer(header_bytes, "its header's size", 2, min(MAX_HEADER_BYTES, sizes.get(name, 0) - 8))
        fields = parse(folder.read(name, 8, header_bytes).tobytes())
        metadata = typed(fields.pop(METADATA, None) or {}, dict, "its metadata")
        if "relume" in metadata:
            raise _OptionError(f"{name} is one rank's part of a Relume checkpoint. Use its run as init_from.")
        for key, entry in fields.items():
            code = typed(typed(entry, dict, key).get("dtype"), str, f"the dtype of {key}")
            if code not in _DTYPES:
                raise FormatError(f"{key} has the unsupported dtype {code[:20]}")
            (dtype, item_bytes), shape = _DTYPES[code], entry.get("shape", ())
            check_extent(shape)
            start, stop = (typed(each, int, "an offset") for each in row(entry.get("data_offsets"), "a span", 2))
            if start < 0 or stop - start != prod(shape) * item_bytes or 8 + header_bytes + stop > sizes[name]:
                raise FormatError(f"{key} does not lie inside the file, which may be cut short")
            if key in state:
                raise FormatError(f"{key} is in two of its files")
            read_range = partial(_read_range, folder, name, 8 + header_bytes + start)
            state[key] = LazyTensor(dtype, item_bytes, shape, [(([0] * len(shape), shape), read_range)])
        # safetensors' save_model drops all but one name of a tied weight, and says so here.
        for dropped, kept in metadata.items():
            if dropped != "format" and isinstance(kept, str) and kept in state:
                state.setdefault(dropped, state[kept])
    return state


def _read_range(folder: Folder, name: str, position: int, start: int, out: Bytes) -> None:
    data = folder.read(name, position + start, len(out))
    if len(data) != len(out):
        raise CheckpointError(f"{name} was cut short while it was being read")
    out[:] = data
