"""Comparing the steps that a resumed job runs again with what the journal has of their first run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from relume._engine.journal import pages
from relume._engine.journal.fingerprint import HOST
from relume._format import names
from relume._format.journal import parse_lines
from relume._format.record import Record
from relume._script.flow import key_of, metric_key
from relume._script.samples import Sample, is_near
from relume._storage import Folder
from relume._text import some

LOST, BATCH, STREAM, VALUE, DRIFT = KINDS = "lost", "batch", "stream", "value", "drift"
"""The kinds of difference. Where several show in one step, the earlier here is the cause of the later."""
MAX_FINGERPRINTS = 1000
"""After each save."""
Entry = dict[str, Any]


class Difference(NamedTuple):
    """The first way in which a rank's steps are not what they were."""

    step: int
    kind: str
    path: str
    text: str


def _is_same(first: Any, second: Any) -> bool:
    return bool(first == second) or repr(first) == repr(second)  # a NaN may well come again


class Replay:
    """One rank's comparison. None of it is collective.

    A metric or a tracked float that differs while the arrays agree is no fault, since it measures something else,
    such as the time. So it is held in doubt until a fingerprint with some of them decides.
    """

    def __init__(self, folder: Folder, rank: int, restored: Record) -> None:
        name = names.fingerprints(rank)
        entries = (entry for each in (f"{name}.1", name) for entry in parse_lines(pages.read(folder, each)))
        self.before: dict[int, Entry] = {}
        for entry in entries:
            if entry.get("leg") == restored.leg and entry["step"] > restored.step:
                self.before.setdefault(entry["step"], entry)
            if len(self.before) == MAX_FINGERPRINTS:
                break
        self.difference: Difference | None = None
        self.agreed = 0
        """The last step that is known to be the same."""
        self.measurements: set[str] = set()
        """The metrics that have differed while the state agreed."""
        self._doubted: dict[str, Difference] = {}
        self._steady: set[str] = set()
        """The metrics that have agreed at least once."""
        moving = {part: self._moving(part) for part in ("arrays", "numbers")}
        self._witness = next((part for part in moving if moving[part]), None)
        """The part of the state that shows whether the steps are the same. What stands still shows nothing."""
        depths = (each["depth"] for each in self.before.values() if moving["arrays"] & each.get("arrays", {}).keys())
        self._depth_of_state = min(depths, default=HOST)

    def _moving(self, part: str) -> set[str]:
        values: dict[str, list[str]] = {}
        for name, value in (each for entry in self.before.values() for each in entry.get(part, {}).items()):
            values.setdefault(name, []).append(repr(value))
        return {name for name, each in values.items() if len(each) == 1 or len(set(each)) > 1}

    @property
    def forgotten(self) -> list[str]:
        """What the first job was warned of."""
        return list(dict.fromkeys(name for each in self.before.values() for name in each.get("forgotten", ())))

    def compare(self, now: Entry, is_timer: Callable[[Sequence[str]], bool]) -> None:
        step, then = now["step"], self.before[now["step"]]

        def differing(part: str) -> Iterator[tuple[str, Any, Any]]:
            pairs = (
                (name, each, now[part][name]) for name, each in then.get(part, {}).items() if name in now.get(part, ())
            )
            return (each for each in pairs if not _is_same(*each[1:]))

        def number(name: str, label: str, old: Any, new: Any) -> Difference:
            return Difference(step, DRIFT if is_near(old, new) else VALUE, name, f"{label} is {new!r}, and was {old!r}")

        for name, old, new in differing("metrics"):
            if is_timer([metric_key(name)]):
                self.measurements.add(name)
            elif name not in self.measurements:
                self._doubted.setdefault(name, number(name, f"the metric {name!r}", old, new))
        self._steady |= (then["metrics"].keys() & now["metrics"].keys()) - self._doubted.keys() - self.measurements
        found = [Difference(step, LOST, name, _lost_text(name, old, new)) for name, old, new in differing("untracked")]
        found += [
            Difference(
                step, BATCH, name, f"{name} has given another batch: it stands at {_place(new)}, and not {_place(old)}"
            )
            for name, old, new in differing("loaders")
        ]
        found += [
            Difference(step, STREAM, name, f"{_generator(name)} has given other random numbers, or more or fewer")
            for name, _, _ in differing("generators")
            if self._is_drawn_from(name)
        ]
        for name, old, new in differing("numbers"):
            if is_timer([key_of(name)]) or name in self.measurements:
                self.measurements.add(name)
            elif self._witness == "arrays" and type(new) is float and not name.endswith("/lr"):
                self._doubted.setdefault(name, number(name, name, old, new))
            else:
                found.append(number(name, name, old, new))
        for name, old, new in differing("arrays"):
            if old[0] != new[0] and not is_timer([key_of(name)]):
                kind = DRIFT if Sample(*old).is_near(Sample(*new)) else VALUE
                found.append(Difference(step, kind, name, f"{name} has other values"))
        self._judge(step, found, sees_state=self._witness is not None and now["depth"] >= self._depth_of_state)

    def _judge(self, step: int, found: list[Difference], *, sees_state: bool) -> None:
        if not found and sees_state:
            self.measurements.update(self._doubted)
            self._doubted.clear()
        elif self._witness is None:
            found += self._doubted.values()
        if found:
            first = min(found, key=lambda each: KINDS.index(each.kind))
            shown = [
                each
                for each in self._doubted.values()
                if each is not first and (first.kind != DRIFT or each.kind == DRIFT)
            ]
            self.difference = first._replace(
                path=next((each.path for each in shown if "/" in each.path), first.path),
                step=min(each.step for each in (first, *shown)),
                text="; ".join([first.text, *(each.text for each in shown[:2])]),
            )
        elif not self._doubted:
            self.agreed = step

    def verdict(self) -> Difference | None:
        """Once no more steps follow. A metric that has ceased to agree gets no benefit of the doubt."""
        return self.difference or next((each for name, each in self._doubted.items() if name in self._steady), None)

    def _is_drawn_from(self, generator: str) -> bool:
        """A global one that stood still in the first run can't have had a part in it."""
        states = {each.get("generators", {}).get(generator) for each in self.before.values()} - {None}
        return len(states) > 1 or len(self.before) == 1 or not generator.startswith("(")


def _place(place: Sequence[int]) -> str:
    return f"sample {place[1]} of epoch {place[0]}"


def _generator(name: str) -> str:
    return f"the global generator of {name[1:-1]}" if name.startswith("(") else f"the generator {name}"


def _lost_text(name: str, old: str, new: str) -> str:
    return f"`{name}` has another state" if "#" in old else f"`{name}` is {new}, and was {old}"


def likely_cause(difference: Difference, forgotten: Sequence[str], changes: Sequence[str]) -> str:
    """Why, in a sentence. `changes` are those in the machine and the libraries."""
    if forgotten:
        return f"The likely cause is {some([f'`{each}`' for each in forgotten])}, which no checkpoint has. Track that."
    if difference.kind == BATCH:
        return "Something takes batches once in each job, or sets the loader's epoch after the resume."
    if difference.kind == STREAM:
        return (
            "Something seeds it or draws from it once in each job, as set-up code and iter() on a plain DataLoader do. "
            "Do that before resume()."
        )
    if changes:
        return f"The likely cause is that this job is not like the last: {some(changes)}."
    return (
        "Either the job has state that is not tracked, or its input has changed, or it does not repeat itself at all. "
        "`relume drill` tells which."
    )
