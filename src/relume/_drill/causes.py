"""From what differed to why: the things that a restart did not bring back."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from relume._drill.compare import ABSENT, Reference
from relume._drill.report import Cause, Difference
from relume._drill.trace import CARRIED, IDLE, SET_LATE, RankTrace, Variable, as_path
from relume._state.nodes import GLOBALS
from relume._state.paths import is_under
from relume._text import some

_MAX_CAUSES = 4
_TRACK = "Pass it to track()."
_ADVICE = {
    "rebound": "{name} was bound to a new object after track(), so the old one is what gets saved. Change it in "
    "place, or keep it in a dict and track that.",
    "swapped": "{name} is or holds a tracked object that swaps roles with another, and a restart undoes the "
    "swap. Keep both in a dict, swap them there, and track that.",
    "optimizer": "the optimizer {name} is not tracked. " + _TRACK,
    "scheduler": "the scheduler {name} is not tracked. " + _TRACK,
    "generator": "the random generator {name} is not tracked. " + _TRACK,
    "module": "the module {name} is not tracked. " + _TRACK,
    "loader": "the loader or iterator {name} starts over after a restart. Track something that has its position "
    "in a state_dict, such as relume.torch.DataLoader.",
    "stateful": "{name} has a state_dict, and is not tracked. " + _TRACK,
    "object": "the object {name} is not tracked. " + _TRACK,
    "attribute": "{name} is outside the state_dict of {owner}. Add it to state_dict() and load_state_dict(); in "
    "a module, make it a buffer.",
    "plain loader": "the loader or iterator {name} has no position to save, so it starts over. Use "
    "relume.torch.DataLoader or another object with a state_dict, and track it.",
    "array": "the array {name} is not tracked. Pass it to track(), in a dict if the loop rebinds it.",
    "value": "the variable {name} is not tracked. Keep it in a dict or a dataclass, and track that.",
}
_ORDER = list(_ADVICE)
_STATE = ("rebound", "optimizer", "scheduler", "generator", "module", "stateful")
"""Kinds that are state by their nature, even if the few steps of a drill do not show their effect."""
_DATA = ("object", "attribute", "array", "value")
"""Kinds that matter only if the loop uses them."""
_CLOCK = re.compile(r"time|elapsed|second|duration|clock|per_s|_s$|_ms$", re.IGNORECASE)


@dataclass(frozen=True)
class LostVariable:
    """A variable whose value after a restart differs from that in the run with no kill."""

    variable: Variable
    kind: str
    expected: str
    is_stale: bool
    """It was wrong right after the restore, so before any step could have made it so."""
    is_wrong_at_first: bool
    is_wrong_throughout: bool
    has_started_over: bool
    moves: bool

    @property
    def name(self) -> str:
        return self.variable.name if self.kind == "attribute" else self.variable.owner

    @property
    def weight(self) -> int:
        """How surely its values show it to be lost. 0: it is more likely an effect."""
        if self.kind == "plain loader":
            return 2
        if not self.is_wrong_at_first:
            return int(self.is_stale and self.kind != "swapped")
        if self.kind in (*_STATE, "swapped", "loader") or (self.kind == "attribute" and self.has_started_over):
            return 5
        if self.is_stale:
            return 5 if self.kind == "object" and self.is_lasting else 4 if self.has_started_over else 3
        return int(self.has_started_over)

    @property
    def blame(self) -> int:
        """How well it explains a divergence, given also what the loop does with it."""
        if self.variable.use == IDLE and self.kind in _DATA:
            return 0
        if self.variable.use == CARRIED and self.is_stale and self.kind in (*_DATA, "swapped"):
            return max(self.weight, 4)  # a step has used it, even if that step then put it right
        return max(self.weight, int(_is_unseen_input(self.variable)))

    @property
    def is_lasting(self) -> bool:
        return self.is_wrong_throughout and self.moves and self.kind != "swapped"

    def cause(self) -> Cause:
        """What to tell the user about it."""
        variable = self.variable
        name = variable.root.rpartition(":")[2] if self.kind in ("rebound", "swapped") else self.name
        is_typed = self.kind not in ("rebound", "swapped", "attribute", "array", "value")
        facts = [variable.owner_type if is_typed else "", variable.where]
        if self.kind in ("attribute", "value") and self.is_wrong_at_first and "#" not in self.expected:
            facts.append(f"{variable.value} after the restart, not {self.expected}")
        label = f"`{name}` ({', '.join(filter(None, facts))})" if any(facts) else f"`{name}`"
        text = _ADVICE[self.kind].format(name=label, owner=f"`{variable.owner}`")
        return Cause("loader" if self.kind == "plain loader" else self.kind, name, text)


def _is_unseen_input(variable: Variable) -> bool:
    """An array that is set between the restore and the loop, where the drill can't see whether it is right."""
    return variable.use == SET_LATE and variable.kind == "array"


def lost_variables(reference: Reference, ranks: Mapping[int, RankTrace], start: int) -> list[LostVariable]:
    """Of a launch that resumed, and went on with the reference's `start`th step."""
    return [loss for number, rank in ranks.items() for loss in _lost_on_rank(reference, number, rank, start)]


def _lost_on_rank(reference: Reference, number: int, rank: RankTrace, start: int) -> Iterator[LostVariable]:
    expected = [moment.variables for moment in reference.ranks[number].steps]
    restored = rank.restored.variables if rank.restored else {}
    for key, variable in rank.steps[0].variables.items():
        if key in reference.unsteady or reference.ignored.match(as_path(variable.name)) or start >= len(expected):
            continue
        history = [each[key].value if key in each else None for each in expected]
        before, wanted = history[start - 1], history[start]
        is_stale = key in restored and restored[key].value != before
        is_restored = key in restored and not is_stale
        later = [moment.variables[key].value if key in moment.variables else None for moment in rank.steps]
        wrong = [ours != theirs for ours, theirs in zip(history[start:], later, strict=False)]
        kind = variable.kind
        if kind == "tracked":
            kind = "swapped"
        elif variable.root in restored and restored[variable.root].kind == "tracked":
            kind = "rebound"
        is_suspect = kind == "plain loader" or _is_unseen_input(variable)
        if wanted is not None and (is_suspect or is_stale or (wrong[0] and not is_restored)):
            has_started_over = wrong[0] and variable.value == history[0]
            moves = len(set(history)) > 1
            yield LostVariable(variable, kind, wanted, is_stale, wrong[0], all(wrong), has_started_over, moves)


def _causes(found: list[LostVariable]) -> list[Cause]:
    causes: dict[str, Cause] = {}
    for loss in sorted(found, key=lambda loss: _ORDER.index(loss.kind)):
        cause = loss.cause()
        # The items of a list are no news once the list has been named.
        if cause.kind not in _DATA or not any(is_under(as_path(cause.name), as_path(name)) for name in causes):
            causes.setdefault(cause.name, cause)
    return list(causes.values())


def of_divergence(
    reference: Reference, ranks: Mapping[int, RankTrace], start: int, differences: list[Difference]
) -> list[Cause]:
    """Why a launch that resumed at the reference's `start`th step differs from it."""
    step = reference.steps[start - 1]
    if differences[0].path == "(step)" and any(rank.steps[0].step != reference.steps[start] for rank in ranks.values()):
        text = (
            f"resume() returned {step}, and the loop went on with step {differences[0].found}. Start the loop "
            "after the step that resume() returns, or use steps()."
        )
        return [Cause("loop", "resume()", text)]
    if reference.differences(start - 1, {number: rank.repeated for number, rank in ranks.items() if rank.repeated}):
        text = (
            f"step {step} ran again after it was restored. A checkpoint at step n holds the state after n steps: "
            "count from 1, and go on with n + 1."
        )
        return [Cause("loop", "resume()", text)]
    found = lost_variables(reference, ranks, start)
    weight = max((loss.blame for loss in found), default=0)
    causes = _causes([loss for loss in found if loss.blame == weight > 0])
    unrestored = reference.differences(start - 1, {key: rank.restored for key, rank in ranks.items() if rank.restored})
    paths = {each.path for each in differences}
    if names := [each.path for each in unrestored if each.path in paths and each.found != ABSENT]:
        text = f"{some(names)} did not come back as saved. Make load_state_dict() restore all of state_dict()."
        causes = [Cause("load", names[0], text), *(cause for cause in causes if weight == 5 and cause.kind in _STATE)]
    elif weight < 5 and (drawn := [path for path in paths if is_under(path, GLOBALS)]):
        text = (
            f"something draws from the global generator {drawn[0]} after resume() but only once in each process, "
            "as set-up code and iter() on a plain DataLoader do. Do that before resume()."
        )
        causes.append(Cause("draw", drawn[0], text))
    text = (
        "no untracked variable stands out. Look for tracked values that are set again after resume(), and for "
        "state in files, in extension modules or in other processes."
    )
    return causes[:_MAX_CAUSES] or [Cause("unknown", "", text)]


def of_lost_state(found: list[LostVariable]) -> tuple[list[Difference], list[Cause]]:
    """What makes a resume inexact although the tracked state has not shown it yet, and why."""
    # A library's object that is only given things to log counts no more than a number does, unless it keeps arrays.
    found = [loss for loss in found if loss.kind != "object" or loss.variable.use != IDLE or ") #" in loss.expected]
    lost = [loss for loss in found if loss.is_lasting and loss.kind in (*_STATE, "object", "array")]
    named = {loss.variable.name: loss for loss in lost}
    differences = [Difference(name, [], loss.expected, loss.variable.value) for name, loss in named.items()]
    return differences, _causes([loss for loss in lost if loss.kind != "array"] or lost)[:_MAX_CAUSES]


def lost_values(found: list[LostVariable]) -> list[str]:
    """Names that may only serve a log, or may matter later in a run."""
    return [cause.name for cause in _causes([loss for loss in found if loss.is_lasting and loss.weight >= 3])]


def of_nondeterminism(reference: Reference, differences: list[Difference]) -> list[Cause]:
    """Why two runs with no kill differ."""
    if all(_CLOCK.search(each.path) and "[" not in each.expected for each in differences):
        text = "`{0}` looks like a reading of the clock. If it may differ, pass --ignore '{0}'."
        return [Cause("clock", each.path, text.format(each.path)) for each in differences[:_MAX_CAUSES]]
    names = [each.path for each in differences if each.expected.startswith("generator #")]
    names += [each.name for each in reference.unsteady.values() if each.kind == "generator" and each.name not in names]
    causes = [
        Cause("seed", name, f"the random generator `{name}` is not seeded. Give it a fixed seed.") for name in names
    ]
    for path in sorted(filter(reference.moves, reference.unseeded)):
        text = f"the script draws from the global generator {path}, which is not seeded. Give it a fixed seed."
        causes.append(Cause("seed", path, text))
    if causes:
        return causes[:_MAX_CAUSES]
    for path in sorted(path for path in reference.unseeded if not is_under(path, GLOBALS)):
        text = f"`{path}` is a loader's seed, and is not fixed. Call torch.manual_seed, or pass seed= to the loader."
        causes.append(Cause("seed", path, text))
    unseeded = some(sorted(reference.unseeded))
    idle = f"a draw during set-up from {unseeded} (not seeded), " if unseeded else ""
    text = (
        f"look for {idle}the clock, the order of a set of strings (set PYTHONHASHSEED), a file that an earlier "
        "job left, or kernels that need torch.use_deterministic_algorithms(True)."
    )
    return [*causes[: _MAX_CAUSES - 1], Cause("unknown", "", text)]
