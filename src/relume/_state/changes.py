"""What a script has changed since the start that saved a checkpoint, and which side wins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from relume._format.document import dumps, typed
from relume._state.given import Given
from relume._state.nodes import ABSENT, Node
from relume._state.paths import dotted
from relume._state.renaming import renamed
from relume._state.surgery import Surgery
from relume._state.tree import describe
from relume._text import some

_SKIP = "(skip)"


class Changes:
    """What this start's script has changed, going by one checkpoint's record, and which side has won."""

    def __init__(
        self, given: Given, records: Sequence[Node], moves: Mapping[str, str], *, is_new: bool, is_own: bool
    ) -> None:
        """`records` are those of the saved ranks that this one stands for. With `is_new` the script wins."""
        self.given, self.is_new, self.is_own = given, is_new, is_own
        self.has_record = bool(records)
        spelt = {dotted(path): path for path in (*given.settings, *given.flags, *given.shapes)} if moves else {}
        self.before, self.flags, self.rebound = (
            {spelt.get(dotted(new := renamed(path, moves)), new): node for path, node in _agreed(records, part).items()}
            for part in ("settings", "flags", "rebound")
        )
        self.differing = {path: new for path, new in given.settings.items() if _differ(self.before.get(path, new), new)}
        self._progress: set[str] = set()
        """The guesses that have been restored over, and that are no changed settings."""
        self.met: dict[str, tuple[Node, Node]] = {}
        """The changed settings that the restore has come upon, with the old value and the new."""
        self.corrections: dict[str, Node] = {}
        """What else the next record is to say. `ABSENT` takes an entry out."""
        self.unknown: dict[str, tuple[Node, Node]] = {}
        """With no record: the settings that differ from their saved values."""

    def meet(self, path: str) -> bool:
        """Note that a setting is being restored. Returns whether the script has changed it, and wins."""
        if path in self.differing:
            self.met[path] = self.before[path], self.differing[path]
        return self.is_new and path in self.differing

    def choose(self, node: Node, path: str) -> Node:
        """The node to restore. A value that the run has moved is progress, and no setting."""
        if path in self.differing and node == self.before[path] and self.meet(path):
            return self.differing[path]
        if path in self.given.guesses and self.has_record:
            self._progress.add(path)
        if not self.has_record and self.given.settings.get(path, node) != node and path not in self.given.guesses:
            self.unknown[path] = node, self.given.settings[path]
        return node

    def was_skipped(self, pattern: str) -> bool:
        """Whether the start that saved the checkpoint had that in its `skip` too."""
        return pattern in typed(self.before.get(_SKIP, []), list, "skip")

    def conclude(self, surgery: Surgery) -> None:
        """After the restore: put the flags back, and have the next record keep the settings that are now in force."""
        given, lost = self.given, {} if self.is_new else {path: old for path, (old, _) in self.met.items()}
        for where, find in given.switches.items() if self.is_own and self.has_record else ():
            if given.is_first_restore and where in given.used:
                continue  # they are as this process has left them
            # One that the run never flipped is as the script now has it. A flipped one is the other way from what
            # the script gave then, so a script that has changed it agrees.
            for path, place in find(None).items():
                is_on = self.flags.get(path, None if given.is_first_restore else given.flags.get(path))
                if is_on is not None and getattr(*place) != is_on and not surgery.leaves(path):
                    setattr(*place, bool(is_on))
        # What this start saw of an object that was already in use must not become the script's.
        kept = {path: self.before.get(path, ABSENT) for path in self._progress}
        unseen = {path: old for path, old in self.before.items() if path not in given.settings}
        given.in_force = unseen | kept | lost | self.corrections | {_SKIP: surgery.skip.texts}
        given.is_first_restore = False

    def notice(self) -> str | None:
        """A sentence on each changed setting, for a warning or, where the script has won, a plain line."""
        if self.met and self.is_new:
            return f"the script's new settings hold: {_listed(self.met, '{old} → {new}')}"
        if self.met:
            return (
                "the checkpoint overrides settings that the script has changed: "
                f"{_listed(self.met, 'stays {old}, not {new}')}. To use the new ones and keep the progress, call "
                'resume(settings="new"); to be rid of this warning, put the old ones back in the script.'
            )
        return None

    def doubt(self) -> str | None:
        """Why `settings="new"` has had no effect, where it may have been meant to."""
        if not (self.is_new and self.unknown):
            return None
        return (
            'settings="new" has no effect, since this checkpoint has no record of what the script gave then. These '
            f"keep their saved values, whether the script or the run moved them: {_listed(self.unknown, '{old}')}. "
            "To change one, set it after resume()."
        )


def _agreed(records: Sequence[Node], part: str) -> dict[str, Node]:
    """The entries that no two ranks had differently."""
    found: dict[str, Node] = {}
    for record in records:
        for path, node in typed(typed(record, dict, "a record")[part], dict, part).items():
            found[path] = node if found.get(path, node) == node else ABSENT
    return {path: node for path, node in found.items() if node is not ABSENT}


def _differ(old: Node, new: Node) -> bool:
    if type(old) is type(new) is list and len(old) != len(new) and len({*map(dumps, old + new)}) == 1:
        return False  # one value for each parameter group, and the script now adds a group first
    return dumps(old) != dumps(new)


def _listed(pairs: Mapping[str, tuple[Node, Node]], form: str) -> str:
    # A scheduler keeps the rate that the script gave under another name.
    texts = [
        f"{path.replace('/initial_lr', '/lr')} {form.format(old=describe(old), new=describe(new))}"
        for path, (old, new) in pairs.items()
    ]
    return some(sorted(texts), 40)
