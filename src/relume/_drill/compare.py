"""What differs between launches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from relume._drill.report import Difference
from relume._drill.trace import RankTrace, StepState, Variable, as_path
from relume._state.nodes import GLOBALS
from relume._state.paths import Patterns, is_under

ABSENT = "absent"


def _is_loaders_seed(path: str, state: Mapping[str, str]) -> bool:
    """Whether it is where Relume's loader keeps a seed, which is torch's unless the script gives one."""
    loader, _, name = path.rpartition("/")
    return name in ("seed", "batch_seed") and f"{loader}/batch_index" in state and f"{loader}/digest" in state


class Reference:
    """The two runs with no kill, against which every other launch is compared."""

    def __init__(self, first: Mapping[int, RankTrace], second: Mapping[int, RankTrace], ignored: Iterable[str]) -> None:
        self.ranks = first
        self.steps = [moment.step for moment in next(iter(first.values())).steps]
        self.ignored = Patterns(each for name in ignored for each in (name, as_path(name)))
        self.unseeded: set[str] = set()
        """Global generators and loaders' seeds that start anywhere. Other values show if the script draws on one."""
        self.unsteady: dict[str, Variable] = {}
        """Variables that differ even without a kill, such as timers."""
        for number in first.keys() & second.keys():
            for ours, theirs in zip(first[number].steps, second[number].steps, strict=False):
                paths = (path for path in ours.state if is_under(path, GLOBALS) or _is_loaders_seed(path, ours.state))
                self.unseeded |= {path for path in paths if ours.state[path] != theirs.state.get(path)}
                self.unsteady |= {
                    key: each for key, each in ours.variables.items() if each != theirs.variables.get(key)
                }

    def paths(self) -> set[str]:
        """All that are compared."""
        paths = {path for rank in self.ranks.values() for moment in rank.steps for path in moment.state}
        return {path for path in paths - self.unseeded if not self.ignored.match(path)}

    def moves(self, path: str) -> bool:
        """Whether a tracked value changes from step to step."""
        return any(len({moment.state.get(path) for moment in rank.steps}) > 1 for rank in self.ranks.values())

    def differences(self, index: int, moments: Mapping[int, StepState]) -> list[Difference]:
        """How each rank's moment differs from the `index`th step here."""
        found: dict[str, Difference] = {}
        for number, moment in moments.items():
            expected = self.ranks[number].steps[index].state
            for path in expected | moment.state:
                ours, theirs = expected.get(path, ABSENT), moment.state.get(path, ABSENT)
                # A library that is imported late brings its generator late.
                is_moot = path in self.unseeded or (is_under(path, GLOBALS) and ABSENT in (ours, theirs))
                if ours != theirs and not is_moot and not self.ignored.match(path):
                    found.setdefault(path, Difference(path, [], ours, theirs)).ranks.append(number)
        # Plain values say more than checksums do.
        return sorted(found.values(), key=lambda each: "#" in each.expected)

    def first_difference(self, ranks: Mapping[int, RankTrace], start: int) -> tuple[int, list[Difference]] | None:
        """The index of the first step that differs, in a launch that began at the `start`th."""
        for index in range(start, len(self.steps)):
            moments = {
                number: rank.steps[index - start]
                for number, rank in ranks.items()
                if index - start < len(rank.steps) and index < len(self.ranks[number].steps)
            }
            found = self.differences(index, moments)
            for number, moment in moments.items():
                if moment.step != (expected := self.ranks[number].steps[index].step):
                    return index, [Difference("(step)", [number], str(expected), str(moment.step))]
            if found:
                return index, found
        return None
