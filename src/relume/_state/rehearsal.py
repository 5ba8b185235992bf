"""At a run's first save: planning its restore, to learn before any crash what would not come back."""

from __future__ import annotations

from typing import Any

from relume._state import registry
from relume._state.changes import Changes
from relume._state.decode import ReadAhead
from relume._state.given import Given, signature
from relume._state.nodes import ABSENT, CHANGED, CONTAINER, DIRECT, GIVEN, ArrayNode, Node, UnsupportedError, type_of
from relume._state.paths import Patterns
from relume._state.restore_plan import Memo, RestorePlan, Terms
from relume._state.shard import Shard
from relume._state.targets import Layout
from relume._state.tracked import Tracked
from relume._state.tree import root_of

_MAX_ITEMS = 1000


class _Rehearsal(RestorePlan):
    """A plan against the objects as the script set them up. It reads nothing, and is never carried out."""

    is_rehearsal = True

    def __init__(self, tracked: Tracked, given: Given, trees: dict[str, Node]) -> None:
        records = [trees[GIVEN]] if GIVEN in trees else []
        terms = Terms(is_training=True, changes=Changes(given, records, {}, new=False, is_own=True))
        saved = {name: trees[name] for name in (*tracked.objects, CHANGED) if name in trees}
        super().__init__(tracked, Layout(0, 1, 1), terms, Memo(ReadAhead(Layout(0, 1, 1), tracked)), saved)
        self._given = given

    def bind(self, node: Any, live: Any, path: str, place: int) -> Any:
        paths = self._given.paths
        is_new = self._given.is_settled and path not in paths and paths.get(path.rpartition("/")[0])
        kind = type_of(node)
        if kind == "array" and place == CONTAINER and live is not ABSENT and not is_new:
            return live  # one that could not be filled would be replaced
        if kind == "list" and len(items := node if type(node) is list else node["items"]) > _MAX_ITEMS:
            node, live = items[:_MAX_ITEMS], live[:_MAX_ITEMS] if type(live) is list else live  # the rest are alike
        return super().bind(node, ABSENT if is_new else live, path, place)

    def detach(self, node: Any, path: str) -> Any:
        return ABSENT

    def _array(self, node: ArrayNode, live: Any, path: str, place: int, own: Any, may_fill: bool) -> Any:
        if place == DIRECT and self._given.is_settled and not isinstance(live, Shard):
            first = self._given.shapes.get(path)
            if first is not None and first != signature(live):
                then, now = (f"{dtype}{list(shape)}" for shape, dtype in (first, signature(live)))
                raise UnsupportedError(f"is {then} at the start, and has become {now}")
        is_filled = place == DIRECT and not registry.is_essential(live)
        if is_filled and (info := registry.describe(live)) and not info.is_fillable:
            raise UnsupportedError("is read-only, and can't be filled; make it writable, or keep it in a dict")
        return live


def rehearse(tracked: Tracked, trees: dict[str, Node], given: Given, ignored: Patterns) -> str | None:
    """A warning, if a restarted job could not take back all that these trees hold."""
    plan = _Rehearsal(tracked, given, trees)
    for name in tracked.objects:
        plan.bind(root_of(trees[name]), tracked.objects[name], name, DIRECT)
    plan.discard()
    problems = dict.fromkeys(str(each) for each in plan.problems if not ignored.match(each.path))
    lines = "".join(f"\n  - {each}" for each in list(problems)[:20])
    if not lines:
        return None
    return (
        f"this state is saved, but a restarted job would not get all of it back:{lines}\n"
        "A restart has the objects as the script sets them up before resume(). Make there whatever is missing."
    )
