"""NumPy's values that are more than one block of memory: masked arrays, arrays of objects, and a few others."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from relume._format.document import FormatError
from relume._state import registry, tree
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.nodes import ABSENT, CONTAINER, DIRECT, STATE, Node, UnsupportedError, join
from relume._state.registry import Reach
from relume._state.restore_plan import RestorePlan, misfit, resolved_items
from relume._state.shard import Shard

Parts = dict[str, Any]


class PartsHandler(registry.TypeHandler):
    """A value that is saved as named parts."""

    main: str | None = None
    """The array that must be filled in place if the live value is to stay."""

    def __init__(self, kind: str, *types: type) -> None:
        self._kind, self.names, self.types = f"numpy.{kind}", (f"parts numpy.{kind}",), types

    def matches(self, value: Any) -> bool:
        return type(value) in self.types

    def split(self, value: Any) -> Parts:
        raise NotImplementedError

    def join(self, parts: Parts) -> Any:
        raise NotImplementedError

    def can_refill(self, live: Any, parts: Parts) -> bool:
        return True

    def refill(self, live: Any, parts: Parts) -> None:
        """Give a live value its other parts."""

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return self.split(value).items()

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        fields = {name: capture.encode(part, join(path, name)) for name, part in self.split(value).items()}
        return {"type": "parts", "kind": self._kind, "fields": fields}

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        parts = decoder.table(node["fields"], path)
        return ABSENT if any(part is ABSENT for part in parts.values()) else self.join(parts)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        present = self.split(live) if self.matches(live) and plan.may_keep(live, place) else {}
        if place == DIRECT and not self.matches(live):
            raise misfit(live, f"a {self._kind}")
        parts = {
            name: plan.bind(
                child,
                present.get(name, ABSENT),
                join(path, name),
                place if name == self.main else max(place, STATE if self.main else CONTAINER),
            )
            for name, child in node["fields"].items()
        }
        if plan.is_rehearsal or any(part is ABSENT for part in parts.values()):
            return live
        if present and parts.get(self.main or "") is present.get(self.main or "") and self.can_refill(live, parts):
            plan.then(parts, partial(self.refill, live))
            return live
        if place == DIRECT:
            raise UnsupportedError("has another shape here than in the checkpoint")
        return plan.later(lambda: self.join(resolved_items(parts)))


class MaskedHandler(PartsHandler):
    """Masked arrays, whole or as the block of a `Shard`."""

    main = "data"

    def matches(self, value: Any) -> bool:
        # numpy.ma is slow to import, and no masked array exists before it has been.
        local = value.local if type(value) is Shard else value
        return type(local).__name__ == "MaskedArray" and type(local) is np.ma.MaskedArray

    def split(self, value: Any) -> Parts:
        array = value.local if type(value) is Shard else value
        parts = {"data": array.data, "mask": None if array._mask is np.ma.nomask else array._mask}
        if array is not value:  # every rank must give a block of the mask
            blocks = {"data": array.data, "mask": np.ma.getmaskarray(array)}
            parts = {name: value._like(each) for name, each in blocks.items()}
        # The property would work out a default, which may not fit the dtype.
        fill = array._fill_value
        return parts | {"fill_value": None if fill is None else np.asarray(fill)[()], "hard_mask": array.hardmask}

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if type(live) is not Shard and self.matches(live) and plan.surgery.grow.match(path):
            live._mask = np.ma.getmaskarray(live)  # the same values, with room for a saved mask
        return super().plan_restore(plan, node, live, path, place)

    def join(self, parts: Parts) -> Any:
        data = parts["data"]
        made: Any = np.ma.MaskedArray(data.local if type(data) is Shard else data)
        self.refill(made, parts)
        return data._like(made) if type(data) is Shard else made

    def refill(self, live: Any, parts: Parts) -> None:
        array, mask, fill = getattr(live, "local", live), parts["mask"], parts["fill_value"]
        mask = getattr(mask, "local", mask)
        if mask is not None and mask.shape != array.shape:
            raise FormatError("a mask has another shape than its array")
        array._mask, array._hardmask = np.ma.nomask if mask is None else mask, bool(parts["hard_mask"])
        array._fill_value = None if fill is None else np.array(fill)


class MaskedConstantHandler(PartsHandler):
    """`np.ma.masked`, which a sum over masked values gives."""

    is_immutable = True

    def matches(self, value: Any) -> bool:
        return type(value).__name__ == "MaskedConstant" and value is np.ma.masked

    def split(self, value: Any) -> Parts:
        return {}

    def join(self, parts: Parts) -> Any:
        return np.ma.masked


class ViewHandler(PartsHandler):
    """One of NumPy's subclasses that adds behaviour, and no state."""

    main = "array"

    def __init__(self, kind: type) -> None:
        super().__init__(kind.__name__, kind)
        self._class = kind

    def split(self, value: Any) -> Parts:
        return {"array": value.view(np.ndarray)}

    def join(self, parts: Parts) -> Any:
        return parts["array"].view(self._class)


class ObjectArrayHandler(PartsHandler):
    """Arrays of Python objects, or of strings of any length."""

    def matches(self, value: Any) -> bool:
        return type(value) is np.ndarray and value.dtype.kind in "OT"

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        shape, fields = node["fields"]["shape"], node["fields"]
        if "label" in node and fields["strings"] is None and tree.is_plain(shape) and place != DIRECT:
            is_alike = self.matches(live) and list(live.shape) == shape["items"] and live.flags.writeable
            if not (is_alike and plan.refills(live, np.ndarray, place)):  # its items may refer back to it
                live = np.empty(len(tree.children(fields["items"])), object).reshape(shape["items"])
            plan.claim(node, live)
            plan.then(
                {"items": plan.bind(fields["items"], live.ravel().tolist(), join(path, "items"), place)},
                partial(self.refill, live),
            )
            return live
        return super().plan_restore(plan, node, live, path, place)

    def split(self, value: Any) -> Parts:
        options = {name: getattr(value.dtype, name) for name in ("na_object", "coerce") if hasattr(value.dtype, name)}
        return {"shape": value.shape, "items": value.ravel().tolist(), "strings": options or None}

    def join(self, parts: Parts) -> Any:
        if np.prod(parts["shape"], dtype=object) != len(parts["items"]):
            raise FormatError("an array has another number of items than its shape")
        options = parts["strings"]
        made = np.empty(parts["shape"], np.dtypes.StringDType(**options) if options else object)
        self.refill(made, parts)
        return made

    def can_refill(self, live: Any, parts: Parts) -> bool:
        is_alike = live.shape == parts["shape"] and (live.dtype.kind == "O") == (parts["strings"] is None)
        return bool(is_alike and live.flags.writeable)

    def refill(self, live: Any, parts: Parts) -> None:
        for index, item in zip(np.ndindex(live.shape), parts["items"], strict=True):
            live[index] = item


class SeedSequenceHandler(PartsHandler):
    """A `SeedSequence`, which counts the children that it has spawned."""

    def split(self, value: Any) -> Parts:
        return dict(value.state)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]]:
        return ()

    def join(self, parts: Parts) -> Any:
        self.refill(made := np.random.SeedSequence(0), parts)
        return made

    def refill(self, live: Any, parts: Parts) -> None:
        check_seeds(parts)
        live.__init__(**parts)


def check_seeds(state: Parts) -> None:
    """Refuse a `SeedSequence`'s state that can't be trusted to size its pool."""
    if state["pool_size"] > 1024:
        raise FormatError("a generator's pool size is out of range")


MASKED, OBJECTS = MaskedHandler("masked"), ObjectArrayHandler("objects")
HANDLERS = (
    MASKED,
    OBJECTS,
    MaskedConstantHandler("masked_constant"),
    *map(ViewHandler, (np.matrix, np.recarray, np.char.chararray)),
    SeedSequenceHandler("SeedSequence", np.random.SeedSequence),
)
