"""A PEFT adapter's names, as they are in the live model. Its file leaves out the adapter's own name."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from relume._convert.importers.source import Weights

_NAME = "default"
_PREFIXES = {"ADALORA": "lora_", "LOHA": "hada_"}
"""How an adapter's layers are named, where that is not after its type."""
_LAYER_ENTRIES = ("weight", "bias")


def with_live_names(saved: Mapping[str, Any], config: Mapping[str, Any]) -> Weights:
    """The state of a `PeftModel` with that adapter, but for its frozen base."""
    kind = str(config.get("peft_type", "LORA"))
    own = (_PREFIXES.get(kind, f"{kind.lower()}_"), "trainable_tokens_")
    copies = [str(each) for each in config.get("modules_to_save") or ()]
    weights = Weights({_live_name(key, own, copies): each for key, each in saved.items()})
    weights.is_partial = True
    return weights


def _live_name(key: str, own: tuple[str, ...], copies: list[str]) -> str:
    if key == "prompt_embeddings":
        return f"prompt_encoder.{_NAME}.embedding.weight"
    if key.endswith(".lora_magnitude_vector"):
        return f"{key}.{_NAME}.weight"
    parts = key.split(".")
    if "original_module" in parts or "modules_to_save" in parts:  # with bias="all", biases are saved once more
        return key.replace(".modules_to_save.", f".modules_to_save.{_NAME}.")
    if any(each.startswith(own) for each in parts):
        parts.insert(len(parts) - (parts[-1] in _LAYER_ENTRIES), _NAME)
        return ".".join(parts)
    ends = (found.end() for each in copies if (found := re.search(rf"{re.escape(each)}\.", key)))
    at = min(ends, default=None)
    return key if at is None else f"{key[:at]}modules_to_save.{_NAME}.{key[at:]}"
