"""What to do about a faulty step, given the strikes so far. All of it is pure, so every rank and restart agrees."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from relume._format.record import Record
from relume._format.strikes import ACCEPT, GLITCH, REPLAY, ROLLBACKS, SKIP, STOP, Place, Strike
from relume._policy.retention import TRUST_STEPS

MAX_FAULTS, WITHIN_STEPS = 20, 1000
_MAX_GLITCHES = 4


def _standing(strikes: Sequence[Strike]) -> list[Strike]:
    """A stop withdraws the remedies that have not helped. A skip may have moved their fault to an earlier step."""
    standing: list[Strike] = []
    for strike in strikes:
        if strike.kind == STOP:
            standing = [each for each in standing if each.step < strike.step or each.kind not in ROLLBACKS]
        standing.append(strike)
    return standing


def tries(strikes: Sequence[Strike], step: int) -> int:
    """How many remedies that step has had since it was last found sound. All replays count as one."""
    kinds = [*takewhile(GLITCH.__ne__, (each.kind for each in reversed(_standing(strikes)) if each.step == step))]
    return len(kinds) - max(kinds.count(REPLAY) - 1, 0)


def decide(
    strikes: Sequence[Strike], step: int, *, is_spike: bool, is_shift: bool, is_first: bool, can_skip: bool
) -> tuple[str, str]:
    """The kind of the next strike, and why if it is no remedy. `is_first` says that a loop has begun with the step."""
    if not (count := tries(strikes, step)):
        if is_spike and is_shift and is_first:
            return ACCEPT, "it has been so from the first step of this loop, so the script has changed its level"
        recent = {each.step for each in strikes if step - WITHIN_STEPS < each.step < step}
        if len(recent) >= MAX_FAULTS:
            return STOP, f"{len(recent)} other steps of the last {WITHIN_STEPS} were faulty too"
        if sum(each.step == step for each in strikes) >= 2 * _MAX_GLITCHES:
            return STOP, f"that step has been faulty and then sound {_MAX_GLITCHES} times"
        return REPLAY, ""
    if is_spike and is_shift:
        return ACCEPT, "it has stayed there, so its level has shifted"
    if not can_skip:
        why = (
            "there is no batch to skip (that takes a tracked relume.torch.DataLoader, and steps of less than an epoch)"
        )
    elif count > TRUST_STEPS:
        why = "skipping batches does not help"
    else:
        return SKIP, ""
    return ACCEPT if is_spike else STOP, f"it comes back when the step is run again, and {why}"


def on_trial(strikes: Sequence[Strike]) -> dict[int, Strike]:
    """By step, the rollbacks that no verdict has followed."""
    latest = {each.step: each for each in strikes}
    return {step: each for step, each in latest.items() if each.kind in ROLLBACKS}


def is_glitch(strikes: Sequence[Strike], strike: Strike) -> bool:
    """For a replayed step that is sound now: whether the steps up to it have gone as they did before."""
    later = (each for each in strikes[strikes.index(strike) + 1 :] if each.step <= strike.step)
    return strike.kind == REPLAY and all(each.kind in (REPLAY, GLITCH) for each in later)


def skipped(strikes: Sequence[Strike], path: str) -> list[tuple[Place, Place]]:
    """What that loader leaves out."""
    return [(start, end) for each in _standing(strikes) for name, start, end in each.skipped if name == path]


def target(newest_first: Sequence[Record], sound_step: int, faulty_step: int, vouched: str) -> Record | None:
    """The checkpoint to go back to; None for the start of the run. Those up to the id `vouched` are trusted."""
    earlier = [each for each in newest_first if each.step < faulty_step]
    trusted_step = max(0, sound_step - TRUST_STEPS, *(each.step for each in earlier if each.id <= vouched))
    if trusted := next((each for each in earlier if each.step <= trusted_step), None):
        return trusted
    # Only the first checkpoint of a guarded run has nothing before it but the script's own start.
    is_first = not earlier or (earlier[-1].parent is None and earlier[-1].sound_step is not None)
    return None if is_first else earlier[-1]
