"""The walk from a tree to live objects.

A plan changes nothing. It lists the memory to fill, the changes to make once that is done, and the
ways in which the objects do not fit.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH
from relume._state import reducers, registry
from relume._state.changes import Changes
from relume._state.decode import Decoder, Problem, ReadAhead, versions
from relume._state.given import REPLACED, signature, spelt
from relume._state.memory import finish_device_work
from relume._state.nodes import ABSENT, ArrayNode, EachNode, LargerError, Node, UnsupportedError, join
from relume._state.shard import Shard
from relume._state.surgery import Surgery
from relume._state.targets import ArrayRead, Layout, Targets, grown
from relume._state.tracked import Tracked
from relume._state.walk import walk

DIRECT, CONTAINER, STATE, COPY = range(4)
"""Where a value lies: tracked by name, in a container, or in what a `state_dict()` returned. The last is as `STATE`,
but for code that must be handed arrays of its own."""

MISSING = "is not in the checkpoint"
_REFILLABLE = (list, deque, set, dict, OrderedDict, Counter, defaultdict)


class Later:
    """A stand-in for a value that can be made only once its arrays have been filled."""

    value: Any = ABSENT


def resolved(value: Any) -> Any:
    """In an action: what a value from `bind` has turned out to be."""
    return value.value if type(value) is Later else value


@dataclass(frozen=True)
class Terms:
    """How a checkpoint is to be matched to the objects."""

    rules: reducers.Reducers = field(default_factory=lambda: reducers.Reducers(None))
    surgery: Surgery = field(default_factory=Surgery)
    is_training: bool = False
    """Whether gradients and DDP's buckets are restored too."""
    changes: Changes | None = None
    """In a resume: what the script has changed."""
    is_lenient: bool = False
    """Whether names that differ are left for a module's own loading code to judge."""
    torch_ranks: frozenset[int] = frozenset()


@dataclass
class Memo:
    """What one round of binding learns for the next."""

    ahead: ReadAhead
    reserved: dict[Hashable, Hashable] = field(default_factory=dict)


class RestorePlan:
    """One round of the walk. It is made again until it needs no array's values that have not been read ahead."""

    is_rehearsal = False

    def __init__(self, tracked: Tracked, layout: Layout, terms: Terms, memo: Memo) -> None:
        self.tracked = tracked
        self.layout = layout
        self.terms = terms
        self.surgery, self.changes, self.is_training = terms.surgery, terms.changes, terms.is_training
        self.targets = Targets(layout, memo.reserved, tracked)
        self.actions: list[Callable[[], object]] = []
        self.last_actions: list[Callable[[], object]] = []
        """Changes that need the parameters that every module has ended up with."""
        self.joint_actions: list[Callable[[], object]] = []
        """Changes that use the job's own group, so that every rank must be known to get there."""
        self.problems: list[Problem] = []
        self.decoder = Decoder(memo.ahead, terms.rules, self.problems, is_strict=True)
        """For what is made anew whatever the live objects hold, such as a key."""
        self._reader = Decoder(memo.ahead, terms.rules, self.problems, is_strict=False)
        self.unclaimed: list[str] = []
        """Saved paths with no live object on this rank. Another rank may have it."""
        self.warnings: list[str] = []
        self.may_be_lenient = False
        """Whether some names differ where a module's own loading code might accept that."""
        self.outcomes: dict[str, dict[str, None]] = {"grown": {}, "left": {}, "dropped": {}}
        """The paths that surgery has touched."""
        self.left: list[tuple[str, Any]] = []
        self.vectors: list[tuple[str, Any, Any]] = []
        """The path, live value and next value of whatever may hold a Shard's ids."""
        self.new_array: Callable[[ArrayNode], Any] | None = None
        self.companion: Any = None
        """These two are from `bind_beside`."""
        self.gradients: Any = None
        """Set by a handler: what the tensors' gradients are to become."""
        self._rules = terms.rules
        self.is_cutting = bool(self.surgery.skip or self.surgery.only)
        self.is_growing = bool(self.surgery.grow)
        self._has_later = False
        self._ahead = memo.ahead
        self._taken: set[int] = set()
        self._named = set(map(id, tracked.objects.values()))
        self._values: dict[str, Any] = dict(tracked.objects)
        """What each path outside a `state_dict` is to have."""
        self._depth = 0
        self._dealt: dict[Hashable, Any] = {}
        self._split_lengths: dict[str, tuple[str, list[int]]] = {}
        """By the path of a container: its first array that is split, and the saved ranks' numbers of rows."""

    def bind(self, node: Any, live: Any, path: str, place: int) -> Any:
        """The value that `path` is to have: `live` itself, wherever it can be restored in place."""
        if self.is_cutting and self.leaves(path, live, is_saved=True):
            return live
        is_array = type(node) is dict and node["type"] == "array"
        if self.changes is not None and not is_array:
            node = self.changes.choose(node, path)
            if place == CONTAINER and self.changes.rebound.get(path) == REPLACED:
                self._taken.add(id(live))  # whatever else holds the script's own is to keep its first values
        if is_array:  # most nodes are, and none has anything inside it
            try:
                value = self._array(node, live, path, place)
                if "int" in node["dtype"]:
                    self.vectors.append((path, live, value))
                local = value.local if type(value) is Shard else value
                if self.is_training and (arrays := registry.handler_of(local).arrays):
                    arrays.plan_gradient(self, node, local)
                return value
            except UnsupportedError as error:
                return self._misfit(error, live, path)
        kind = type(node)
        if kind is not dict and kind is not list:
            return node
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH + 8:
                raise FormatError("its values are nested too deeply")
            if kind is list:
                node = {"type": "list", "items": node}
            tied = self._values.get(node.get("tie"), ABSENT)
            if tied is not ABSENT and (place == CONTAINER or tied is live):
                return tied
            if node["type"] == "each":
                value = self._each(node, live, path, place)
                self.vectors.append((path, live, value))
            else:
                value = registry.handler_for(node).plan_restore(self, node, live, path, place)
            if place < STATE:
                self._values.setdefault(node.get("tie", path), value)
            return value
        except UnsupportedError as error:
            return self._misfit(error, live, path)
        finally:
            self._depth -= 1

    def bind_beside(
        self, new_array: Callable[[ArrayNode], Any], node: Any, live: Any, path: str, place: int, companion: Any = None
    ) -> Any:
        """`bind`, where `new_array` knows how to lay out the new arrays inside, which belong with `companion`."""
        outer = self.new_array, self.companion
        self.new_array, self.companion = new_array, self.companion if companion is None else companion
        try:
            return self.bind(node, live, path, place)
        finally:
            self.new_array, self.companion = outer

    @property
    def is_unsettled(self) -> bool:
        """Whether arrays must be read first. The plan is then incomplete, and is made again."""
        return bool(self._ahead.targets.reads)

    def discard(self) -> None:
        """Drop the actions, which refer back to the plan. The garbage collector takes long to free a large one."""
        for actions in (self.actions, self.last_actions, self.joint_actions):
            actions.clear()
        self.gradients = None

    def _misfit(self, error: UnsupportedError, live: Any, path: str) -> Any:
        self.problems.append(Problem(path, str(error), isinstance(error, LargerError)))
        return live

    def refuse(self, path: str, text: str) -> None:
        self.problems.append(Problem(path, text))

    def leaves(self, path: str, live: Any, *, is_saved: bool) -> bool:
        """Whether `path` is not to be loaded. If so, that is noted."""
        if not self.is_cutting or not self.surgery.leaves(path):
            return False
        for outcome, is_so in (("left", live is not ABSENT), ("dropped", is_saved)):
            self.outcomes[outcome].update({path: None} if is_so else {})
        self.left.append((path, live))
        return True

    def bind_entries(
        self, saved: Iterable[tuple[Any, Node]], present: Mapping[Any, Any], path: str, place: int
    ) -> dict[Any, Any]:
        """The entries that a table is to have: the saved ones, and those of `present` that are left alone."""
        items = {}
        for key, child in saved:
            if (value := self.bind(child, present.get(key, ABSENT), join(path, key), place)) is not ABSENT:
                items[key] = value
        for key, live in present.items() if self.is_cutting else ():
            if key not in items and self.leaves(join(path, key), live, is_saved=False):
                items[key] = live
        return items

    def later(self, make: Callable[[], Any]) -> Any:
        """The value that `make` will give, once the arrays are filled and the actions so far have run."""
        later, self._has_later = Later(), True
        self.actions.append(lambda: setattr(later, "value", make()))
        return later

    def build(self, items: Any, make: Callable[[Any], Any]) -> Any:
        """`make(items)` for a list or dict of values from `bind`: now, or later if one of them must wait."""
        if self._has_later and Later in map(type, items.values() if type(items) is dict else items):
            return self.later(lambda: make(resolved_items(items)))
        return make(items)

    def then(self, items: Any, use: Callable[[Any], object]) -> None:
        """Add an action that uses such a list or dict."""
        self.actions.append(lambda: use(resolved_items(items) if self._has_later else items))

    def bind_tracked(self, name: str, node: Any) -> None:
        live = self.tracked.objects[name]
        count = len(self.problems)
        if self.bind(node, live, name, DIRECT) is not live and len(self.problems) == count and not self.is_unsettled:
            self.refuse(name, f"is a {type(live).__name__} here, and {_kind(node)} in the checkpoint")
        self.actions.append(finish_device_work)  # the job's other streams know nothing of what its actions queue

    def detach(self, node: Any, path: str) -> Any:
        """A node's value on its own, with shards joined. `ABSENT` until its arrays have been read."""
        return self._reader.decode(node, path)

    def _array(self, node: ArrayNode, live: Any, path: str, place: int) -> Any:
        if place != COPY and not self.is_growing and self.targets.take_plain(node, live, path, place == DIRECT):
            return live
        return self._any_array(node, live, path, place)

    def _any_array(self, node: ArrayNode, live: Any, path: str, place: int) -> Any:
        if node["library"] == "buffer" and registry.handler_of(live).is_rebound:  # as format 1 has a JAX array
            found = self._ahead.array(node, path)
            return live if found is ABSENT else self.assign(found, live)

        def new() -> Any:
            if registry.arrays_for(node).is_immutable:  # so it must be whole before its container is built
                return self._ahead.array(node, path, live, self.targets)
            value = self.new_array(node) if self.new_array else None
            value = self.targets.allocate(node, live) if value is None else value
            self.targets.read(node, value, path)
            return value

        if self.is_growing and self.surgery.grow.match(path):
            node = self.grow(node, live, path)
        is_grown = "within" in node and live is not ABSENT
        if place == COPY and not is_grown and not registry.is_essential(live):
            return self.targets.copy(node, new)
        value = self.targets.bind(node, live, path, place == DIRECT or is_grown, new)
        if value is not live and place == CONTAINER and self._rules.find(path) is not reducers.split:
            self._check_swap(node, live, path)
        if isinstance(value, Shard):
            self.tracked.declare(value)
        return value

    def grow(self, node: ArrayNode, live: Any, path: str) -> ArrayNode:
        """The node that puts a saved array into the start of a larger live one."""
        if larger := grown(node, self.targets.describe(live, False)):
            self.outcomes["grown"][f"{path} from {node['shape']} to {larger['shape']}"] = None
        return larger or node

    def _check_swap(self, node: ArrayNode, live: Any, path: str) -> None:
        """Warn of an array that is being replaced, unless it is empty, or the run that saved had replaced it too."""
        info, changes = self.targets.describe(live, False), self.changes
        if info is None or 0 in info.shape or (info.shape, info.dtype) == (node["shape"], node["dtype"]):
            return
        if changes is not None:
            first, _ = changes.given.shapes.get(path, (None, None))
            if changes.rebound.get(path) == spelt(signature(live)) or first != signature(live):
                return
            self.actions.append(partial(changes.given.shapes.pop, path, None))  # so that the next start hears it too
        grow = f" or grow=[{path!r}]" if info.is_fillable else ""
        self.warnings.append(
            f"{path} is {info.dtype}{info.shape} here, and has been replaced by the checkpoint's {node['dtype']}"
            f"{node['shape']}. Whatever else refers to the old array still has its first values. To keep the live "
            f"one, pass skip=[{path!r}]{grow}; to take the saved one quietly, start with None."
        )

    def refills(self, live: Any, kind: type, place: int) -> bool:
        """Whether a live container is refilled. One that two names share is, for the first alone."""
        return type(live) is kind and place < STATE and self.may_keep(live, place)

    def may_keep(self, live: Any, place: int) -> bool:
        """Claim a live object that can change, unless it belongs to another path."""
        if place >= STATE:
            return True
        if id(live) in self._taken or (place == CONTAINER and id(live) in self._named):
            return False
        self._taken.add(id(live))
        return True

    def check_droppable(self, live: Any, path: str) -> None:
        """Note a problem if `live`, which the checkpoint lacks, is or holds something essential."""
        for visit in walk({path: live}):
            if visit.handler.is_essential(visit.value):
                self.refuse(visit.path, MISSING)
            elif visit.handler.is_rebound:
                visit.goes_in, where = False, visit.path
                self.warnings.append(f"{where} {MISSING}, and has been dropped. To keep it, pass skip=[{where!r}]")

    def has_reducer(self, path: str) -> bool:
        return self._rules.find(path) is not None

    def _each(self, node: EachNode, live: Any, path: str, place: int) -> Any:
        by_rank, variants, rule = versions(node), node["values"], self._rules.find(path)
        if rule is None and all(_kind(each) == "a generator" for each in variants):
            mine = dict(by_rank).get(self.layout.rank, by_rank[0][1])
            return self.bind(variants[mine] | {"own": True}, live, path, place)
        if rule is reducers.first:
            return self.bind(variants[by_rank[0][1]], live, path, place)
        if rule is reducers.split:
            return self._split(node, live, path, place)
        if (value := self._reader.settled(node, path)) is ABSENT:
            return live
        if live is ABSENT and self.new_array and _kind(variants[0]) == "an array":
            made = self.new_array(variants[0])  # fresh optimizer state is split as its parameter is
            live = ABSENT if made is None else made
        return self.assign(value, live)

    def _split(self, node: EachNode, live: Any, path: str, place: int) -> Any:
        whole, parts = reducers.parts_of(node)
        arrays, layout = registry.arrays_for(whole), self.layout
        lengths = [each["shape"][0] for each in parts]
        other, its_lengths = self._split_lengths.setdefault(path.rpartition("/")[0] or path, (path, lengths))
        if lengths != its_lengths:
            self.warnings.append(
                f'{other} and {path} have different numbers of rows, so "split" has cut each on its own. If they '
                "describe the same things, give both one row for each thing, as in the shape (n, 3) and not (3 * n,)."
            )
        if arrays.is_immutable:
            return live if (value := self._reader.share(node, path, layout.rank, layout.size)) is ABSENT else value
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

    def assign(self, value: Any, live: Any) -> Any:
        """Put a value that is already in memory in the place of `live`. Returns whichever is to be used."""
        if arrays := registry.handler_of(live).arrays:
            return arrays.assign(self, value, live)
        return self.refill(live, value) if type(live) is type(value) and type(live) in _REFILLABLE else value

    def refill(self, live: Any, items: Any) -> Any:
        """Plan to empty a container, and to fill it with values from `bind`."""
        self.actions.append(live.clear)
        self.then(items, getattr(live, "extend", None) or live.update)
        return live


def resolved_items(items: Any) -> Any:
    """`resolved`, for each value in a list or dict."""
    return {key: resolved(each) for key, each in items.items()} if type(items) is dict else [*map(resolved, items)]


def misfit(live: Any, saved: str) -> UnsupportedError:
    """The error for a live object of another kind than was saved."""
    here = "missing" if live is ABSENT else f"a {type(live).__name__}"
    return UnsupportedError(f"is {here} here, and {saved} in the checkpoint")


def _kind(node: Any) -> str:
    name = node["type"] if type(node) is dict else type(node).__name__
    if name in ("fields", "registered", "parts"):
        return f"a {node['class'][1] if 'class' in node else node.get('name') or node['kind']}"
    return f"an {name}" if name[0] in "aeiou" else f"a {name}"
