"""What to do about a faulty step, given the strikes so far. All of it is pure, so every rank and restart agrees."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile

from relume._format.notes import ACCEPT, GLITCH, REPLAY, ROLLBACKS, SKIP, STOP, WITHDRAW, Cursor, Strike
from relume._format.record import Record
from relume._policy.retention import TRUST_STEPS

MAX_FAULTS, WITHIN_STEPS = 20, 1000
_MAX_GLITCHES = 4
_REPLAYED_SHARE = 0.05


def _standing(strikes: Sequence[Strike]) -> list[Strike]:
    """Without the remedies that have not helped. A skip may have moved their fault to an earlier step."""
    standing: list[Strike] = []
    for strike in strikes:
        if strike.kind in (STOP, WITHDRAW):
            standing = [each for each in standing if each.step < strike.step or each.kind not in ROLLBACKS]
        standing.append(strike)
    return standing


def tries(strikes: Sequence[Strike], step: int) -> int:
    """How many remedies that step has had since it was last found sound. All replays count as one."""
    kinds = [*takewhile(GLITCH.__ne__, (each.kind for each in reversed(_standing(strikes)) if each.step == step))]
    return len(kinds) - max(kinds.count(REPLAY) - 1, 0)


def _is_flickering(strikes: Sequence[Strike], step: int) -> bool:
    return sum(each.step == step for each in strikes) >= 2 * _MAX_GLITCHES


def _why_no_skip(count: int, can_skip: bool) -> str:
    if not can_skip:
        return (
            "there is no batch to skip (that takes a tracked relume.torch.DataLoader, and steps of less than an epoch)"
        )
    return "skipping batches does not help" if count > TRUST_STEPS else ""


def decide(strikes: Sequence[Strike], step: int, *, can_skip: bool) -> tuple[str, str]:
    """For a NaN or an infinity: the kind of the next strike, and why if it is no remedy."""
    if count := tries(strikes, step):
        why = _why_no_skip(count, can_skip)
        return (STOP, f"it comes back when the step is run again, and {why}") if why else (SKIP, "")
    recent = {
        each.step
        for each in strikes
        if step - WITHIN_STEPS < each.step < step and each.kind != GLITCH and each.limit is None
    }
    if len(recent) >= MAX_FAULTS:
        return STOP, f"{len(recent)} other steps of the last {WITHIN_STEPS} were faulty too"
    if _is_flickering(strikes, step):
        return STOP, f"that step has been faulty and then sound {_MAX_GLITCHES} times"
    return REPLAY, ""


def decide_on_spike(
    strikes: Sequence[Strike], step: int, *, obstacle: str, is_shift: bool, may_skip: bool, can_skip: bool
) -> tuple[str, str]:
    """The same for a finite spike, which never stops the job. `obstacle` says why it is not to be run again."""
    if not (count := tries(strikes, step)):
        obstacle = obstacle or ("that step has had many replays" if _is_flickering(strikes, step) else "")
        return (ACCEPT, obstacle) if obstacle else (REPLAY, "")
    why = "it comes back when the step is run again"
    if is_shift:
        why = "it has stayed there, so its level has shifted"
    elif may_skip:
        if not (hindrance := _why_no_skip(count, can_skip)):
            return SKIP, ""
        why += f", and {hindrance}"
    has_skips = any(each.kind == SKIP and each.step >= step and each.limit is not None for each in _standing(strikes))
    return WITHDRAW if has_skips and may_skip else ACCEPT, why


def can_afford(strikes: Sequence[Strike], steps: int, total: float) -> bool:
    """Whether a run of `total` steps may run so many more again for a spike. Replays that found a glitch are free."""
    spent = sum(-each.steps if each.kind == GLITCH else each.steps for each in strikes)
    return spent + steps <= _REPLAYED_SHARE * total


def on_trial(strikes: Sequence[Strike]) -> dict[int, Strike]:
    """By step, the rollbacks that no verdict has followed."""
    latest = {each.step: each for each in strikes}
    return {step: each for step, each in latest.items() if each.kind in ROLLBACKS}


def is_glitch(strikes: Sequence[Strike], strike: Strike) -> bool:
    """For a replayed step that is sound now: whether the steps up to it have gone as they did before."""
    later = (each for each in strikes[strikes.index(strike) + 1 :] if each.step <= strike.step)
    return strike.kind == REPLAY and all(each.kind in (REPLAY, GLITCH) for each in later)


def skipped(strikes: Sequence[Strike], path: str) -> list[tuple[Cursor, Cursor]]:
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
