"""The walk from a tree to live objects.

A plan changes nothing. It lists the memory to fill, the changes to make once that is done, and the
ways in which the objects do not fit.
"""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from relume._format.document import FormatError
from relume._format.manifest import MAX_DEPTH
from relume._state import reducers, registry
from relume._state.appended import Output, choose_mark
from relume._state.array_plan import ArrayPlan
from relume._state.changes import Changes
from relume._state.decode import Decoder, Problem, ReadAhead, versions
from relume._state.identity import Identities
from relume._state.memory import finish_device_work
from relume._state.nodes import (
    ABSENT,
    CHANGED,
    CONTAINER,
    DEEP,
    DIRECT,
    MARKS,
    SHALLOW,
    STATE,
    ArrayNode,
    EachNode,
    LargerError,
    Node,
    UnsupportedError,
    bare,
    join,
    marked,
    type_of,
)
from relume._state.overlaps import Region
from relume._state.paths import Patterns
from relume._state.shard import Shard
from relume._state.surgery import Surgery
from relume._state.targets import Layout
from relume._state.tracked import Tracked
from relume._state.tree import Labels, root_of
from relume._state.walk import walk
from relume._text import some
from relume.errors import MismatchError

MISSING = "is not in the checkpoint"
_REFILLABLE = (list, deque, set, dict, OrderedDict, Counter, defaultdict)
_REPLACED = "container"
"""In the `rebound` of format 2: the run has put another container in the place of the script's."""


class Later:
    """A stand-in for a value that can be made only once its arrays have been filled."""

    __slots__ = ("_make", "_value")

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make: Callable[[], Any] | None = make
        self._value = ABSENT

    def get(self) -> Any:
        if make := self._make:
            self._make = None
            self._value = make()
        elif self._value is ABSENT:
            raise MismatchError("a registered object holds itself, so it can't be made. Track the two apart.")
        return self._value


def resolved(value: Any) -> Any:
    """In an action: what a value from `bind` has turned out to be."""
    return value.get() if type(value) is Later else value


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
    dispensable: Patterns = field(default_factory=Patterns)
    """What may be no state at all, and so gets the first rank's value, with a warning, where the ranks' differ."""


@dataclass
class Memo:
    """What one round of binding learns for the next."""

    ahead: ReadAhead
    reserved: dict[Hashable, Any] = field(default_factory=dict)
    regions: dict[str, Region] = field(default_factory=dict)


class RestorePlan(ArrayPlan):
    """One round of the walk. It is made again until it needs no array's values that have not been read ahead."""

    is_rehearsal = False

    def __init__(self, tracked: Tracked, layout: Layout, terms: Terms, memo: Memo, trees: Mapping[str, Node]) -> None:
        super().__init__(tracked, layout, terms, memo)
        self.terms, self.is_training = terms, terms.is_training
        self.identities = None
        if terms.changes and terms.changes.knows_origins:
            self.identities = Identities(terms.changes, terms.surgery)
        self.last_actions: list[Callable[[], object]] = []
        """Changes that need all the others, such as the parameters that every module has ended up with."""
        self.joint_actions: list[Callable[[], object]] = []
        """Changes that use the job's own group, so that every rank must be known to get there."""
        self.outputs: list[tuple[Output, int]] = []
        """The files to cut back, each with its length."""
        self.problems: list[Problem] = []
        self._labels = Labels(trees.values())
        self.decoder = Decoder(memo.ahead, terms.rules, self.problems, self._labels, is_strict=True)
        """For what is made anew whatever the live objects hold, such as a key."""
        self._reader = Decoder(memo.ahead, terms.rules, self.problems, self._labels, is_strict=False)
        self.decoder.classes = self._reader.classes = lambda: tracked.classes
        changed: Node = trees.get(CHANGED)
        self.beside: Node = root_of(changed["values"][0] if type_of(changed) == "each" else changed)
        """What the run had changed beside the tracked state. Where the ranks' trees can't be merged, the first's."""
        self.made: Mapping[str, Node] = (self.beside or {}).get("made", {})
        """The attributes of the objects with a `state_dict` that the run has made."""
        self.unclaimed: list[str] = []
        """Saved paths with no live object on this rank. Another rank may have it."""
        self.may_be_lenient = False
        """Whether some names differ where a module's own loading code might accept that."""
        self.left: list[tuple[str, Any]] = []
        self.vectors: list[tuple[str, Any, Any]] = []
        """The path, live value and next value of whatever may hold a Shard's ids."""
        self.companion: Any = None
        """From `bind_beside`."""
        self.gradients: Any = None
        """Set by a handler: what the tensors' gradients are to become."""
        self.usual_rule: reducers.Reducer | None = None
        """For a value that differs between ranks, and has no rule of its own."""
        self.is_cutting = bool(self.surgery.skip or self.surgery.only)
        self.values: dict[str, Any] = dict(tracked.objects)
        """What each path outside a `state_dict` is to have."""
        self._settings = terms.changes.given.settings if terms.changes else {}
        self._parents = terms.changes.given.parents if terms.changes else set()
        self._has_later = False
        self.taken: set[int] = set()
        """By `id`, the live objects that are being refilled."""
        self._barred = 0
        """The `id` of the live object under way, if that only shows the structure and must be left alone."""
        self._named = set(map(id, tracked.objects.values()))
        self._moved = ("", "")
        """The path of the innermost object under way that the run has moved, and its origin."""
        self._begun: set[str] = set()
        self._shared: dict[str, Any] = {}
        """The value of each label, as soon as there is one."""
        self._aliases: dict[str, Any] = {}
        """The same for a second array over the very memory of another."""
        self._put_aside: deque[tuple[str, Any, str, int]] = deque()
        self._depth = 0
        for name, live in tracked.objects.items():
            root = root_of(trees.get(name))
            if type(root) is dict and "label" in root and not (self.is_cutting and self.surgery.leaves(name)):
                self._shared[root["label"]] = live

    def bind(self, node: Any, live: Any, path: str, place: int) -> Any:
        """The value that `path` is to have: `live` itself, wherever it can be restored in place."""
        if self.is_cutting and self.leaves(path, live, is_saved=True):
            return live
        if type(node) is dict:
            if node["type"] == "ref":
                return self._follow(node["to"], live, path, place)
            if node.get("label") in self._begun and place != DIRECT:
                return self._follow(node["label"], live, path, place)
        elif type(node) is not list:
            return self._chosen(node, path) if self._settings else node
        own, may_fill, moved = None, True, self._moved
        if self.identities and place == CONTAINER:
            if own := self.identities.own(node, path):
                live = own.get()
                self._moved = path, own.label
            elif type(node) is dict and node["type"] == "code" and "origin" in node:
                live = ABSENT
            elif live is not ABSENT:
                may_fill = self.identities.may_stand_in(live, node)
        elif self.changes and place == CONTAINER and self.changes.rebound.get(path) == _REPLACED:
            self.taken.add(id(live))
        self._depth += 1
        try:
            if type(node) is dict and node["type"] == "array":  # most nodes are, and none has anything inside it
                return self._bind_array(node, live, path, place, own, may_fill)
            self._barred = 0 if may_fill else id(live)
            return self._bind_object(self._chosen(node, path) if self._settings else node, live, path, place)
        except UnsupportedError as error:
            return self._misfit(error, live, path)
        finally:
            self._depth, self._moved = self._depth - 1, moved

    def _bind_array(self, node: Any, live: Any, path: str, place: int, own: Any, may_fill: bool) -> Any:
        if "alias" not in node:
            value = self._array(node, live, path, place, own, may_fill)
        elif (value := self._aliases.get(node["alias"], ABSENT)) is ABSENT or place == DIRECT:
            value = self._aliases[node["alias"]] = self._array(node, live, path, place, own, may_fill)
        if "int" in node["dtype"]:
            self.vectors.append((path, live, value))
        local = value.local if type(value) is Shard else value
        if self.is_training and (arrays := registry.handler_of(local).arrays):
            arrays.plan_gradient(self, node, local)
        if place < STATE:
            self.values[path] = value
        return value

    def _bind_object(self, node: Any, live: Any, path: str, place: int) -> Any:
        if type(node) is not dict:
            if type(node) is not list:
                return node
            node = {"type": "list", "items": node}
        if self._depth > MAX_DEPTH + 8:
            raise FormatError("its values are nested too deeply")
        if "tie" in node:  # as formats 1 and 2 have a second place of one object
            tied = self.values.get(node["tie"], ABSENT)
            if tied is not ABSENT and (place == CONTAINER or tied is live):
                return tied
        if "label" in node:
            self._begun.add(node["label"])
            if place == DIRECT:  # it can only be the live one
                self.claim(node, live)
        if node["type"] == "each":
            value = self._each(node, live, path, place)
            self.vectors.append((path, live, value))
        else:
            value = registry.named("made").plan_restore(self, node, live, path, place) if "made" in node else ABSENT
            if value is ABSENT:
                value = registry.handler_for(node).plan_restore(self, node, live, path, place)
        if place < STATE:
            self.values[path] = value
            if "tie" in node:
                self.values.setdefault(node["tie"], value)
        return self.claim(node, value)

    def bind_inside(self, node: Node, live: Any, path: str, place: int) -> Any:
        """For a part that has its object's own path, and no origin."""
        if type(node) is dict and node["type"] == "array":
            return self._bind_array(node, live, path, place, None, True)
        return self._bind_object(node, live, path, place)

    def claim(self, node: Any, value: Any) -> Any:
        """Say which object a node is to be. A handler does so before it binds what may refer back to that."""
        if "label" in node:
            self._shared.setdefault(node["label"], value)
        return value

    def _follow(self, label: str, live: Any, path: str, place: int) -> Any:
        """The value of an object that the checkpoint has in another place."""
        value = self._shared.get(label, ABSENT)
        if value is not ABSENT and (place != DIRECT or value is live):
            return self.values.setdefault(path, value) if place == DIRECT else value
        if place != DIRECT and label not in self._begun:
            home = self.changes.renamed(label) if self.changes else label
            # An origin is told from the path at which a node was saved.
            is_home = (self.identities or DEEP.search(label)) and not (self.is_cutting and self.surgery.leaves(home))
            path = home if is_home else path
        if place == DIRECT or (label not in self._begun and self._depth < SHALLOW):
            try:
                return self.bind(self._labels[label], live, path, place)
            except UnsupportedError as error:
                return self._misfit(error, live, path)
        self._put_aside.append((label, live, path, place))
        self._has_later = True
        return Later(lambda: resolved(self._shared[label]))

    def take_up(self) -> None:
        """Bind what lay too deep. Its actions go first, since what holds it may need it whole."""
        blocks = [self.actions]
        while self._put_aside:
            label, live, path, place = self._put_aside.popleft()
            if label not in self._begun:
                blocks.append([])
                self.actions = blocks[-1]
                self._shared.setdefault(label, self._follow(label, live, path, place))
        self.actions = [action for block in reversed(blocks) for action in block]

    def as_given(self, path: str) -> str:
        """The path that a value has at the script's start."""
        now, origin = self._moved
        return origin + path[len(now) :] if now else path

    def _chosen(self, node: Node, path: str) -> Node:
        if (path := self.as_given(path)) not in self._settings or self.changes is None:
            return node
        marks = {key: node[key] for key in MARKS if key in node} if type(node) is dict else {}
        return marked(self.changes.choose(bare(node), path), marks)

    def takes_plain_values(self, path: str) -> bool:
        """Whether the numbers and strings directly in a container are restored as they are, with no `bind`."""
        return not self.is_cutting and self.as_given(path) not in self._parents

    def is_added(self, live: Any, path: str) -> bool | None:
        """For an entry that the checkpoint lacks: whether the script has added it, so that it stays.

        Otherwise the run has made or removed it. None if the checkpoint can't tell.
        """
        changes, path = self.changes, self.as_given(path)
        if changes is None or (was_given := changes.was_given(path)) is None:
            return None
        if was_given or not changes.is_given(path):
            return False
        return None if any(each.handler.is_essential(each.value) for each in walk({path: live})) else True

    def keep_added(self, path: str) -> None:
        if self.changes is not None:
            self.changes.added[path] = None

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
        self.gradients = self.identities = None
        self._shared.clear()
        self.values.clear()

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
        items, is_plain = {}, self.takes_plain_values(path)
        for key, child in saved:
            if is_plain and type(child) is not dict and type(child) is not list:
                items[key] = child
            elif (value := self.bind(child, present.get(key, ABSENT), join(path, key), place)) is not ABSENT:
                items[key] = value
        for key, live in present.items() if self.is_cutting else ():
            if key not in items and self.leaves(join(path, key), live, is_saved=False):
                items[key] = live
        return items

    def later(self, make: Callable[[], Any]) -> Any:
        """The value that `make` will give, once the arrays are filled and the actions so far have run."""
        later, self._has_later = Later(make), True
        self.actions.append(later.get)
        return later

    def build(self, items: Any, make: Callable[[Any], Any]) -> Any:
        """`make(items)` for a list or dict of values from `bind`: now, or later if one of them must wait."""
        return self.later(lambda: make(resolved_items(items))) if self.must_wait(items) else make(items)

    def must_wait(self, items: Any) -> bool:
        return self._has_later and Later in map(type, items.values() if type(items) is dict else items)

    def fill(self, new: Any, items: Any) -> Any:
        """Fill a new container at once, so that a check can read it, and again later if some value must wait."""
        (new.update if isinstance(new, (dict, set)) else new.extend)(items)
        return self.refill(new, items) if self.must_wait(items) else new

    def fill_hashed(self, fill: Callable[[], object]) -> None:
        """For a table with objects as keys, whose hashes may change until the last of them has been restored."""

        def try_first() -> None:
            with suppress(Exception):
                fill()

        self.actions.append(try_first)
        self.last_actions.append(fill)

    def then(self, items: Any, use: Callable[[Any], object]) -> None:
        """Add an action that uses such a list or dict."""
        self.actions.append(lambda: use(resolved_items(items) if self._has_later else items))

    def bind_tracked(self, name: str, node: Any) -> None:
        live = self.tracked.objects[name]
        count = len(self.problems)
        value = self.bind(node := root_of(node), live, name, DIRECT)
        self.take_up()
        if value is not live and len(self.problems) == count and not self.is_unsettled:
            self.refuse(name, f"is a {type(live).__name__} here, and {_kind(node)} in the checkpoint")
        self.actions.append(finish_device_work)  # the job's other streams know nothing of what its actions queue

    def detach(self, node: Any, path: str) -> Any:
        """A node's value on its own, with shards joined. `ABSENT` until its arrays have been read."""
        return self._reader.decode(node, path)

    def refills(self, live: Any, kind: type, place: int) -> bool:
        """Whether a live container is refilled. One that two names share is, for the first alone."""
        return type(live) is kind and place < STATE and self.may_keep(live, place)

    def is_barred(self, live: Any) -> bool:
        """Whether the live object is another than the saved one. Ask before binding what lies inside."""
        return id(live) == self._barred

    def may_keep(self, live: Any, place: int) -> bool:
        """Claim a live object that can change, unless it belongs to another path."""
        if place >= STATE:
            return True
        if (key := id(live)) in self.taken or key == self._barred or (place == CONTAINER and key in self._named):
            return False
        self.taken.add(key)
        return True

    def check_droppable(self, live: Any, path: str) -> None:
        """Note a problem if `live`, which the checkpoint lacks, is or holds something essential."""
        is_removed = self.changes and (self.changes.was_given(self.as_given(path)))
        for visit in () if is_removed else walk({path: live}):
            if visit.handler.is_essential(visit.value):
                self.refuse(visit.path, MISSING)
            elif visit.handler.is_rebound:
                visit.goes_in, where = False, visit.path
                self.warnings.append(f"{where} {MISSING}, and has been dropped. To keep it, pass skip=[{where!r}]")

    def has_taken(self, live: Any) -> bool:
        """Whether that object is being restored in place."""
        return id(live) in self.taken or self.targets.claimant(live) is not None

    def has_reducer(self, path: str) -> bool:
        return self._rules.find(path) is not None

    def _each(self, node: EachNode, live: Any, path: str, place: int) -> Any:
        by_rank, variants, rule = versions(node), node["values"], self._rules.find(path)
        if rule is None and all(_kind(each) == "a generator" for each in variants):
            mine = dict(by_rank).get(self.layout.rank, by_rank[0][1])
            return self.bind(variants[mine] | {"own": True}, live, path, place)
        if rule is None and {*map(type_of, variants)} == {"appended"}:
            kept = {variants[at]["name"] for rank, at in by_rank if rank < self.layout.size}
            if self.changes and self.changes.is_own and (gone := {each["name"] for each in variants} - kept):
                self.warnings.append(
                    f"no rank is left for {some(sorted(gone))}, so the rows from after the checkpoint stay there."
                )
            return self.bind(choose_mark(variants, live), live, path, place)
        usual_rule = reducers.first if self.terms.dispensable.match(path) else self.usual_rule
        if rule is None and usual_rule is reducers.first:
            self.warnings.append(
                f"{path} differs between the saved ranks, so every rank has the first one's. To settle it otherwise, "
                f"pass reduce={{{path!r}: ...}}."
            )
        if (rule or usual_rule) is reducers.first:
            return self.bind(variants[by_rank[0][1]], live, path, place)
        if rule is reducers.split:
            share = partial(self.decoder.share, node, path, self.layout.rank, self.layout.size)
            return self._split(node, live, path, place, share)
        if (value := self._reader.settled(node, path)) is ABSENT:
            return live
        if live is ABSENT and self.new_array and _kind(variants[0]) == "an array":
            made = self.new_array(variants[0])  # fresh optimizer state is split as its parameter is
            live = ABSENT if made is None else made
        return self.assign(value, live)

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
    if name in ("fields", "registered", "parts", "subclass", "reduced"):
        return f"a {node['class'][1] if 'class' in node else node.get('name') or node['kind']}"
    return f"an {name}" if name[0] in "aeiou" else f"a {name}"
