"""A drill's result. Its fields are those of --json."""

from __future__ import annotations

from dataclasses import dataclass, field

from relume._text import printable, some

_EXIT_CODES = {"exact": 0, "diverged": 1, "not resumed": 1, "not deterministic": 1, "not drilled": 2}
_MAX_SHOWN = 8


@dataclass
class Difference:
    """A value that is not what the first run had."""

    path: str
    ranks: list[int]
    expected: str
    """As the first of those ranks had it in the first run."""
    found: str


@dataclass
class Cause:
    """A likely reason for the verdict, with advice."""

    kind: str
    name: str
    text: str


@dataclass
class Unreached:
    """A part of the run that the compared steps never met."""

    kind: str
    text: str
    steps: int | None = None
    """The --steps that would reach it, if that can be told."""


@dataclass
class Report(Exception):
    """A drill's result. A check that settles it early raises it."""

    verdict: str
    summary: str
    step: int | None = None
    """The first that differed."""
    differences: list[Difference] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    output: list[str] = field(default_factory=list)
    """The script's last words, if it failed."""
    resumed_from: list[int] = field(default_factory=list)
    compared_steps: list[int] = field(default_factory=list)
    """Those that were compared after a restart."""
    erased_nodes: list[str] = field(default_factory=list)
    ranks: int = 0
    launches: int = 0
    scratch: str | None = None
    unreached: list[Unreached] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.verdict]

    def text(self) -> str:
        """The verdict, the first differences and their causes, for people."""
        lines = [f"{self.verdict}: {self.summary}"]
        shown = self.differences[:_MAX_SHOWN]
        width = max((len(each.path) for each in shown), default=0)
        for each in shown:
            noun = "rank" if len(each.ranks) == 1 else "ranks"
            ranks = f"  ({noun} {some([*map(str, each.ranks)])})" if self.ranks > 1 and each.ranks else ""
            lines.append(f"  {each.path:{width}}  {_brief(each.found)}, not {_brief(each.expected)}{ranks}")
        if len(self.differences) > len(shown):
            lines.append(f"  and {len(self.differences) - len(shown)} more; --json lists all")
        lines += [f"likely cause: {cause.text}" for cause in self.causes]
        lines += [f"note: {note}" for note in self.notes]
        lines += self._unreached_lines()
        if self.output:
            lines += ["the script's output:", *(f"  {line}" for line in self.output)]
        if self.scratch:
            lines.append(f"the scratch folder is kept: {self.scratch}")
        return "\n".join(map(printable, lines))

    def _unreached_lines(self) -> list[str]:
        shown = self.unreached[:_MAX_SHOWN]
        if not shown:
            return []
        width = max((len(each.text) for each in shown if each.steps), default=0)
        lines = [f"  {each.text:{width}}  --steps {each.steps}" if each.steps else f"  {each.text}" for each in shown]
        if len(self.unreached) > len(shown):
            lines.append(f"  and {len(self.unreached) - len(shown)} more; --json lists all")
        is_open = any(each.steps is None and each.kind != "unwatched" for each in shown)
        advice = " (to reach more, raise --steps or have the script get there sooner)" if is_open else ""
        return [f"not reached, and so not proved{advice}:", *lines]


def _brief(value: str) -> str:
    return value[:-10] if value[-17:-16] == "#" else value
