"""A folder from DeepSpeed's `save_checkpoint`. Its flat partitions are cut into the parameters that they hold."""

from __future__ import annotations

import os
import re
import resource
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from relume._convert.importers.files import mapped, naming
from relume._convert.importers.single import need_torch
from relume._convert.importers.source import (
    MODULE,
    OPTIMIZER,
    STATEFUL,
    ImportedObject,
    LazyTensor,
    Source,
    Weights,
    is_optimizer,
    listed,
    without_unread,
)
from relume._format.document import FormatError
from relume._state.arrays import numpy_dtype
from relume._storage import Bytes, Folder
from relume._text import some
from relume.errors import _OptionError

FILE = re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt")
_SPLIT = re.compile(r"layer_\d+.*_states\.pt|.*mp_rank_(?!00_)\d+_.*_states\.pt")
"""The files of a pipeline's layers, of experts, and of a model's further parts."""
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_OWN = re.compile(
    r"module|optimizer|lr_scheduler|buffer_names|shared_params|(frozen_)?param_(shapes|fragments)|[dm]p_world_size"
    r"|ds_version|(universal_)?checkpoint_(info|parallel_dim\w*)"
)
"""The entries of a model's file that go into the engine, or only describe the files."""


def find(folder: Folder, files: Collection[str], inner: Collection[str]) -> str | None:
    """The folder with the ranks' files: this one, or the one that its file `latest` names."""
    if any(map(FILE.fullmatch, files)):
        return folder.location
    tag = folder.read("latest", 0, 4096).tobytes().decode(errors="replace").strip() if "latest" in files else None
    return os.path.join(folder.location, tag) if tag and tag in inner else None


class _Reader:
    """A reader of the ranks' files, which remembers those that it has not read."""

    def __init__(self, location: str) -> None:
        self._location, self.files = location, Folder(location).list("")
        self.unread = set(self.files)

    def load(self, name: str) -> Any:
        from relume._convert.importers import torch_save

        if name not in self.files:
            raise FormatError(f"DeepSpeed's {name} is missing, and import needs the files of all ranks in one folder")
        self.unread.discard(name)
        with naming(name), mapped(os.path.join(self._location, name)) as file:
            return torch_save.load(file)

    def partitions(self) -> list[Any]:
        """Each rank's part of the optimizer."""
        prefix = "bf16_" * any(name.startswith("bf16_zero") for name in self.files)

        def load(rank: int) -> Any:
            return self.load(f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")["optimizer_state_dict"]

        first = load(0)
        return [first, *map(load, range(1, int(np.max(first["partition_count"]))))]


def read(location: str) -> Source:
    """The engine as one module named `model`, with what a live engine would have saved."""
    need_torch("a DeepSpeed folder")
    with suppress(ValueError, OSError):  # each rank's files stay mapped, and so open
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    reader = _Reader(location)
    if split := sorted(filter(_SPLIT.fullmatch, reader.files)):
        raise _OptionError(
            f"{location} has {some(split, 2)}, from DeepSpeed's tensor, pipeline or expert parallelism, which Relume "
            "does not support. Import the weights that DeepSpeed's own tools make of it."
        )
    try:
        source = _source(reader)
    except FormatError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # a pickle can have any shape
        raise FormatError(f"DeepSpeed's files do not fit together ({type(error).__name__}: {error})") from None
    if reader.unread:
        source.notes.append(f"These files of DeepSpeed's are not imported: {listed(sorted(reader.unread))}.")
    return source


def _source(reader: _Reader) -> Source:
    is_stage_3 = any(re.match(r"zero_pp_.*model_states", name) for name in reader.files)
    saved, notes = reader.load(f"{'zero_pp_rank_0_' * is_stage_3}mp_rank_00_model_states.pt"), list[str]()
    model = Weights(without_unread(saved["module"], notes, "model"))
    engine: dict[str, Any] = {"counters": {key: saved[key] for key in _COUNTERS if key in saved}, "parameters": {}}
    if is_stage_3 or any(name.endswith("_optim_states.pt") for name in reader.files):
        ranks = reader.partitions()
        _add_partitions(engine, saved["param_shapes"], ranks)
        model.engine = without_unread(engine, notes, "model")
        if is_stage_3:
            _gather_weights(model, saved, reader, len(ranks))
        if len(ranks) > 1 and saved.get("buffer_names"):
            notes.append("Every rank gets the buffers that rank 0 had.")
    elif is_optimizer(optimizer := without_unread(saved.get("optimizer"), notes, "optimizer")):  # stage 0
        model.engine = engine | {"optimizer": ImportedObject(OPTIMIZER, "", optimizer)}
    else:
        notes.append("It has no optimizer state to go on with, so only the model is taken.")
    if model.engine and saved.get("lr_scheduler") is not None:
        scheduler = without_unread(saved["lr_scheduler"], notes, "scheduler")
        model.engine["scheduler"] = ImportedObject(STATEFUL, "", scheduler)
    settings = saved.get("ds_config", {}).get("zero_optimization", {})
    if settings.get("stage") in (2, 3) and saved.get("frozen_param_shapes", {}) is None:
        model.is_partial = True
        notes.append("It was saved without frozen parameters, so those stay as the script has them.")
    rest = {str(key): each for key, each in saved.items() if not _OWN.fullmatch(str(key)) and key not in _COUNTERS}
    rest = without_unread({key: each for key, each in rest.items() if each is not None}, notes)
    source = Source(rest | {"model": model}, notes, {"model": ImportedObject(MODULE, "module", model)}, main="model")
    source.step = saved["global_steps"]
    source.metrics = {key: each for key, each in rest.items() if isinstance(each, (int, float, str))}
    if source.metrics:
        notes.append(f"These values of the script's are in ckpt.restored.metrics: {listed(source.metrics)}.")
    if left := [key for key in rest if key not in source.metrics]:
        notes.append(f"Left out, but --take can have them: {listed(left)}.")
    source.usage = ["ckpt.track(model=engine)", "ckpt.resume(init_from={run})"]
    return source


def _add_partitions(engine: dict[str, Any], shapes: list[dict[str, Any]], ranks: list[Any]) -> None:
    """`shapes` has the parameters of each flat partition, in their order there."""
    is_stage_3 = "fp32_flat_groups" in ranks[0]
    inner = [each["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"] for each in ranks]
    masters = [each["fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"] for each in ranks]
    if not is_optimizer(inner[0]):
        raise _OptionError("DeepSpeed has saved no settings of its optimizer. Save again without elastic_checkpoint.")
    groups = inner[0]["param_groups"]
    keys = [(at, key) for at, group in enumerate(groups) for key in group["params"]]
    paddings = ranks[0].get("param_alignment_paddings") or [[0] * len(each) for each in shapes]
    for at, ((group, key), members) in enumerate(zip(keys, shapes, strict=True)):
        state = inner[0]["state"].get(key, {})
        moments = [name for name, each in state.items() if isinstance(each, LazyTensor) and each.shape]
        engine[f"(group {group})"] = {name: each for name, each in groups[group].items() if name != "params"}
        engine[f"(counts {group})"] = {name: each for name, each in state.items() if name not in moments}
        arrays = {"fp32": [each[at] for each in masters]}
        arrays |= {name: [each["state"][key][name] for each in inner] for name in moments}
        for kind, flats in arrays.items():
            tensors = _interleaved(flats, members) if is_stage_3 else _consecutive(flats, members, paddings[at])
            for name, tensor in zip(members, tensors, strict=True):
                engine["parameters"].setdefault(name, {"group": group})[kind] = tensor
    if isinstance(scaler := ranks[0].get("loss_scaler"), dict):  # only a dynamic one is read
        engine["loss scale"] = {name: scaler[name] for name in _LOSS_SCALE}


def _consecutive(flats: list[LazyTensor], shapes: dict[str, Any], paddings: list[int]) -> Iterator[LazyTensor]:
    """At stages 1 and 2 the parameters lie in one row, of which each rank has a stretch."""
    start, length = 0, flats[0].shape[0]
    for shape, padding in zip(shapes.values(), paddings, strict=True):
        yield _joined(flats, 0, length, start, shape)
        start += prod(shape) + padding


def _interleaved(flats: list[LazyTensor], shapes: dict[str, Any]) -> Iterator[LazyTensor]:
    """At stage 3 each rank has an equal share of every parameter."""
    at = 0
    for shape in shapes.values():
        length = -(-prod(shape) // len(flats))
        yield _joined(flats, at, length, 0, shape)
        at += length
    if at != prod(flats[0].shape):
        raise FormatError(f"a partition of DeepSpeed's has {prod(flats[0].shape)} elements, and its parameters {at}")


def _joined(flats: list[LazyTensor], at: int, length: int, start: int, shape: Sequence[int]) -> LazyTensor:
    """The tensor from `start` on in a row that has, of each rank's flat tensor, `length` elements from `at` on."""
    item_bytes, stop = flats[0].item_bytes, start + prod(shape)
    for rank in range(start // length, -(-stop // length)) if stop > start else ():
        if flats[rank].dtype != flats[0].dtype or prod(flats[rank].shape) < at + min(length, stop - rank * length):
            raise FormatError(f"rank {rank}'s partition does not hold the parameters that DeepSpeed has listed")

    def read(position: int, out: Bytes) -> None:
        while len(out):
            rank, inside = divmod(start * item_bytes + position, length * item_bytes)
            count = min(len(out), length * item_bytes - inside)
            flats[rank].pieces[0][1](at * item_bytes + inside, out[:count])
            position, out = position + count, out[count:]

    return LazyTensor.whole(flats[0].dtype, item_bytes, shape, read)


def _gather_weights(model: Weights, saved: dict[str, Any], reader: _Reader, ranks: int) -> None:
    """At stage 3 the module has placeholders. The trained weights are their fp32 copies, rounded."""
    model |= {name: _rounded(each["fp32"], model[name]) for name, each in model.engine["parameters"].items()}
    names = [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(ranks)]
    reader.unread -= {*names}  # but for the frozen parameters, they repeat the first
    if frozen := saved.get("frozen_param_shapes"):
        fragments = [reader.load(name)["frozen_param_fragments"] for name in names]
        for name, shape in frozen.items():
            flats = [each[name] for each in fragments]
            model[name] = _joined(flats, 0, prod(flats[0].shape), 0, shape)
    model |= {name: model[first] for name, first in (saved.get("shared_params") or {}).items() if first in model}


def _rounded(tensor: LazyTensor, like: LazyTensor) -> LazyTensor:
    def read(position: int, out: Bytes) -> None:
        first, skipped = divmod(position, like.item_bytes)
        data = np.empty(-(-(skipped + len(out)) // like.item_bytes) * tensor.item_bytes, np.uint8)
        tensor.pieces[0][1](first * tensor.item_bytes, data)
        values = data.view(numpy_dtype(tensor.dtype)).astype(numpy_dtype(like.dtype), copy=False)
        out[:] = values.view(np.uint8)[skipped : skipped + len(out)]

    return LazyTensor.whole(like.dtype, like.item_bytes, tensor.shape, read)
