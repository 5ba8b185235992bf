"""Changing a run as it loads: `skip`, `rename`, `grow` and `init_only`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from relume._state import renaming
from relume._state.paths import Patterns, dotted, is_under, nearest, prefixes
from relume.errors import MismatchError, _OptionError

Paths = Iterable[str] | str | None


class PastRenames(NamedTuple):
    """What a checkpoint's record says about the rules of a `rename`, which are named by their old paths."""

    made: Collection[str] = ()
    """This run had followed them before it saved."""
    pending: Collection[str] = ()
    """The run that saved had not."""
    is_known: bool = True
    """Whether `made` is sure to be complete."""


@dataclass(frozen=True)
class Surgery:
    """The options as they were given. `fitted` works out what they mean for one checkpoint."""

    skip: Patterns = field(default_factory=Patterns)
    rename: Mapping[str, str] = field(default_factory=dict)
    grow: Patterns = field(default_factory=Patterns)
    only: Patterns = field(default_factory=Patterns)
    around: frozenset[str] = frozenset()
    """The paths that hold something of `only`."""
    idle: Mapping[str, str] = field(default_factory=dict)
    """Renames that could be made, but that the checkpoint does not seem to need."""

    @classmethod
    def of(cls, skip: Paths, rename: Mapping[str, str] | None, grow: Paths, only: Paths = None) -> Surgery:
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(each, str) and each.strip("/") and "*" not in each for each in (*rename, *rename.values())
        ):
            raise _OptionError(
                f'rename maps saved paths to live ones, with no *, as in {{"model/encoder": "model/backbone"}}, '
                f"not {rename!r}"
            )
        moves = {old.strip("/"): new.strip("/") for old, new in rename.items()}
        if len({dotted(each) for each in moves.values()}) < len(moves):
            raise _OptionError(f"rename gives two saved paths the same new name: {rename!r}. Give each its own.")
        made = cls(Patterns(skip, "skip"), moves, Patterns(grow, "grow"), Patterns(only, "init_only"))
        if only is not None and not made.only:
            raise _OptionError('init_only is empty, so nothing would be loaded. Name what to take, as in ["model"].')
        return made

    def __bool__(self) -> bool:
        return bool(self.skip or self.rename or self.grow or self.only)

    def arguments(self) -> dict[str, Any]:
        """As a call would have them."""
        given = {"init_only": self.only.texts, "skip": self.skip.texts, "rename": self.rename, "grow": self.grow.texts}
        return {name: value for name, value in given.items() if value}

    def leaves(self, path: str) -> bool:
        """Whether `path` is not to be loaded."""
        return self.skip.match(path) or bool(
            self.only and not self.only.match(path) and dotted(path) not in self.around
        )

    def leaves_state_of(self, parameter: str) -> bool:
        """Whether a parameter's optimizer state is left with it. Leaving out a whole object says nothing of others."""
        return self.leaves(parameter) and not self.leaves(parameter.partition("/")[0])

    def fitted(
        self,
        saved: Iterable[str],
        live: Iterable[str],
        on_any_rank: Callable[[list[bool]], list[bool]],
        past: PastRenames,
    ) -> Surgery:
        """With only the renames that this checkpoint needs. Each rank gives the paths that it knows."""
        saved, live = set(saved), set(live)
        fitted = self._with_needed_renames(saved, live, on_any_rank, past)
        renamed = {renaming.renamed(path, fitted.rename) for path in saved}
        options = [("grow", self.grow, saved | renamed | live), ("init_only", self.only, renamed)]
        asked = [(option, text, among) for option, patterns, among in options for text in patterns.texts]
        found = on_any_rank([any(map(Patterns(text).match, among)) for _, text, among in asked])
        for option, text, among in (each for each, is_found in zip(asked, found, strict=True) if not is_found):
            where = "in the checkpoint" if option == "init_only" else "in the checkpoint or here"
            raise _PathError(f"{text!r} in {option}= matches nothing {where}. {nearest(text, among)}")
        around = {dotted(each) for path in filter(self.only.match, renamed | live) for each in prefixes(path)}
        return replace(fitted, around=frozenset(around))

    def _with_needed_renames(
        self, saved: set[str], live: set[str], on_any_rank: Callable[[list[bool]], list[bool]], past: PastRenames
    ) -> Surgery:
        def has(paths: set[str], root: str) -> bool:
            return any(is_under(each, root) for each in paths)

        needed, possible = {}, {}
        for old, new in self.rename.items():
            parent = ["", *prefixes(new)][-2]
            is_empty = bool(parent) and {dotted(each) for each in live if is_under(each, parent)} == {dotted(parent)}
            was_old, was_new, is_old, is_new = on_any_rank(
                [has(saved, old), has(saved, new), has(live, old), has(live, new) or is_empty]
            )
            if not was_old and not was_new:
                raise _PathError(f"{old!r} in rename= matches nothing in the checkpoint. {nearest(old, saved)}")
            if not is_new and not was_new:
                raise _PathError(f"{new!r} in rename= matches nothing here. {nearest(new, live)}")
            if was_old:
                possible[old] = new
                if not was_new or not is_old:
                    needed[old] = new
        # The names do not show whether a ring of rules is still to be followed, nor a chain that is whole.
        whole = dict(possible)
        while broken := [old for old in whole if not self._is_linked(old, whole, past)]:
            del whole[broken[0]]
        needed |= {old: new for old, new in whole.items() if old not in past.made}
        # Layers that move up by one all move, though only the last has a name that is new.
        while chained := [
            old
            for old, new in possible.items()
            if old not in needed and (dotted(new) in map(dotted, needed) or dotted(old) in map(dotted, needed.values()))
        ]:
            needed |= {old: possible[old] for old in chained}
        return replace(self, rename=needed, idle={old: new for old, new in possible.items() if old not in needed})

    def _is_linked(self, old: str, moves: Mapping[str, str], past: PastRenames) -> bool:
        """Whether another of `moves` fills the place that this one leaves, or it starts a chain that is yet to move."""
        if fillers := [other for other, new in self.rename.items() if other != old and is_under(old, new)]:
            return any(each in moves for each in fillers)
        return old in past.pending and not is_under(old, moves[old]) and not is_under(moves[old], old)

    def applied_to(self, trees: dict[str, Any]) -> dict[str, Any]:
        """The trees under their live names."""
        return renaming.rename(copy.deepcopy(trees), self.rename) if self.rename else trees


class _PathError(MismatchError, _OptionError):
    """A path in an option matches nothing."""
