"""bitsandbytes' quantized layers, whose `state_dict` has scales that their own loading code can't take back."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from relume._state.handlers.torch.views import ModuleView
from relume._state.restore_plan import resolved


def scales(view: ModuleView) -> dict[str, str]:
    """The names of those entries, each with the prefix of its layer."""
    layers = sys.modules.get("bitsandbytes.nn")
    if layers is None:
        return {}
    kinds = layers.Linear4bit, layers.Linear8bitLt
    found = {}
    for name in view.raw_names.keys() - view.parameters.keys() - view.buffers.keys():
        prefix = view.prefix_of(name)
        if isinstance(view.owners[prefix], kinds) and name[len(prefix) :].startswith(("weight", "SCB")):
            found[name] = prefix
    return found


def put_scales(layer: Any, entries: Mapping[str, Any]) -> None:
    """Give a layer, whose packed weight has been filled in place, the scales that go with it."""
    weight, entries = layer.weight, {name: resolved(each) for name, each in entries.items()}
    if "SCB" not in entries:
        kind = sys.modules["bitsandbytes.functional"].QuantState
        layer.quant_state = weight.quant_state = state = kind.from_dict(entries, weight.device)
        weight.blocksize, weight.compress_statistics = state.blocksize, state.nested
        return
    for holder in (weight, layer.state):  # a first forward pass moves them from the one to the other
        if holder.SCB is not None:
            holder.CB, holder.SCB = weight.data, entries["SCB"].to(weight.device)
