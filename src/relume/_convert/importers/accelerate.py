"""A folder from Accelerate's `save_state`, which has a file or a folder for each object."""

from __future__ import annotations

import os
import random
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from relume._convert.importers import deepspeed, huggingface
from relume._convert.importers.objects import number_of
from relume._convert.importers.single import need_torch
from relume._convert.importers.source import MODULE, OPTIMIZER, STATEFUL, ImportedObject, Source, is_optimizer
from relume._format.document import FormatError
from relume._state import generators, registry
from relume._state.nodes import Node
from relume._state.values import to_text
from relume._storage import Folder
from relume.errors import _OptionError

_GENERATORS = re.compile(r"random_states_\d+\.pkl")
_PARTS = {
    r"(?:pytorch_)?model(?:_fsdp)?(_\d+)?(?:\.safetensors|\.bin|/)": ("model", MODULE),
    r"pytorch_lora_weights()\.safetensors": ("lora", MODULE),
    r"optimizer(_\d+)?(?:\.bin|/)": ("optimizer", OPTIMIZER),
    r"scheduler(_\d+)?\.bin": ("scheduler", STATEFUL),
    r"scaler()\.pt": ("scaler", STATEFUL),
    r"custom_checkpoint(_\d+)\.pkl": ("custom", STATEFUL),
}
"""For a file, or a folder with its slash: the tracked name, to which its number is added, and the kind."""


def is_state(files: Collection[str]) -> bool:
    """Whether a folder with these files is of this kind. A `Trainer` has an optimizer.bin too."""
    return huggingface.STATE not in files and ("optimizer.bin" in files or any(map(_GENERATORS.fullmatch, files)))


def read(folder: Folder, files: Collection[str], inner: Collection[str], *, keep_names: bool) -> Source:
    """The objects, named as their files are: `model`, `model_1`, `optimizer`, `custom_0` and so on."""
    need_torch("Accelerate's state")
    reader = huggingface.Reader(folder, files, inner)
    source = Source(None, reader.notes, main="model")
    if names := huggingface.weight_files(files):
        source.objects["model"] = ImportedObject(MODULE, names[0], reader.model(keep_names))
    for entry in sorted(reader.unread):
        parts = ((re.fullmatch(pattern, entry), *part) for pattern, part in _PARTS.items())
        found, name, kind = next((each for each in parts if each[0]), (None, entry[:-1], MODULE))
        if found and found[1] and (found[1] != "_0" or name == "custom"):
            name += found[1]
        if name in source.objects or not (found or entry.endswith("/")):
            continue
        value = _read_inner(source, reader, entry, keep_names) if entry[-1] == "/" else reader.load(entry, path=name)
        if is_optimizer(value) if kind == OPTIMIZER else value is not None:
            source.objects[name] = ImportedObject(kind, entry, value)
            reader.unread.discard(entry)
        else:
            reader.unread.add(entry)
    if not any(each.kind == MODULE for each in source.objects.values()):
        raise _OptionError(
            f"{folder.location} is Accelerate's, but has no model's weights in a form that import reads. Import its "
            "files one by one."
        )
    if "model.safetensors" in files and "config.json" not in files:
        source.notes.append("Accelerate saves a tied weight under its first name only. Put any other back with --tie.")
    ranks = sum(bool(_GENERATORS.fullmatch(each)) for each in files)
    if ranks == 1 and "random_states_0.pkl" in files:  # an import is one rank's checkpoint, so it can't hold several
        source.generators = _generators(reader.load("random_states_0.pkl", path="generators"))
    source.value = {name: each.value for name, each in source.objects.items()}
    source.step = _step(source, folder.location, ranks) if source.step is None else source.step
    reader.name_the_rest()
    return source


def _read_inner(source: Source, reader: huggingface.Reader, entry: str, keep_names: bool) -> Any:
    """What DeepSpeed, FSDP or a hook that calls `save_pretrained` has put in a folder. None for any other."""
    from relume._convert.importers import dcp

    folder = Folder(os.path.join(reader.folder.location, entry[:-1]))
    files = folder.list("")
    if ".metadata" in files:
        state = dcp.read(folder, ".metadata", files)
        return state.get("model", state.get("optimizer"))
    if deepspeed.find(folder, files, ()):
        found = deepspeed.read(folder.location)
        source.step, source.metrics = found.step, found.metrics
    elif huggingface.weight_files(files):
        found = huggingface.read(folder, files, (), keep_names=keep_names)
    else:
        return None
    source.notes += [f"{entry[:-1]}: {each}" for each in found.notes]
    return found.objects["model"].value


def _generators(saved: Any) -> dict[str, Node]:
    """The nodes of the global generators."""
    from relume._convert.importers.torch_values import tensor_of

    python, numpy = random.Random(), np.random.RandomState()
    try:
        python.setstate(saved["random_state"])
        numpy.set_state(saved["numpy_random_seed"])
        states = {"cpu": saved["torch_manual_seed"]}
        if (cuda := saved.get("torch_cuda_manual_seed")) is not None:
            states["cuda"] = cuda[0] if isinstance(cuda, list) else cuda
        texts = {device: to_text(tensor_of(each).numpy().tobytes()) for device, each in states.items()}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"random_states_0.pkl does not hold Accelerate's generators ({error})") from None
    handlers: Any = {"python": registry.handler_of(python), "numpy": registry.handler_of(numpy)}
    nodes = {name: generators.node_of(handlers[name], each) for name, each in (("python", python), ("numpy", numpy))}
    for device, text in texts.items():
        nodes["torch" if device == "cpu" else device] = {"type": "generator", "kind": f"torch:{device}", "state": text}
    return nodes


def _step(source: Source, location: str, ranks: int) -> int | None:
    """Accelerate's own `step` counts the batches of an accumulation, so the steps done have to be inferred."""
    entries = source.value.get("optimizer", {}).get("state", {}).values()
    counts = [number_of(each.get("step")) for each in entries if isinstance(each, dict)]
    named = re.fullmatch(r"(?:checkpoint-|step[-_])(\d+)", os.path.basename(os.path.abspath(location)))
    scheduler = source.value.get("scheduler")
    scheduled = scheduler.get("last_epoch") if isinstance(scheduler, dict) else None
    guesses = {
        "the optimizer's count": max((each for each in counts if isinstance(each, (int, float))), default=None),
        "the number in the folder's name": named and int(named[1]),
        # A prepared scheduler steps once for each rank.
        "the scheduler's count for one rank": scheduled // max(ranks, 1) if type(scheduled) is int else None,
    }
    for origin, step in guesses.items():
        if step is not None:
            source.notes.append(f"Accelerate saves no step, so it is taken to be {origin}, unless --step is given.")
            return int(step)
    return None
