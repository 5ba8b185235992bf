"""A folder from `save_pretrained`, or a `Trainer`'s checkpoint-N, which adds the state of the training."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from typing import Any

from relume._convert.importers import deepspeed, live_names, safetensors
from relume._convert.importers.files import naming
from relume._convert.importers.single import read_file
from relume._convert.importers.source import (
    MODULE,
    OPTIMIZER,
    STATEFUL,
    ImportedObject,
    Source,
    Weights,
    is_optimizer,
    listed,
)
from relume._format.document import FormatError, parse, typed
from relume._storage import Folder
from relume._text import some
from relume.errors import _OptionError

_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_WEIGHTS = re.compile(rf"({'|'.join(_STEMS)})(\.[^.]+)?\.(safetensors|bin)(\.index(\.[^.]+)?\.json)?")
"""Its groups are a stem, a variant such as .fp16, a format, the ending of an index, and the variant of that."""
_DCP_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
STATE = "trainer_state.json"


def weight_files(files: Collection[str]) -> list[str]:
    """The file of the weights, their index, or DCP's shards. Empty if the folder is not of this kind."""
    found = [
        (bool(each[2] or each[5]), _STEMS.index(each[1]), each[3] == "bin", not each[4], each[0])
        for each in map(_WEIGHTS.fullmatch, files)
        if each and "-of-" not in each[0]
    ]
    return [min(found)[-1]] if found else sorted(filter(_DCP_SHARD.fullmatch, files))


class Reader:
    """A reader of one folder, which remembers the files and folders in it that it has not read."""

    def __init__(self, folder: Folder, files: Collection[str], inner: Collection[str]) -> None:
        self.folder, self._files = folder, files
        self.unread = {*files, *(f"{each}/" for each in inner)}
        self.notes: list[str] = []

    def json(self, name: str) -> dict[str, Any]:
        if name not in self._files:
            return {}
        with naming(name):
            return parse(self.folder.read(name, 0, 1 << 40).tobytes())

    def load(self, *names: str, path: str) -> Any:
        """What the first of these files that is there holds, or None."""
        name = next((each for each in names if each in self._files), None)
        if name is None:
            return None
        self.unread.discard(name)
        with naming(name):
            return read_file(os.path.join(self.folder.location, name), self.notes, path)

    def _weights(self, names: list[str]) -> dict[str, Any]:
        self.unread -= {*names}
        index: dict[str, Any] = {}
        if names[0].endswith(".json"):
            index = typed(self.json(names[0]).get("weight_map"), dict, "its weight_map")
            names = [*dict.fromkeys(typed(each, str, "a file's name") for each in index.values())]
            if absent := [each for each in names if each not in self._files]:
                raise FormatError(f"its index names {some(absent, 4)}, which the folder does not hold")
            self.unread -= {*names}
        count = len(self.notes)
        state: dict[str, Any] = {}
        state |= safetensors.read(self.folder, [each for each in names if each.endswith(".safetensors")], self.notes)
        for name in (each for each in names if not each.endswith(".safetensors")):
            part = self.load(name, path="model")
            if not isinstance(part, dict) or not all(type(key) is str for key in part):
                raise _OptionError(f"{name} holds no state_dict. Import that file by itself.")
            state |= {key: each for key, each in part.items() if index.get(key, name) == name or key not in state}
        if (absent := [each for each in index if each not in state]) and len(self.notes) == count:
            raise FormatError(f"its index names {some(absent, 4)}, which no file holds")
        return state

    def model(self, keep_names: bool) -> dict[str, Any]:
        """The weights under their live names."""
        names = weight_files(self._files)
        model = self._weights(names)
        if names[0].startswith("adapter_model") and not keep_names:
            model = live_names.of_adapter(model, self.json("adapter_config.json"))
            self.notes.append(
                "This is a PEFT adapter, without its base. Load the base as before, and give it the adapter under the "
                "name 'default': its frozen weights stay as the script has them."
            )
        elif "config.json" in self._files and not keep_names:
            model = live_names.convert(model, lambda: self.json("config.json"), self.notes)
        return model

    def name_the_rest(self) -> None:
        if self.unread:
            self.notes.append(f"These files are not imported: {listed(sorted(self.unread))}.")


def read(folder: Folder, files: Collection[str], inner: Collection[str], *, keep_names: bool) -> Source:
    """The model, and with a `Trainer`'s files, what `relume.transformers.attach` tracks."""
    reader = Reader(folder, files, inner)
    if engine := deepspeed.find(folder, files, inner):
        found, origin = deepspeed.read(engine), os.path.relpath(engine, folder.location) + "/"
        reader.unread -= {"latest", origin}
        reader.notes += found.notes
        model = found.objects["model"].value
    else:
        model, origin = reader.model(keep_names), weight_files(files)[0]
    source = Source(model, reader.notes, {"model": ImportedObject(MODULE, "", model)})
    if STATE in files:
        _add_training(source, reader, origin)
    reader.name_the_rest()
    return source


def _generators(reader: Reader) -> list[Any]:
    """Those of each rank."""
    found = [reader.load("rng_state.pth", "rng_state_0.pth", path="generators")]
    while found[-1] is not None:
        found.append(reader.load(f"rng_state_{len(found)}.pth", path="generators"))
    return found[:-1]


def _add_training(source: Source, reader: Reader, weights: str) -> None:
    has_engine = isinstance(source.value, Weights) and source.value.engine
    optimizer = None if has_engine else reader.load("optimizer.pt", "optimizer.bin", path="optimizer")
    if not has_engine and not is_optimizer(optimizer):
        source.notes.append("It has no optimizer.pt that training could go on with, so only the model is taken.")
        return
    state = reader.json(STATE)
    reader.unread.discard(STATE)
    trainer = {"imported": state, "generators": _generators(reader)}
    source.objects = {"model": ImportedObject(MODULE, weights, source.value)}
    if not has_engine:
        source.objects["optimizer"] = ImportedObject(OPTIMIZER, "optimizer.pt", optimizer)
    for name in ("scheduler", "scaler"):
        if (found := reader.load(f"{name}.pt", path=name)) is not None:
            source.objects[name] = ImportedObject(STATEFUL, f"{name}.pt", found)
    source.objects["trainer"] = ImportedObject(STATEFUL, STATE, trainer)
    source.value, source.main = {name: each.value for name, each in source.objects.items()}, "model"
    source.objects["data"] = ImportedObject(STATEFUL, "", None)
    source.step = typed(state.get("global_step"), int, f"the global_step of {STATE}")
    source.usage = ['relume.transformers.attach(trainer, resume={{"init_from": {run}}})']
