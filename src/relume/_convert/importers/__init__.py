"""Another tool's checkpoint as a new run. No code in it is ever run.

A reader for each format gives a `Source`: nested containers whose tensors stay in their files. `objects` chooses what
becomes which tracked object, `snapshot` makes the nodes that live objects would have given, and the engine saves them.
"""

from __future__ import annotations

import os
from typing import Any

from relume._checkpoint import checkpoints
from relume._convert.importers import accelerate, deepspeed, huggingface, pytrees, safetensors
from relume._convert.importers.objects import check_whole, choose, choose_step, size_of
from relume._convert.importers.single import need_torch, read_file
from relume._convert.importers.snapshot import snapshot_of
from relume._convert.importers.source import Source, listed, without_unread
from relume._engine.events import Watch
from relume._engine.job.job import Job
from relume._engine.run.run import SaveRequest
from relume._format import names
from relume._format.document import FormatError
from relume._group import Solo
from relume._storage import Folder, is_url
from relume._text import some
from relume.errors import CheckpointError, _OptionError

_DCP_METADATA = ".metadata"


def import_run(path: str, destination: str, step: int | None, watch: Watch, **options: Any) -> Source:
    """Save what is at `path` as the first checkpoint in the folder `destination`. `options` are those of `choose`."""
    if is_url(destination) or "{node}" in destination or os.path.isfile(destination):
        raise _OptionError(f"RUN must be one folder, not {destination}. Any job can start from it with init_from.")
    if checkpoints(destination):
        raise _OptionError(f"{destination} holds checkpoints already. Import into a new folder.")
    with Solo().collective(CheckpointError, f"reading {path}"):
        source = _read(path, options["keep_names"])
        choose(source, **options)
        check_whole(source)
        request = SaveRequest(choose_step(source, step), source.metrics, None)
    size_bytes = sum(size_of(each.value) for each in source.objects.values())
    with Solo().collective(CheckpointError, f"importing {path}"), watch("importing", size_bytes) as advance:
        snapshot = snapshot_of(source, advance)
        with Job(directory=destination, group="self", background=False, redundancy="none") as job:
            job.run.is_for_a_job = False
            job.commit(snapshot, request)
    return source


def _read(path: str, keep_names: bool) -> Source:
    """The state in the file or folder at `path`, whichever format it has."""
    if is_url(path):
        raise _OptionError(f"SOURCE must be a file or a folder. Download {path} first.")
    if not os.path.exists(path):
        raise _OptionError(f"{path} does not exist. Check the path, and that its disk is mounted.")
    try:
        return _read_folder(Folder(path), keep_names) if os.path.isdir(path) else _read_file(path)
    except FormatError as error:
        raise CheckpointError(f"{path} is damaged: {error}. Copy it again, or import another checkpoint.") from None


def _read_file(path: str) -> Source:
    if not os.path.getsize(path):
        raise _OptionError(f"{path} is empty, as when a save or a copy has failed. Import another copy.")
    if path.endswith(".distcp") or os.path.basename(path) == _DCP_METADATA:
        raise _OptionError(f"{path} is one part of a DCP checkpoint. Give its folder.")
    if deepspeed.FILE.fullmatch(os.path.basename(path)):  # it is of little use without the others
        return deepspeed.read(os.path.dirname(path) or ".")
    with open(path, "rb") as file:
        start = file.read(9)
    if pytrees.MSGPACK.match(start) and not safetensors.is_header(start):
        return pytrees.read_msgpack(path)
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
    if accelerate.is_state(files):
        return accelerate.read(folder, files, inner, keep_names=keep_names)
    where, engine = folder.location, deepspeed.find(folder, files, inner)
    if engine and huggingface.STATE not in files:
        return _naming_others(deepspeed.read(engine), engine, where, inner)
    if engine or huggingface.weight_files(files):
        return huggingface.read(folder, files, inner, keep_names=keep_names)
    if step := pytrees.find_orbax(where, inner):
        return _naming_others(pytrees.read_orbax(step), step, where, inner)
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
        f"{where} is no folder of DCP's or Hugging Face's, nor of Accelerate's, DeepSpeed's or Orbax's. Name the "
        f"checkpoint among {some(sorted([*files, *inner]))}."
    )


def _naming_others(source: Source, taken: str, given: str, inner: list[str]) -> Source:
    """Says which checkpoint of a folder with several was taken."""
    if taken != given:
        others = sorted({*inner} - {os.path.basename(taken)})
        source.notes.insert(0, f"Took the latest, {taken}{f', and not {listed(others)}' if others else ''}.")
    return source
