"""The PEFT adapters among the values that an export has selected. It needs neither torch nor PEFT."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from relume._convert.leaves import Leaf
from relume._format.document import FormatError
from relume._text import some

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_PEFT_NAME = re.compile(r"(^|\.)(base_model\.model\.|prompt_encoder\.\w+\.embedding\.|lora_A\.\w+\.weight)")
_UNREPEATABLE = ("pissa_niter", "corda", "lora_ga")
"""Starts that change the base model by chance or by data, so that loading the adapter can't do it again."""
_FOLDER_NAME = re.compile(r"\w[\w +=@-]*")
_AS_THEY_ARE = "The weights were written as they are, which from_pretrained can't load."
_BY_HAND = "build the PEFT model, fill it with relume.open(RUN).load_into(...), and call its save_pretrained"


class Adapter(NamedTuple):
    """One adapter, as PEFT stores it."""

    name: str
    folder: str
    """Within the export; empty for the active one."""
    config: dict[str, Any]
    tensors: dict[str, list[Leaf]]
    """By PEFT's name for it, a tensor's versions: one, unless the ranks differ."""


Adapters = tuple[list[Adapter], list[str]]
"""The adapters to export, and warnings about them. With none, the selected values are exported as they are."""


def _declined(reason: str) -> Adapters:
    return [], [f"{reason}. {_AS_THEY_ARE}"]


class _Model:
    """One PEFT model in a saved module, and those of its entries that are selected."""

    def __init__(self, module: Leaf, prefix: str, selected: Sequence[Leaf]) -> None:
        self.path = f"{module.path}/{prefix[:-1]}".rstrip("/")
        self.module, self._prefix, self._record = module, prefix, module.node["adapters"][prefix]
        self.in_module = [leaf for leaf in selected if leaf.keys[: len(module.keys)] == module.keys]
        self.entries: dict[str, list[Leaf]] = {}
        for leaf in self.in_module:
            if len(leaf.keys) == len(module.keys) + 1 and leaf.keys[-1].startswith(prefix):
                self.entries.setdefault(leaf.keys[-1][len(prefix) :], []).append(leaf)

    def adapters(self, weights: Sequence[Leaf]) -> Adapters:
        """Those whose tensors are all selected. `weights` are the selected entries of all modules."""
        record = self._record
        if "problem" in record:
            return _declined(f"{self.path} has an adapter, but {record['problem']}. To get it, {_BY_HAND}")
        if record["entries"] != sum(name.startswith(self._prefix) for name in self.module.node["state"]):
            return _declined(f"the ranks hold different parts of {self.path}. To get its adapter, {_BY_HAND}")
        chosen, warnings = list[Adapter](), []
        for name in sorted(record["by_name"], key=lambda name: name not in record["active"]):
            adapter = record["by_name"][name]
            if "problem" in adapter:
                warnings.append(f"the adapter {name!r} is not written, as {adapter['problem']}. To get it, {_BY_HAND}.")
                continue
            missing = [entry for entry in adapter["tensors"].values() if entry not in self.entries]
            if not missing:
                tensors = {key: self.entries[entry] for key, entry in adapter["tensors"].items()}
                chosen.append(Adapter(name, _folder(name) if chosen else "", adapter["config"], tensors))
            elif len(missing) < len(adapter["tensors"]):
                warnings.append(f"the adapter {name!r} is not written, as it also needs {some(missing, 2)}.")
        if warnings and not chosen:
            warnings[-1] += f" {_AS_THEY_ARE}"
        return chosen, warnings + (self._shortfalls(chosen, weights) if chosen else [])

    def _shortfalls(self, written: Sequence[Adapter], weights: Sequence[Leaf]) -> list[str]:
        """How the model that PEFT loads differs from what was saved."""
        found, active = [], self._record["active"]
        if len(active) > 1 and written[0].name in active:
            found.append(f"{some(active)} were active together, and from_pretrained loads only {written[0].name!r}.")
        for each in written:
            if (start := str(each.config.get("init_lora_weights"))).startswith(_UNREPEATABLE):
                found.append(
                    f"the adapter {each.name!r} fits only the base that init_lora_weights={start!r} left in this run, "
                    f"which from_pretrained can't make again. To convert it, {_BY_HAND}."
                )
        inside = {id(leaf) for versions in self.entries.values() for leaf in versions}
        if outside := [leaf.path for leaf in weights if id(leaf) not in inside]:
            found.append(f"these lie outside the PEFT model, and need an export of their own: {some(outside, 4)}.")
        return found


def _folder(name: str) -> str:
    if not _FOLDER_NAME.fullmatch(name):
        raise FormatError(f"the adapter {name!r} can't have a folder of that name; leave it out with --skip")
    return name


def find_adapters(modules: Sequence[Leaf], selected: Sequence[Leaf], is_named: bool) -> Adapters:
    """What to make of the `selected` values. `is_named` says that --only has chosen them."""
    arrays = [leaf for leaf in selected if leaf.is_array]
    try:
        models = [_Model(each, prefix, arrays) for each in modules for prefix in each.node.get("adapters", ())]
        models = [each for each in models if each.entries]
        if len(models) > 1:
            return _declined(
                f"there are several PEFT models. Choose one with --only: {some([each.path for each in models])}"
            )
        if models and is_named and len(models[0].in_module) < len(arrays):
            return [], []  # more was asked for than an adapter holds
        if models:
            holders = {each.keys for each in modules}
            return models[0].adapters([leaf for leaf in arrays if leaf.keys[:-1] in holders])
    except (AttributeError, KeyError, TypeError) as error:
        raise FormatError(f"its record of PEFT adapters is malformed ({error!r})") from error
    if not any("adapters" in each.node for each in modules) and any(
        _PEFT_NAME.search(str(leaf.keys[-1])) for leaf in arrays
    ):
        return _declined(
            "this looks like a PEFT model, but the checkpoint has no adapter config. Track the model itself, resume "
            f"the run, save once and export that; or {_BY_HAND}"
        )
    return [], []
