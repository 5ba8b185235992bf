"""One file, whichever format it has."""

from __future__ import annotations

import os
from typing import Any

from relume._convert.importers import safetensors
from relume._convert.importers.files import ZIP, Mapped, Zip, mapped
from relume._convert.importers.numpy_values import NPY, read_npy, read_npz
from relume._convert.importers.source import without_unread
from relume._storage import Folder
from relume.errors import _missing_extra, _OptionError

_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"L119547037146038801333356L")
"""The last is torch's magic number in protocols 0 and 1."""


def need_torch(format_name: str) -> None:
    """Raise, naming the extra, if torch is not installed."""
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise _missing_extra("torch", f"Reading {format_name}") from error


def read_file(path: str, notes: list[str], name: str = "") -> Any:
    """The data in a file. What is left out goes into `notes`, with paths that start at `name`."""
    with mapped(path) as file:
        try:
            return without_unread(_read(file, path, notes), notes, name)
        except _OptionError as error:
            raise _OptionError(f"{path}: {error}") from None


def _read(file: Mapped, path: str, notes: list[str]) -> Any:
    start, (folder, name) = file.data[:512].tobytes(), os.path.split(path)
    if start.startswith(b"version https://git-lfs"):
        raise _OptionError("it only points to the real file. Fetch that with `git lfs pull`.")
    if start.startswith(NPY):
        return {name.removesuffix(".npy"): read_npy(file.data, name)}
    if start.startswith((ZIP, b"PK\x05\x06")):
        archive = Zip(file)
        if not archive.members or any(each.endswith(".npy") for each in archive.members):
            return read_npz(archive)
    elif safetensors.is_header(start) or (name.endswith(".safetensors") and not start.startswith(_PICKLES)):
        return safetensors.read(Folder(folder), [name], notes)
    elif not start.startswith(_PICKLES) and start[257:262] != b"ustar":
        raise _OptionError(
            "it is neither a torch.save file, nor safetensors, nor NumPy's or Flax's. `relume import --help` lists "
            "what can be imported."
        )
    need_torch("a torch.save file")
    from relume._convert.importers import torch_save

    file.stream.seek(0)
    return torch_save.load(file)
