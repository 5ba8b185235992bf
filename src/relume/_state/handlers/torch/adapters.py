"""What `relume export` needs to write a module's PEFT adapters: their configs, and which entries are theirs.

PEFT itself says which those are, so every tuner that stores its tensors as they are trained is covered.
"""

from __future__ import annotations

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from relume._state.handlers.torch.steps import is_trained
from relume._state.handlers.torch.views import ModuleView
from relume._state.nodes import ModuleNode

_AS_TRAINED: dict[str, dict[str, Any]] = {
    "ADALORA": {"rank_pattern": None},
    "VBLORA": {"save_only_topk_weights": False},
}
"""Settings that keep a tuner from compressing its tensors as it saves them."""
_COMPUTED = "PEFT computes some of its tensors as it saves them"

_known: Any = WeakIdKeyDictionary()
"""For each PEFT model, its last record and all that went into it. Asking PEFT takes too long for every save."""
_changed: Any = WeakIdKeyDictionary()
"""For each PEFT model, the names that a save or a restore has found trained. Frozen again, they still differ."""


def with_adapters(node: ModuleNode, view: ModuleView) -> ModuleNode:
    """`node`, with the field `adapters` if the module holds a PEFT model."""
    if (peft := sys.modules.get("peft")) is None:
        return node
    found: dict[str, Any] = {}
    for prefix, module in view.owners.items():
        is_tuned = "peft_config" in vars(module) or isinstance(module, peft.PeftModel)
        if is_tuned and not prefix.startswith(tuple(found)):
            try:
                found[prefix] = _Model(peft, view, prefix, node).record()
            except Exception as error:  # it only serves an export, and must not cost a checkpoint
                found[prefix] = {"problem": f"PEFT could not describe it ({type(error).__name__}: {error})"}
    if found:
        node["adapters"] = found
    return node


def note_restored(node: ModuleNode, view: ModuleView) -> None:
    """Have later saves keep in each adapter what the restored one had of the base model."""
    with suppress(AttributeError, KeyError, TypeError):  # it only serves an export, and must not cost a restore
        for prefix, record in node.get("adapters", {}).items():
            for adapter in record.get("by_name", {}).values():
                _changed.setdefault(view.owners[prefix], set()).update(adapter.get("tensors", {}).values())


def _plain(value: Any) -> Any:
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


class _Model:
    """One PEFT model in a tracked module. Names here start at the PEFT model."""

    def __init__(self, peft: Any, view: ModuleView, prefix: str, node: ModuleNode) -> None:
        self._peft, self._view, self._prefix, self._module = peft, view, prefix, view.owners[prefix]
        self._names = [name[len(prefix) :] for name in node["state"] if name.startswith(prefix)]
        self._parameters = {
            name: view.parameters[prefix + name] for name in self._names if prefix + name in view.parameters
        }
        # `PeftModel.from_pretrained` wants the names that a PeftModel would have around what was tuned.
        if isinstance(self._module, peft.PeftModel):
            self._base, self._wrapping = self._module.get_base_model(), ""
        elif isinstance(self._module, peft.tuners.tuners_utils.BaseTuner):
            self._base, self._wrapping = self._module.model, "base_model."
        else:
            self._base, self._wrapping = self._module, "base_model.model."

    def record(self) -> dict[str, Any]:
        """The model's entry in `adapters`."""
        configs = {name: self._as_exported(config) for name, config in self._module.peft_config.items()}
        texts = {name: json.dumps(each.to_dict(), default=_plain, allow_nan=False) for name, each in configs.items()}
        changed = _changed.setdefault(self._module, set())
        changed.update(name for name, each in self._parameters.items() if is_trained(each))
        trained = [name for name in self._parameters if name in changed]
        active = getattr(self._module, "active_adapters", [*configs])
        active = [*(active() if callable(active) else active)]
        basis = texts, self._names, trained, active
        if (known := _known.get(self._module)) is None or known[0] != basis:
            moved = self._moved_in_base(trained)
            adapters = {name: self._adapter(name, configs[name], json.loads(texts[name]), moved) for name in configs}
            known = _known[self._module] = basis, {"entries": len(self._names), "active": active, "by_name": adapters}
        return dict(known[1])

    def _as_exported(self, config: Any) -> Any:
        config = copy.copy(config)
        config.inference_mode = True  # which also keeps PEFT from running a prompt encoder
        config.base_model_name_or_path = config.base_model_name_or_path or vars(self._base).get("name_or_path") or None
        vars(config).update(_AS_TRAINED.get(config.peft_type.value, {}))
        return config

    def _adapter(self, name: str, config: Any, settings: dict[str, Any], moved: list[str]) -> dict[str, Any]:
        encoder = {
            each: value for each, value in self._parameters.items() if each.startswith(f"prompt_encoder.{name}.")
        }
        if any(hasattr(each, "device_mesh") for each in encoder.values()):
            return {"problem": "its prompt encoder is sharded"}  # PEFT would gather it
        stand_ins = {each: torch.empty(0, device="meta") for each in self._names}
        configs, live = self._module.peft_config, self._module.peft_config[name]
        configs[name] = config
        try:
            chosen = self._peft.get_peft_model_state_dict(self._module, stand_ins, name, save_embedding_layers=False)
        finally:
            configs[name] = live
        sources = {id(value): each for each, value in (*stand_ins.items(), *encoder.items())}
        tensors = {self._wrapping + key: sources.get(id(value)) for key, value in chosen.items()}
        if None in tensors.values() or not encoder.keys() <= set(tensors.values()):
            return {"problem": _COMPUTED}
        if config.task_type is None:
            kind = type(self._base)
            settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        return {"config": settings, "tensors": {self._wrapping + each: each for each in moved} | tensors}

    def _moved_in_base(self, trained: list[str]) -> list[str]:
        """The base model's own entries that a fresh copy of it would not have. PEFT loads them with the adapter."""
        new = {id(each) for each in self._resized_embeddings()}
        names = [*trained, *(name for name, each in self._parameters.items() if id(each) in new)]
        for name in self._names:
            owner, _ = self._view.buffers.get(self._prefix + name, (None, None))
            if getattr(owner, "track_running_stats", False):
                names.append(name)
        # PEFT keeps what belongs to an adapter in tables by the adapter's name.
        tables = tuple(
            prefix[len(self._prefix) :]
            for prefix, each in self._view.owners.items()
            if prefix.startswith(self._prefix) and self._is_table(each)
        )
        own = {id(each) for name, each in self._parameters.items() if name.startswith(tables)}
        return [
            name
            for name in dict.fromkeys(names)
            if not name.startswith(tables) and id(self._parameters.get(name)) not in own
        ]

    def _is_table(self, module: Any) -> bool:
        keys = {*module.keys()} if isinstance(module, (torch.nn.ModuleDict, torch.nn.ParameterDict)) else set()
        return bool(keys) and keys <= self._module.peft_config.keys()

    def _resized_embeddings(self) -> Iterator[Any]:
        """Their parameters, if the vocabulary is not the size that the base model's config on this disk gives."""
        with suppress(AttributeError, OSError, ValueError):
            config = self._base.config
            if not config.name_or_path:
                return
            original = type(config).from_pretrained(config.name_or_path, local_files_only=True)
            if original.get_text_config().vocab_size != config.get_text_config().vocab_size:
                for layer in filter(None, (self._base.get_input_embeddings(), self._base.get_output_embeddings())):
                    yield from layer.parameters()
