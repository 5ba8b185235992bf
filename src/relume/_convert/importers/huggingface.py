"""A folder from `save_pretrained`, or a `Trainer`'s checkpoint-N, which adds the state of the training."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from relume._convert.importers import live_names, safetensors
from relume._convert.importers.single import read_file
from relume._convert.importers.source import MODULE, OPTIMIZER, STATEFUL, ImportedObject, Source, is_optimizer, listed
from relume._format.document import FormatError, parse, typed
from relume._storage import Folder
from relume._text import some
from relume.errors import _OptionError

_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model", "adapter_model")
_WEIGHTS = re.compile(rf"({'|'.join(_STEMS)})(\.[^.]+)?\.(safetensors|bin)(\.index(\.[^.]+)?\.json)?")
"""Its groups are a stem, a variant such as .fp16, a format, the ending of an index, and the variant of that."""
_DCP_SHARD = re.compile(r"shard-\d+-model-\d+-of-\d+\.safetensors")
_STATE = "trainer_state.json"


def weight_files(files: Collection[str]) -> list[str]:
    """The file of the weights, their index, or DCP's shards. Empty if the folder is not of this kind."""
    found = [
        (bool(each[2] or each[5]), _STEMS.index(each[1]), each[3] == "bin", not each[4], each[0])
        for each in map(_WEIGHTS.fullmatch, files)
        if each and "-of-" not in each[0]
    ]
    return [min(found)[-1]] if found else sorted(filter(_DCP_SHARD.fullmatch, files))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Says which of the folder's files is damaged."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from None


class _Reader:
    """A reader of one folder, which remembers the files that it has not read."""

    def __init__(self, folder: Folder, files: Collection[str]) -> None:
        self._folder, self._files = folder, files
        self.unread = set(files)
        self.notes: list[str] = []

    def json(self, name: str) -> dict[str, Any]:
        if name not in self._files:
            return {}
        with _naming(name):
            return parse(self._folder.read(name, 0, 1 << 40).tobytes())

    def load(self, *names: str, path: str) -> Any:
        """What the first of these files that is there holds, or None."""
        name = next((each for each in names if each in self._files), None)
        if name is None:
            return None
        self.unread.discard(name)
        with _naming(name):
            return read_file(os.path.join(self._folder.location, name), self.notes, path)

    def weights(self, names: list[str]) -> dict[str, Any]:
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
        state |= safetensors.read(self._folder, [each for each in names if each.endswith(".safetensors")], self.notes)
        for name in (each for each in names if not each.endswith(".safetensors")):
            part = self.load(name, path="model")
            if not isinstance(part, dict) or not all(type(key) is str for key in part):
                raise _OptionError(f"{name} holds no state_dict. Import that file by itself.")
            state |= {key: each for key, each in part.items() if index.get(key, name) == name or key not in state}
        if (absent := [each for each in index if each not in state]) and len(self.notes) == count:
            raise FormatError(f"its index names {some(absent, 4)}, which no file holds")
        return state


def read(folder: Folder, files: Collection[str], inner: Collection[str], *, keep_names: bool) -> Source:
    """The model under its live names, and with a `Trainer`'s files, what `relume.transformers.attach` tracks."""
    reader, names = _Reader(folder, files), weight_files(files)
    model = reader.weights(names)
    if names[0].startswith("adapter_model") and not keep_names:
        model = live_names.of_adapter(model, reader.json("adapter_config.json"))
        reader.notes.append(
            "This is a PEFT adapter, without its base. Load the base as before, and give it the adapter under the "
            "name 'default': its frozen weights stay as the script has them."
        )
    elif "config.json" in files and not keep_names:
        model = live_names.convert(model, lambda: reader.json("config.json"), reader.notes)
    source = Source(model, reader.notes, {"model": ImportedObject(MODULE, "", model)})
    if _STATE in files:
        _add_training(source, reader, names[0])
    if left := sorted([*reader.unread, *(f"{each}/" for each in inner)]):
        source.notes.append(f"These files are not imported: {listed(left)}.")
    return source


def _add_training(source: Source, reader: _Reader, weights: str) -> None:
    optimizer = reader.load("optimizer.pt", "optimizer.bin", path="optimizer")
    if not is_optimizer(optimizer):
        source.notes.append("It has no optimizer.pt that training could go on with, so only the model is taken.")
        return
    state = reader.json(_STATE)
    reader.unread.discard(_STATE)
    trainer = {"imported": state, "generators": reader.load("rng_state.pth", "rng_state_0.pth", path="generators")}
    source.objects = {
        "model": ImportedObject(MODULE, weights, source.value),
        "optimizer": ImportedObject(OPTIMIZER, "optimizer.pt", optimizer),
    }
    for name in ("scheduler", "scaler"):
        if (found := reader.load(f"{name}.pt", path=name)) is not None:
            source.objects[name] = ImportedObject(STATEFUL, f"{name}.pt", found)
    source.objects["trainer"] = ImportedObject(STATEFUL, _STATE, trainer)
    source.value, source.main = {name: each.value for name, each in source.objects.items()}, "model"
    source.objects["data"] = ImportedObject(STATEFUL, "", None)
    source.step = typed(state.get("global_step"), int, f"the global_step of {_STATE}")
    source.usage = ['relume.transformers.attach(trainer, resume={{"init_from": {run}}})']
