"""What a script has changed since the start that saved a checkpoint, and which side wins."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from relume._format.document import dumps, typed
from relume._state.given import Given, has_text, stored
from relume._state.nodes import ABSENT, Node
from relume._state.paths import Patterns, dotted
from relume._state.renaming import renamed
from relume._state.surgery import Surgery
from relume._state.tree import describe
from relume._text import some

_SKIP = "(skip)"
_TABLES = ("settings", "listed", "flags", "rebound", "resized", "gone")


class Changes:
    """What this start's script has changed, going by one checkpoint's record, and which side has won."""

    def __init__(
        self, given: Given, records: Sequence[Node], moves: Mapping[str, str], *, new: bool | Patterns, is_own: bool
    ) -> None:
        """`records` are those of the saved ranks that this one stands for. `new` says where the script wins."""
        self.given, self.is_own, self._new, self._moves = given, is_own, new, moves
        self.is_new = bool(new)
        self.has_record = bool(records)
        self.knows_origins = self.has_record and all("gone" in typed(each, dict, "a record") for each in records)
        """Earlier formats went by position alone."""
        known = (*given.settings, *given.flags, *given.shapes, *given.origins.by_path, *given.origins.owners)
        self._spelt = {dotted(path): path for path in known} if moves else {}
        self.before, self._listed, self.flags, self.rebound, self.resized, self.gone = (
            {self.renamed(path): node for path, node in _agreed(records, part).items()} for part in _TABLES
        )
        self.variables = _agreed(records, "variables")
        self.differing = {
            path: new
            for path, new in given.settings.items()
            if path in self.before and _differ(self.before[path], new, given.ordinary.get(path, ABSENT))
        }
        self._progress: set[str] = set()
        """The ordinary settings that have been restored over, and that the script has not won."""
        self.met: dict[str, tuple[Node, Node]] = {}
        """The changed settings that the restore has come upon, with the old value and the new."""
        self.added: dict[str, None] = {}
        """The values that the script has added, and that so stay."""
        self.corrections: dict[str, Node] = {}
        """What else the next record is to say. `ABSENT` takes an entry out."""
        self.unknown: dict[str, tuple[Node, Node]] = {}
        """With no record: the settings that differ from their saved values."""

    def renamed(self, path: str) -> str:
        """A path of the checkpoint's, as the script now has it."""
        return self._spelt.get(dotted(new := renamed(path, self._moves)), new) if self._moves else path

    def takes(self, path: str) -> bool:
        """Whether the script wins there."""
        return self._new.match(path) or self._new.match(_shown(path)) if type(self._new) is Patterns else self.is_new

    def meet(self, path: str) -> bool:
        """Note that a setting is being restored. Returns whether the script has changed it, and wins."""
        if path in self.differing:
            self.met[path] = self.before[path], self.differing[path]
        return path in self.differing and self.takes(path)

    def choose(self, node: Node, path: str) -> Node:
        """The node to restore, where the script gives a setting. A value that the run has moved is progress."""
        given, is_ordinary = self.given.settings[path], path in self.given.ordinary
        if path in self.differing and dumps(stored(node)) == dumps(stored(self.before[path])) and self.meet(path):
            return given
        if is_ordinary and self.has_record and (path in self.before or node != given):
            self._progress.add(path)
        if not self.has_record and given != node and not is_ordinary:
            self.unknown[path] = node, given
        return node

    def was_given(self, path: str) -> bool | None:
        """Whether the script that saved had this entry at its start. None if its record can't tell."""
        if path in self.before or path in self._listed:
            return True
        return False if self._listed.get(path.rpartition("/")[0]) else None

    def is_given(self, path: str) -> bool:
        """The same for this start."""
        return path in self.given.settings or path in self.given.listed

    def was_skipped(self, pattern: str) -> bool:
        """Whether the start that saved the checkpoint had that in its `skip` too."""
        return pattern in typed(self.before.get(_SKIP, []), list, "skip")

    def conclude(self, surgery: Surgery) -> None:
        """After the restore: put the flags back, and have the next record keep the settings that are now in force."""
        given, lost = self.given, {path: old for path, (old, _) in self.met.items() if not self.takes(path)}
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

    def notice(self) -> tuple[str, bool]:
        """One text on all that the script has changed, and whether that is a warning. It may be empty."""
        taken = {path: each for path, each in self.met.items() if self.takes(path)}
        parts = [f"the script's new settings hold: {_listed(taken, '{old} → {new}')}"] if taken else []
        if self.met and self._new is False:
            parts.append(
                "the checkpoint overrides settings that the script has changed: "
                f"{_listed(self.met, 'stays {old}, not {new}')}. To use the new ones and keep the progress, call "
                'resume(settings="new"), or name them, as in settings=["config/lr"], which leaves the others as saved'
            )
        if self.added:
            parts.append(f"the script's values hold for what the checkpoint lacks: {some(list(self.added), 40)}")
        return "; ".join(parts), self._new is False

    def idle(self) -> list[str]:
        """The paths in `settings=` that name none."""
        known = [*self.given.settings, *map(_shown, self.given.settings), *self.given.listed, *self.given.paths]
        known = [each for each in known if each not in self.given.shapes]  # an array is no setting
        texts = self._new.texts if type(self._new) is Patterns else ()
        return [each for each in texts if not any(map(Patterns(each).match, known))]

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
        for path, node in typed(typed(record, dict, "a record").get(part, {}), dict, part).items():
            found[path] = node if found.get(path, node) == node else ABSENT
    return {path: node for path, node in found.items() if node is not ABSENT}


def _differ(old: Node, new: Node, new_stored: Node) -> bool:
    if new_stored is not ABSENT:
        return (type(old), old) != (type(new_stored), new_stored) and dumps(stored(old)) != dumps(new_stored)
    if type(old) is type(new) is list and len(old) != len(new) and len({*map(dumps, old + new)}) == 1:
        return False  # one value for each parameter group, and the script now adds a group first
    return dumps(old) != dumps(new)


def _shown(path: str) -> str:
    """A scheduler keeps the rate that the script gave under another name."""
    return path.replace("/initial_lr", "/lr")


def _listed(pairs: Mapping[str, tuple[Node, Node]], form: str) -> str:
    """Of a string, which may be a secret, only the path."""
    texts = [
        _shown(path)
        if (has_text(old) or has_text(new)) and not path.endswith(")")
        else f"{_shown(path)} {form.format(old=describe(old), new=describe(new))}"
        for path, (old, new) in pairs.items()
    ]
    return some(sorted(texts), 200)
