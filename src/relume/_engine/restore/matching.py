"""Finding the plan by which a checkpoint fits the live objects, or saying what would make it fit. All collective."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

from relume._engine.restore.reader import CheckpointReader
from relume._format.document import typed
from relume._state import beside, remedies
from relume._state.appended import Output
from relume._state.changes import Changes
from relume._state.decode import ReadAhead
from relume._state.given import Given
from relume._state.nodes import ABSENT, CHANGED, GIVEN, RESERVED, UnsupportedError, type_of
from relume._state.paths import Patterns, dotted, nearest
from relume._state.reducers import Reducers
from relume._state.renaming import renamed
from relume._state.restore_plan import MISSING, Memo, RestorePlan, Terms
from relume._state.surgery import PastRenames, Surgery
from relume._state.targets import Layout
from relume._state.tracked import Tracked, live_paths
from relume._state.tree import children, path_of, paths_in
from relume.errors import MismatchError

MAX_PROBLEMS = 20
_NO_TREES = set(RESERVED) - {CHANGED}
RENAMES = "(rename)"
"""Among the settings that a checkpoint records: the rules of the start that saved it."""


@dataclass
class RestoreRequest:
    """What to restore, and how."""

    objects: Mapping[str, Any]
    rules: Reducers = field(default_factory=lambda: Reducers(None))
    surgery: Surgery = field(default_factory=Surgery)
    may_reshard: bool = True
    is_training: bool = True
    """False loads just these objects' values: no generators and no gradients."""
    sets_global_generators: bool = True
    lone_rank: int | None = None
    """For a rank that reads by itself inside a job of several: which it is there."""
    ignores_others: bool = False
    optional: Collection[str] = ()
    """The names that the checkpoint may lack."""
    torch_ranks: frozenset[int] = frozenset()
    on_touch: Callable[[], object] = lambda: None
    """Called before any live object changes."""
    call: str | None = None
    """The user's call, as in "resume(", if it takes `skip`, `rename` and `grow`."""
    given: Given | None = None
    takes_new_settings: bool | Patterns = False
    is_own: bool = False
    """Whether the checkpoint is of the run that is resuming."""
    has_origin: bool = False
    """Whether that run began from another."""
    ignored: Patterns = field(default_factory=Patterns)
    """Like `skip`, but nothing is said of it."""
    dispensable: Patterns = field(default_factory=Patterns)
    """What is left out, with a warning, if it does not fit."""
    around_shards: Collection[str] = ()
    """The paths of arrays that another number of ranks fills only through the shards that lie in them."""
    outputs: list[tuple[Output, int]] = field(default_factory=list)
    """Gets the files that are yet to be cut back, each with its length."""
    told: list[str] = field(default_factory=list)
    """Gets the lines that say what the restore has changed on request."""

    def note_renames(self) -> None:
        """Have this start's checkpoints record its `rename`, also if it starts afresh. They are past those rules."""
        if (given := self.given) is not None and (self.surgery.rename or given.is_reliable):
            rules = {_rule(*each) for each in self.surgery.rename.items()}
            given.settings[RENAMES] = sorted(rules.union(given.settings.get(RENAMES, ())))


def _rule(old: str, new: str) -> str:
    return f"{dotted(old)} to {dotted(new)}"


class _Attempt(NamedTuple):
    """A plan, and how it fails on any rank."""

    plan: RestorePlan
    complaint: str | None


class Matcher:
    """The search for a plan that fits: first with this rank's own trees, then with those of all saved ranks."""

    def __init__(self, reader: CheckpointReader, request: RestoreRequest) -> None:
        self._reader, self._request = reader, request
        self._group = group = reader.fetcher.topology.group
        saved_size = len(reader.record.ranks)
        if saved_size != group.size and not request.may_reshard:
            raise MismatchError(
                f"step {reader.record.step} was saved by {saved_size} ranks and this job has {group.size}, which "
                "reshard=False forbids. Run on as many ranks, or allow resharding."
            )
        self._own = own = reader.manifests.get(group.rank) if saved_size == group.size else None
        held = own.held if own else {}
        self._layout = Layout(group.rank, group.size, saved_size, held, request.may_reshard, reader.check_size)
        self._tracked = Tracked(request.objects, request.given.origins if request.given else None)
        self._records = self._given_then() if request.given else []
        self.advice = ""
        """If a module's own code has to judge the names: what to do should it refuse them."""

    def match(self) -> RestorePlan:
        try:
            return self._match()
        except UnsupportedError as error:
            raise MismatchError(f"a tracked module {error}") from None

    def _match(self) -> RestorePlan:
        surgery = asked = self._request.surgery
        past = self._past_renames()
        if asked.rename or asked.grow or asked.only:  # which all ranks give alike, unlike `skip`
            surgery = asked.fitted(self._saved_paths, self._live_paths, self._on_any_rank, past)
        first = found = self._attempt(surgery)
        if found.complaint and not past.is_known:  # parts of different shapes may have been swapped already
            past = PastRenames(made=asked.rename)
            found = self._attempt(asked.fitted(self._saved_paths, self._live_paths, self._on_any_rank, past))
        if found.complaint and surgery.idle:
            found = self._attempt(replace(surgery, rename={**surgery.rename, **surgery.idle}, idle={}))
        if found.complaint and (unfit := self._dispensable(first.plan)):
            surgery = replace(surgery, skip=Patterns([*surgery.skip.texts, *unfit]))
            first = found = self._attempt(surgery)
        if found.complaint:
            self.advice = self._advice(first.plan)
            if self._on_any_rank([first.plan.may_be_lenient])[0]:
                found = self._attempt(surgery, is_lenient=True)
        if found.complaint:
            raise MismatchError(
                f"step {self._reader.record.step} does not fit the tracked objects, and nothing has been changed:\n"
                f"{first.complaint}\n{self.advice}"
            )
        return found.plan

    def _dispensable(self, plan: RestorePlan) -> list[str]:
        """Those of the request's that are in any rank's way."""
        paths = [*(each.path for each in plan.problems), *plan.unclaimed]
        mine = [each for each in self._request.dispensable.texts if any(map(Patterns(each).match, paths))]
        return sorted({each for theirs in self._group.all_gather("dispensable", mine) for each in theirs})

    def _past_renames(self) -> PastRenames:
        surgery, is_own = self._request.surgery, self._request.is_own
        if not (moves := surgery.rename):
            return PastRenames()
        records = self._records if self._request.given else self._given_then()
        then = Changes(Given(), records, {}, new=False, is_own=is_own)
        rules = typed(then.before.get(RENAMES, []), list, "rename")
        made = list(compress(moves, self._on_any_rank([_rule(*each) in rules for each in moves.items()])))
        if is_known := self._on_any_rank([RENAMES in then.before])[0]:
            pending = [old for old in moves if old not in made]
        else:  # earlier releases recorded only `skip`, and a new one shows that a part is about to leave its place
            skipped = Patterns(filter(then.was_skipped, surgery.skip.texts))
            answers = [surgery.leaves(old) and not skipped.match(old) for old in moves]
            pending = list(compress(moves, self._on_any_rank(answers)))
        return PastRenames(made if is_own else (), pending, is_known or not is_own)

    def idle_skips(self, texts: list[str]) -> dict[str, str | None]:
        """For each path in this rank's `skip`: a warning, unless it matches something here. Not collective."""
        is_by_name = set(texts) <= self._tracked.objects.keys()  # then there is no need to ask any object for its state
        known = set(texts) if is_by_name else self._saved_paths | self._live_paths
        return {
            text: None
            if any(map(Patterns(text).match, known))
            else f"{text!r} in skip= matches nothing in the checkpoint or here. {nearest(text, known)}"
            for text in texts
        }

    def _on_any_rank(self, answers: list[bool]) -> list[bool]:
        return [any(each) for each in zip(*self._group.all_gather("paths", answers), strict=True)]

    @cached_property
    def _saved_paths(self) -> set[str]:
        trees = (each for manifest in self._reader.manifests.values() for each in manifest.trees.items())
        return {path for name, tree in trees if name not in RESERVED for path in paths_in(tree, name)}

    @cached_property
    def _live_paths(self) -> set[str]:
        return live_paths(self._tracked.objects)

    def _given_then(self) -> list[Any]:
        """What the script gave on the saved ranks that this one stands for."""
        if self._own is not None:
            return [self._own.trees[GIVEN]] if GIVEN in self._own.trees else []
        return [tree for _, tree in self._reader.variants((), [GIVEN]).get(GIVEN, ())]

    def _attempt(self, surgery: Surgery, *, is_lenient: bool = False) -> _Attempt:
        reader, request, group, own = self._reader, self._request, self._group, self._own
        terms = Terms(
            request.rules, surgery, request.is_training, None, is_lenient, request.torch_ranks, request.dispensable
        )
        first = None
        if own is not None:
            spread = {name for theirs in group.all_gather("spread", own.spread) for name in theirs}
            trees = own.trees | (reader.merged(RESERVED, group.rank, spread) if spread else {})
            first = self._bind(terms, trees, any_rank_may_claim=False)
            if not first.complaint or not request.may_reshard or group.size == 1:
                return first
        second = self._bind(terms, reader.merged(_NO_TREES, group.rank if own else None, None, request.rules))
        return first if first and second.complaint else second

    def _bind(self, terms: Terms, trees: dict[str, Any], *, any_rank_may_claim: bool = True) -> _Attempt:
        request, objects = self._request, self._tracked.objects
        changed = trees.get(CHANGED)
        trees = terms.surgery.applied_to({name: tree for name, tree in trees.items() if name not in RESERVED})
        if (rank := request.lone_rank) is not None:
            lacking = [path for name in objects for path in _choose_generators(trees.get(name), name, rank)]
            terms = replace(terms, surgery=replace(terms.surgery, skip=Patterns([*terms.surgery.skip.texts, *lacking])))

        memo = Memo(ReadAhead(self._layout, self._tracked))
        while True:  # bind, read whatever that turns out to depend on, and bind again, until no rank needs more
            terms = replace(terms, changes=self._changes(terms))
            plan = RestorePlan(self._tracked, self._layout, terms, memo, trees | {CHANGED: changed})
            self._walk(plan, trees)
            beside.plan_changes(plan)
            if not any(self._group.all_gather("bound", plan.is_unsettled or plan.targets.must_redo)):
                break
            self._reader.fill(memo.ahead.targets.reads)
            memo.ahead.note_filled()
        if any_rank_may_claim:
            everyone = [set(theirs) for theirs in self._group.all_gather("unclaimed", plan.unclaimed)]
            plan.unclaimed = [path for path in plan.unclaimed if all(_holds(theirs, path) for theirs in everyone)]
        return _Attempt(plan, self._complaint(plan))

    def _changes(self, terms: Terms) -> Changes | None:
        request, moves = self._request, terms.surgery.rename
        if request.given is None:
            return None
        return Changes(request.given, self._records, moves, new=request.takes_new_settings, is_own=request.is_own)

    def _walk(self, plan: RestorePlan, trees: dict[str, Any]) -> None:
        request, objects = self._request, self._tracked.objects
        for name, live in objects.items():
            if name in trees:
                plan.bind_tracked(name, trees[name])
            elif plan.leaves(name, live, is_saved=False):
                continue
            elif name in request.optional:
                plan.warnings.append(f"{name} {MISSING}, so it stays as the script made it")
            else:
                plan.refuse(name, MISSING)
        for name in () if request.ignores_others else sorted(trees.keys() - objects.keys()):
            if not plan.leaves(name, ABSENT, is_saved=True):
                plan.unclaimed.append(name)

    def _complaint(self, plan: RestorePlan) -> str | None:
        group = self._group
        problems = [
            *map(str, plan.problems),
            *(f"{path} is in the checkpoint, and not here" for path in plan.unclaimed),
        ]
        reports = group.all_gather("problems", [len(problems), problems[:MAX_PROBLEMS]])
        ranks: dict[str, list[int]] = {}
        for rank, (_, theirs) in enumerate(reports):
            for problem in theirs:
                ranks.setdefault(problem, []).append(rank)
        lines = [
            f"  - {problem}" + (f" (rank {found[0]})" if len(found) < group.size else "")
            for problem, found in list(ranks.items())[:MAX_PROBLEMS]
        ]
        if (most := max(count for count, _ in reports)) > len(lines):
            lines.append(f"  - and {most - len(lines)} more")
        return "\n".join(lines) or None

    def _advice(self, plan: RestorePlan) -> str:
        """The call that would settle it. Only one that has been tried is named."""
        if self._request.call is None:
            return "Make them match, or load with relume.open(), which takes skip=, rename= and grow=."
        surgery, complaint = plan.surgery, None
        for may_rename in (True, False, False, False):
            known = {renamed(each, surgery.rename) for each in self._saved_paths} | self._live_paths
            mine = [remedies.likely_renames(plan) if may_rename else {}, *remedies.to_grow_and_skip(plan, known)]
            renames, grows, skips = zip(*self._group.all_gather("remedies", mine), strict=True)
            if moves := next(filter(None, renames), None):
                surgery = replace(surgery, rename={**surgery.rename, **moves})
            else:
                grow, skip = (_joined(*each) for each in ((surgery.grow, grows), (surgery.skip, skips)))
                surgery = replace(surgery, grow=grow, skip=skip)
            plan, complaint = self._attempt(surgery)
            if not complaint:
                break
        if complaint:
            return 'Make them match, or leave parts out, as in skip=["model/head"].'
        request = self._request
        skip = Patterns(
            [each for each in surgery.skip.texts if each not in (*request.ignored.texts, *request.around_shards)]
        )
        asked = replace(surgery, rename={**request.surgery.rename, **surgery.rename}, skip=skip)
        arguments = ", ".join(f"{name}={value!r}" for name, value in asked.arguments().items()).replace("'", '"')
        kept = " What is skipped keeps the value that it has now." if skip else ""
        return f"Make them match, or settle it with {self._request.call}{arguments}).{kept}"


def _choose_generators(node: Any, path: str, rank: int) -> Iterator[str]:
    """Where the saved ranks had a generator each, leave only that of `rank`. Yields the paths where it had none."""
    if type_of(node) == "each" and all(type_of(each) == "generator" for each in node["values"]):
        if own := [each for ranks, each in zip(node["ranks"], node["values"], strict=True) if rank in ranks]:
            node.update(ranks=[[0]], values=own)
        else:
            yield path
    for child in children(node):
        if type_of(child.node):
            yield from _choose_generators(child.node, path_of(path, child), rank)


def _joined(given: Patterns, more: Iterable[list[str]]) -> Patterns:
    """All of them, but for those that another covers."""
    texts = {*given.texts, *(each for theirs in more for each in theirs)}
    return Patterns([each for each in texts if not Patterns(texts - {each}).match(each)])


def _holds(paths: set[str], path: str) -> bool:
    """Whether `paths` has `path`, or something that it lies in."""
    while path and path not in paths:
        path = path.rpartition("/")[0]
    return bool(path)
