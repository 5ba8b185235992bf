"""The part of a restore's plan that decides which array gets a saved one's values."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from relume._state import reducers, registry
from relume._state.changes import Changes
from relume._state.decode import ReadAhead
from relume._state.given import signature, spelt
from relume._state.nodes import ABSENT, CONTAINER, COPY, DIRECT, PRIVATE, ArrayNode, EachNode, UnsupportedError
from relume._state.origins import Origin
from relume._state.overlaps import MAX_SPREAD, Region
from relume._state.shard import Shard
from relume._state.surgery import Surgery
from relume._state.targets import ArrayRead, Layout, Targets, grown
from relume._state.tracked import Tracked


class ArrayPlan:
    """The arrays of one round of a restore's plan. `RestorePlan` builds on this."""

    def __init__(self, tracked: Tracked, layout: Layout, terms: Any, memo: Any) -> None:
        self.tracked, self.layout = tracked, layout
        self.surgery: Surgery = terms.surgery
        self.changes: Changes | None = terms.changes
        self.targets = Targets(layout, memo.reserved, tracked)
        self.actions: list[Callable[[], object]] = []
        self.warnings: list[str] = []
        self.outcomes: dict[str, dict[str, None]] = {"grown": {}, "left": {}, "dropped": {}}
        """The paths that surgery has touched."""
        self.new_array: Callable[[ArrayNode], Any] | None = None
        """From `bind_beside`."""
        self.is_growing = bool(self.surgery.grow)
        self._rules: reducers.Reducers = terms.rules
        self._ahead: ReadAhead = memo.ahead
        self._fixed_regions: dict[str, Region] = memo.regions
        self._regions = dict(memo.regions)
        self._dealt: dict[Hashable, Any] = {}
        self._split_lengths: dict[str, tuple[str, list[int]]] = {}
        """By the path of a container: its first array that is split, and the saved ranks' numbers of rows."""

    def _array(self, node: ArrayNode, live: Any, path: str, place: int, own: Origin | None, may_fill: bool) -> Any:
        """`own` says that `live` is the very array that was saved."""
        is_ordinary = may_fill and place < COPY and not self.is_growing and "view" not in node
        if is_ordinary and self.targets.take_plain(node, live, path, place == DIRECT):
            return live
        if node["library"] == "buffer" and (handler := registry.handler_of(live)).is_rebound and handler.arrays:
            found = self._ahead.array(node, path)  # as format 1 has a JAX array
            return live if found is ABSENT else handler.arrays.assign(self, found, live)
        if self.is_growing and self.surgery.grow.match(path):
            node = self.grow(node, live, path)
        new = partial(self._new, node, live, path)
        is_strict = place == DIRECT or ("within" in node and live is not ABSENT)
        if place >= COPY and not is_strict and not registry.is_essential(live):
            return self.targets.copy(node, new, is_private=place == PRIVATE)
        value = ABSENT
        if "view" in node and "within" not in node and not (node.get("same") and self.targets.is_bound(node)):
            value = self._view(node, live if may_fill else ABSENT, path, is_strict or own is not None)
        if value is ABSENT:
            value = (
                self.targets.bind(node, live, path, is_strict, new)
                if may_fill or is_strict
                else self.targets.anew(node, new)
            )
        if value is not live and place == CONTAINER and self._rules.find(path) is not reducers.split:
            self._check_swap(node, live, path, own)
        if isinstance(value, Shard):
            self.tracked.declare(value)
        return value

    def _new(self, node: ArrayNode, live: Any, path: str) -> Any:
        if registry.arrays_for(node).is_immutable:  # so it must be whole before its container is built
            return self._ahead.array(node, path, live, self.targets)
        value = self.new_array(node) if self.new_array else None
        value = self.targets.allocate(node, live) if value is None else value
        self.targets.read(node, value, path)
        return value

    def _view(self, node: ArrayNode, live: Any, path: str, must_stay: bool) -> Any:
        """An array in the memory that it shared with others. `ABSENT` if it is to be bound as any other."""
        group, size_bytes = node["view"][:2]
        must_stay |= registry.is_essential(live)
        fits, region = self.targets.fits(node, live, must_stay), self._regions.get(group)
        mine = Region.around(live, node) if fits else None
        if mine and (region is None or region.address == mine.address):
            self._regions[group] = mine
        elif mine and must_stay and group not in self._fixed_regions:
            self._fixed_regions[group], self.targets.must_redo = mine, True
        elif must_stay and fits:
            other = "other arrays" if group == node["key"] else group
            self.warnings.append(
                f"{path} shared its memory with {other} in the checkpoint, and does not here, so a write to one no "
                "longer reaches the other. Make the same views before resume()."
            )
        elif not must_stay:
            if region is None:
                whole: ArrayNode = {
                    "key": group,
                    "dtype": "uint8",
                    "item_bytes": 1,
                    "device": node.get("device", "cpu"),
                }
                self.layout.check_size(whole | {"shape": [size_bytes // MAX_SPREAD]})
                arrays = registry.arrays_for(node)
                found = arrays.allocation(arrays.allocate(whole, [size_bytes], live, self.tracked))
                region = found and self._regions.setdefault(group, Region(found[0], 0, found[1]))
            if region and (view := region.view(node)) is not None:
                return self.targets.adopt(node, view, path)
        return ABSENT

    def grow(self, node: ArrayNode, live: Any, path: str) -> ArrayNode:
        """The node that puts a saved array into the start of a larger live one."""
        if larger := grown(node, self.targets.describe(live, False)):
            self.outcomes["grown"][f"{path} from {node['shape']} to {larger['shape']}"] = None
        return larger or node

    def _check_swap(self, node: ArrayNode, live: Any, path: str, own: Origin | None) -> None:
        """An array is being replaced by one of another shape. Whatever still refers to it is left with a dead one."""
        info, changes = self.targets.describe(live, False), self.changes
        if info is None or 0 in info.shape or (info.shape, info.dtype) == (node["shape"], node["dtype"]):
            return
        here, there = f"{info.dtype}{info.shape}", f"{node['dtype']}{node['shape']}"
        remedy = f"pass skip=[{path!r}]" + (f" or grow=[{path!r}]" if info.is_fillable else "")
        if changes is not None:
            first = changes.given.shapes.get(path)
            if own and changes.resized.get(path) != spelt(signature(live)) and any(changes.given.origins.holders(own)):
                raise UnsupportedError(
                    f"is {here} here, and {there} in the checkpoint, and the program holds it outside the tracked "
                    f"state too, so it can't be replaced. Make it in the saved shape, or {remedy}"
                )
            if changes.rebound.get(path) == spelt(signature(live)) or first != signature(live):
                return
            self.actions.append(partial(changes.given.shapes.pop, path, None))  # so that the next start hears it too
        self.warnings.append(
            f"{path} is {here} here, and has been replaced by the checkpoint's {there}. Whatever else refers to the "
            f"old array still has its first values. To keep the live one, {remedy}; to take the saved one quietly, "
            "start with None."
        )

    def _split(self, node: EachNode, live: Any, path: str, place: int, whole_share: Callable[[], Any]) -> Any:
        """This rank's share of the rows. `whole_share` reads it where it can't go straight into an array."""
        whole, parts = reducers.parts_of(node)
        arrays, layout = registry.arrays_for(whole), self.layout
        lengths = [each["shape"][0] for each in parts]
        other, its_lengths = self._split_lengths.setdefault(path.rpartition("/")[0] or path, (path, lengths))
        if lengths != its_lengths:
            self.warnings.append(
                f'{other} and {path} have different numbers of rows, so "split" has cut each on its own. If they '
                "describe the same things, give both one row for each thing, as in the shape (n, 3) and not (3 * n,)."
            )
        if arrays.is_immutable or any(each["type"] != "array" for each in (whole, *parts)):
            value = whole_share()
            if place == DIRECT and value is not ABSENT and getattr(live, "shape", None) == value.shape:
                self.actions.append(partial(live.__setitem__, ..., value))
                return live
            return live if value is ABSENT else value
        shares = reducers.share_of(parts, layout.rank, layout.size)
        shape = [sum(count for _, _, count in shares), *whole["shape"][1:]]
        source = tuple((each["key"], each["domain"]) for each in parts)  # two names for one array stay one
        if parts and place != DIRECT and source in self._dealt:
            return self._dealt[source]
        value = self._dealt[source] = live if place == DIRECT else arrays.allocate(whole, shape, live, self.tracked)
        target = self.targets.describe(value, True)
        if target is None or (target.shape, target.dtype) != (shape, whole["dtype"]) or not target.is_fillable:
            raise UnsupportedError(
                f"gets {whole['dtype']}{shape} here, which does not fit into the live array. Keep arrays whose length "
                f'changes in a dict, and track that: ckpt.track({path}={{"rows": array}})'
            )
        done, rest = 0, [0] * len(shape[1:])
        for part, first, count in shares:
            memory = target.blocks[0][1].part(([done, *rest], [count, *shape[1:]]))
            self.targets.reads += (
                [ArrayRead(part["key"], part["domain"], [first, *rest], memory)] if memory.size_bytes else []
            )
            done += count
        return value
