"""Telling the formats apart, and reading each as nested dicts whose tensors are `LazyTensor`."""

from __future__ import annotations

import os
from typing import Any

from relume._convert import safetensors
from relume._format import names
from relume._format.document import FormatError, parse, typed
from relume._storage import Folder, is_url
from relume._text import some
from relume.errors import CheckpointError, _missing_extra, _OptionError

_DCP_METADATA = ".metadata"
_ZIP, _PICKLE = b"PK\x03\x04", b"\x80"


def read(source: str) -> Any:
    """The state in the file or folder `source`, whichever format it has."""
    if is_url(source):
        raise _OptionError(f"SOURCE must be a file or a folder. Download {source} first.")
    if not os.path.exists(source):
        raise _OptionError(f"{source} does not exist")
    try:
        return _read_folder(Folder(source)) if os.path.isdir(source) else _read_file(source)
    except FormatError as error:
        raise CheckpointError(f"{source} is damaged: {error}") from None


def _need_torch(format_name: str) -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise _missing_extra("torch", f"Reading {format_name}") from error


def _read_file(path: str) -> Any:
    folder, name = Folder(os.path.dirname(path)), os.path.basename(path)
    start = folder.read(name, 0, 9).tobytes()
    if not start:
        raise _OptionError(f"{path} is empty")
    if name.endswith(".safetensors") or start[5:] == b"\0\0\0{":
        return safetensors.read(folder, [name])
    if name.endswith(".distcp") or name == _DCP_METADATA:
        raise _OptionError(f"{path} is one part of a DCP checkpoint. Give its folder.")
    if not start.startswith((_ZIP, _PICKLE)):
        raise _OptionError(f"{path} is neither a torch.save file nor safetensors")
    _need_torch("a torch.save file")
    from relume._convert.importers import torch_save

    return torch_save.with_lazy_tensors(torch_save.load(path, path, is_mapped=start.startswith(_ZIP)))


def _read_folder(folder: Folder) -> Any:
    inner: list[str] = []
    files = folder.list("", inner.append)
    if _DCP_METADATA in files:
        _need_torch("a DCP folder")
        from relume._convert.importers import dcp

        return dcp.read(folder, _DCP_METADATA, files)
    if safetensors.INDEX in files:
        index = parse(folder.read(safetensors.INDEX, 0, safetensors.MAX_HEADER_BYTES).tobytes())
        weights = typed(index.get("weight_map"), dict, "its weight_map")
        parts = [*dict.fromkeys(typed(each, str, "a file's name") for each in weights.values())]
        if absent := [each for each in parts if each not in files]:
            raise FormatError(f"its index names {some(absent, 4)}, which the folder does not hold")
        state = safetensors.read(folder, parts)
        if absent := [each for each in weights if each not in state]:
            raise FormatError(f"its index names {some(absent, 4)}, which no file holds")
        return state
    if "model.safetensors" in files:
        return safetensors.read(folder, ["model.safetensors"])
    where = folder.location
    if f"__0{_DCP_METADATA}" in files:
        raise _OptionError(
            f"{where} has metadata for each rank, which is not supported. Save it with use_collectives=True."
        )
    if any(name.endswith(".distcp") for name in files):
        raise FormatError(f"it has DCP's data files and no {_DCP_METADATA}, so that save did not finish")
    if names.COMMITS in inner:
        raise _OptionError(
            f"{where} is a Relume run already. Use it as init_from, or copy it with `relume repair --to`."
        )
    if not files and not inner:
        raise _OptionError(f"{where} is empty")
    raise _OptionError(
        f"{where} is not a DCP or safetensors folder. Name the checkpoint among {some(sorted([*files, *inner]))}."
    )
