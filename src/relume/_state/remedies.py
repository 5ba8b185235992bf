"""From the ways in which objects do not fit a checkpoint to the options that would settle them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from relume._state.paths import dotted, is_under, prefixes
from relume._state.renaming import renamed
from relume._state.restore_plan import MISSING, RestorePlan


def likely_renames(plan: RestorePlan) -> dict[str, str]:
    """Moves that turn saved paths with no place into live paths with no saved value."""
    missing = [each.path for each in plan.problems if each.text == MISSING]
    optimizers = {each.path for each in plan.problems if each.parameter}
    extra = [each for each in plan.unclaimed if not any(is_under(each, name) for name in optimizers)]
    moves: dict[str, str] = {}
    wanted = set(map(dotted, missing))
    for old in extra[:200]:
        if renamed(old, moves) != old:
            continue
        for new in missing:
            if (move := _without_common_end(old, new)) and dotted(move[1]) not in map(dotted, moves.values()):
                moved = [dotted(renamed(each, dict([move]))) for each in extra if is_under(each, move[0])]
                if wanted.issuperset(moved):
                    moves |= dict([move])
                    wanted.difference_update(moved)
                    break
    return moves


def _without_common_end(old: str, new: str) -> tuple[str, str] | None:
    olds, news = list(prefixes(old)), list(prefixes(new))
    if len(olds) == len(news) == 1:
        return old, new
    at = 1
    while at < min(len(olds), len(news)) and dotted(old[len(olds[-at - 1]) :]) == dotted(new[len(news[-at - 1]) :]):
        at += 1
    return (olds[-at], news[-at]) if at > 1 else None


def to_grow_and_skip(plan: RestorePlan, known: Collection[str]) -> tuple[list[str], list[str]]:
    """Few paths that cover all the problems. `known` are the saved and live paths."""
    grow = {each.path for each in plan.problems if each.may_grow}
    skip = {each.path for each in plan.problems if not each.may_grow and not each.parameter} | {*plan.unclaimed}
    # What is said of a parameter holds for its optimizer state.
    skip -= {path for path in skip if any(path.endswith(f"/{each}") and "/" in each for each in skip - {path})}
    skip |= {each.path for each in plan.problems if each.parameter and each.parameter not in grow | skip}
    return _fewest(grow, known), _fewest(skip, known)


def _fewest(paths: set[str], known: Iterable[str]) -> list[str]:
    around = {each for path in paths for each in prefixes(path)}
    sound = (path for path in known if path not in around and paths.isdisjoint(prefixes(path)))
    taken = {each for path in sound for each in prefixes(path)}
    found = {next((each for each in prefixes(path) if each not in taken), path) for path in paths}
    return sorted(each if "/" in each or each in paths else f"{each}/*" for each in found)
