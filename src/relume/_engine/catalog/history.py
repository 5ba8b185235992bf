"""A run's checkpoints in all places, and which one a request means."""

from __future__ import annotations

from dataclasses import dataclass

from relume._engine.catalog.catalog import Catalog
from relume._format.notes import BAD, DAMAGED, ROLLBACKS, Notes
from relume._format.record import TAG, Record
from relume._policy import amounts, retention
from relume.errors import CheckpointError, UnrecoverableError, _OptionError


def check_tag(tag: object) -> None:
    """Refuse what can't be a tag."""
    if tag is not None and not (isinstance(tag, str) and TAG.fullmatch(tag)):
        raise _OptionError(f"a tag must be a string of 1 to 200 printable characters, not {tag!r}")


@dataclass(frozen=True)
class Choice:
    """A request for a checkpoint: by step, by tag, or with neither the newest."""

    step: int | None = None
    tag: str | None = None

    @classmethod
    def of(cls, step: object, tag: str | None) -> Choice:
        if step is not None and tag is not None:
            raise _OptionError("give step or tag, not both, since each names a checkpoint")
        check_tag(tag)
        return cls(None if step is None else amounts.count(step, "step", 0), None if tag == "latest" else tag)

    @property
    def text(self) -> str | None:
        return f"step={self.step}" if self.step is not None else f"tag={self.tag}" if self.tag else None


class History:
    """The checkpoints of the folder and of the archive as one."""

    def __init__(self, local: Catalog, archived: Catalog | None = None) -> None:
        archived = archived or Catalog()
        if local.run and archived.run and local.run != archived.run:
            raise CheckpointError(
                f"the archive holds another run ({archived.run}) than the folder does ({local.run}). "
                "Give each run an archive of its own."
            )
        self.run = local.run or archived.run
        self.has_trace = local.has_trace or archived.has_trace
        self.notes: Notes = local.notes | archived.notes.portable
        self.records = dict(sorted((archived.records | local.records).items()))
        unreadable = archived.unreadable | local.unreadable
        self.unreadable = {checkpoint: why for checkpoint, why in unreadable.items() if checkpoint not in self.records}
        self.doubts = [each for each in (local.stale, archived.stale, local.lost_notes) if each]
        """What puts every choice in doubt."""
        if archived.lost_notes and not local.records:
            self.doubts.append(f"in the archive, {archived.lost_notes}")

    def is_bad(self, checkpoint: str) -> bool:
        return self.notes.mark(checkpoint) == BAD

    def newest_first(self) -> list[Record]:
        """What `resume()` tries, in that order."""
        newest_first = (each for each in reversed(self.records.values()) if not each.is_aside)
        return [each for each in newest_first if not self.is_bad(each.id) and not self.notes.is_abandoned(each.id)]

    def newest(self) -> Record | None:
        """What a reader gets: the state in which a loop was left, unless that is behind or has turned NaN."""
        whole, left = next(iter(self.newest_first()), None), retention.left_state(self.records.values(), self.notes)
        is_worse = whole and left and (left.step < whole.step or self._harm_in_left_state(whole))
        return whole if is_worse else left or whole

    def _harm_in_left_state(self, whole: Record) -> list[str]:
        """Only arrays count. A metric or a plain value may well be NaN in the steps between two evaluations."""
        left = retention.left_state(self.records.values(), self.notes)
        return [each for each in retention.worsened(whole, left) if " in the " not in each] if left else []

    @property
    def starts_over(self) -> bool:
        """Whether the run has no checkpoint on its line yet, or none since the guard sent it back to its start."""
        if not self.has_trace or self.doubts or self.newest_first():
            return False
        rollbacks = [(key, each) for key, each in sorted(self.notes.strikes.items()) if each.kind in ROLLBACKS]
        start = rollbacks[-1][0] if rollbacks and rollbacks[-1][1].starts_over else ""
        bases, committed = {key: each for key, each in self.records.items() if each.is_aside}, self.notes.committed
        parents = (each.parent for each in bases.values() if each.parent and each.parent in committed)
        others = {*self.records, *self.unreadable, *parents, committed.newest or ""} - bases.keys()
        return bool(start or bases) and max(others, default="") <= start

    def tags_of(self, checkpoint: str) -> list[str]:
        return sorted(tag for tag, (_, target) in self.notes.tags.items() if target == checkpoint)

    def best(self, best: str | None = None) -> Record | None:
        """By `best`, or else by the rule of the newest checkpoint."""
        return retention.best_of(retention.live(self.records.values(), self.notes), best or self.rule)

    @property
    def rule(self) -> str | None:
        """The `best=` that the newest checkpoint was saved with."""
        return next((record.best for record in reversed(self.records.values())), None)

    def find(self, choice: Choice, best: str | None = None) -> Record:
        """The checkpoint that `choice` names. A step means the last sound one, on the live line if there is one."""
        found = None
        if choice.step is not None:
            matches = [record for record in reversed(self.records.values()) if record.step == choice.step]
            found = min(
                matches,
                key=lambda each: (each.base, self.is_bad(each.id), self.notes.is_abandoned(each.id), each.partial),
                default=None,
            )
        elif choice.tag is None:
            found = self.newest()
        elif choice.tag == "best" and (found := self.best(best)) is not None:
            if (left := self.newest()) and left.partial:
                found = retention.best_of((found, left), best or self.rule)
        else:
            target = self.notes.tags.get(choice.tag, ((), ""))[1]
            if target in self.unreadable:
                raise UnrecoverableError(f"the checkpoint tagged {choice.tag!r} is lost: {self.unreadable[target]}")
            found = self.records.get(target)
            if target and found is None:
                fate = "was rotated out or pruned" if target in self.notes.deleted else "is not here"
                raise UnrecoverableError(f"the checkpoint with {choice.text} {fate}. {self.summary()}")
        if found is None:
            raise UnrecoverableError(
                f"there is no usable checkpoint{f' with {choice.text}' if choice.text else ''}. {self.summary()}"
            )
        return found

    def lost_after(self, record: Record) -> dict[str, str]:
        """The newer checkpoints whose records can't be read, with the reason."""
        return {each: f"checkpoint {each}: {why}" for each, why in self.unreadable.items() if each > record.id}

    def warnings(self, choice: Choice, record: Record, best: str | None = None) -> list[str]:
        """Why `record` may not be the one that `choice` would have meant with nothing damaged."""
        lost = list(self.lost_after(record).values())
        if choice.tag == "best" and record is self.best(best):
            damaged = [each for each in self.newest_first() if self.notes.mark(each.id) == DAMAGED]
            better = retention.best_of([*damaged, record], best or self.rule)
            lost = [f"checkpoint {each}: {why}" for each, why in self.unreadable.items()]
            lost += [f"step {better.step} is damaged"] if better and better is not record else []
        if not lost:
            harm = [] if choice.text else self._harm_in_left_state(record)
            return self.doubts + [
                f"taking step {record.step}, since the loop was left with {each}" for each in harm[:1]
            ]
        rival = "a checkpoint that may be the one meant" if choice.text else "a newer checkpoint"
        return [*self.doubts, f"taking step {record.step}, since {rival} is lost: {'; '.join(lost[-3:])}"]

    def summary(self) -> str:
        def status(checkpoint: str) -> str:
            if self.is_bad(checkpoint):
                return " (marked bad)"
            if self.records[checkpoint].partial:
                return " (where a loop was left, and resumed only by step)"
            return " (left by a rollback, and taken only by step or tag)" if self.notes.is_abandoned(checkpoint) else ""

        steps = [f"{record.step}{status(record.id)}" for record in self.records.values() if not record.base]
        tags = sorted(tag for tag, (_, target) in self.notes.tags.items() if target in self.records)
        parts = [f"Steps: {'…, ' if len(steps) > 20 else ''}{', '.join(steps[-20:]) or 'none'}."]
        if tags:
            parts.append(f"Tags: {', '.join(map(repr, tags[:20]))}.")
        parts += [f"Lost: {checkpoint}, as {why}." for checkpoint, why in list(self.unreadable.items())[-5:]]
        return " ".join([*parts, *(f"{doubt[0].upper()}{doubt[1:]}." for doubt in self.doubts)])
