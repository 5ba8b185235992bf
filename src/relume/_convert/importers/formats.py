"""Telling the kinds of source apart."""

from __future__ import annotations

import os

from relume._convert.importers import huggingface, lightning
from relume._convert.importers.single import need_torch, read_file
from relume._convert.importers.source import Source, listed, without_unread
from relume._format import names
from relume._format.document import FormatError
from relume._storage import Folder, is_url
from relume._text import some
from relume.errors import CheckpointError, _OptionError

_DCP_METADATA = ".metadata"


def read(path: str, *, keep_names: bool) -> Source:
    """The state in the file or folder at `path`, whichever format it has."""
    if is_url(path):
        raise _OptionError(f"SOURCE must be a file or a folder. Download {path} first.")
    if not os.path.exists(path):
        raise _OptionError(f"{path} does not exist. Check the path, and that its disk is mounted.")
    try:
        source = _read_folder(Folder(path), keep_names) if os.path.isdir(path) else _read_file(path)
    except FormatError as error:
        raise CheckpointError(f"{path} is damaged: {error}. Copy it again, or import another checkpoint.") from None
    if lightning.is_checkpoint(source.value):
        lightning.arrange(source)
    return source


def _read_file(path: str) -> Source:
    if not os.path.getsize(path):
        raise _OptionError(f"{path} is empty, as when a save or a copy has failed. Import another copy.")
    if path.endswith(".distcp") or os.path.basename(path) == _DCP_METADATA:
        raise _OptionError(f"{path} is one part of a DCP checkpoint. Give its folder.")
    notes: list[str] = []
    return Source(read_file(path, notes), notes)


def _read_folder(folder: Folder, keep_names: bool) -> Source:
    inner: list[str] = []
    files = folder.list("", inner.append)
    if _DCP_METADATA in files:
        need_torch("a DCP folder")
        from relume._convert.importers import dcp

        others = sorted(each for each in (*files, *inner) if each != _DCP_METADATA and not each.endswith(".distcp"))
        notes = [f"These files are not imported: {listed(others)}."] if others else []
        return Source(without_unread(dcp.read(folder, _DCP_METADATA, files), notes), notes)
    if huggingface.weight_files(files):
        return huggingface.read(folder, files, inner, keep_names=keep_names)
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
        raise _OptionError(f"{where} is empty. Name the file or folder that holds the checkpoint.")
    raise _OptionError(
        f"{where} is not a DCP or safetensors folder, nor one from Hugging Face. "
        f"Name the checkpoint among {some(sorted([*files, *inner]))}."
    )
