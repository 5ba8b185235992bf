"""Copies committed checkpoints to the archive, on a thread and a channel of its own.

The job says what the archive is owed, and the thread works until nothing of that is left. Every rank says the
same, but at its own moment, so each round starts with a vote. The two threads share no lock: each writes only
its own fields, so an interrupt of the job's thread can leave nothing half done.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from relume._engine.archive.index import ArchiveIndex
from relume._engine.archive.sender import Sender, Upload
from relume._engine.events import Reporter, cause_of, size_text
from relume._engine.runtime import Runtime
from relume._engine.tasks import Task
from relume._format import names
from relume._format.notes import BAD, Notes
from relume._group import Group
from relume._storage import CancelToken, Storage
from relume.errors import CheckpointError, SaveError, _DamageError, _FencedError

_POLL_S = 0.2
_LONGEST_PAUSE_S = 30.0
_MAX_LAST_FAILURES = 3  # at the end, each may take the whole timeout
_ENDED = "the job ended before the copy did"
NOTES, CHECK = "notes", "recheck"
"""Items that are no checkpoints start with these, and so sort after all ids."""


class Backlog(NamedTuple):
    """What the archive should hold."""

    serial: int
    items: Collection[str]
    """Checkpoint ids, and names for this version of the notes and for a check of the archive."""
    uploads: Mapping[str, Upload]
    """For every checkpoint that could be sent."""
    notes: Notes


class UploadWorker:
    """The thread that settles the archive's backlog."""

    def __init__(
        self,
        group: Group,
        runtime: Runtime,
        storage: Storage,
        sender: Sender,
        new_index: Callable[[], ArchiveIndex],
        send_history: Callable[[], None],
        reporter: Reporter,
        whole: Collection[str],
        gaps: Collection[str],
    ) -> None:
        self.backlog = Backlog(0, (), {}, Notes())
        self.sends_deltas = self.keeps_base = False
        """Whether the next copy may build on the last, and whether rotation must spare that one for it."""
        self._group, self._runtime, self._storage, self._reporter = group, runtime, storage, reporter
        self._new_index, self._index, self._send_history = new_index, new_index(), send_history
        self._sender = sender
        self._base = ""
        """The newest checkpoint that it has copied."""
        self._done, self._gaps = set(whole), set(gaps)
        self._failures: dict[str, str] = {}
        self._tries: Counter[str] = Counter()
        self._given_up: set[str] = set()
        self.rotted: Mapping[str, Upload] = {}
        """Those given up for a damaged local file. Another `Upload` of the same checkpoint is tried again."""
        self._busy: Collection[str] = ()
        """What the round under way may read."""
        self._stragglers: list[tuple[Task, CancelToken]] = []
        self._stop_reason: str | None = None
        self._settled = self._last_failures = 0
        self._is_draining = self._is_abandoned = self._has_ended = False
        self._bell, self._progress = runtime.bell(), runtime.bell()
        self._task = Task(runtime, self._work)
        self._has_thread = runtime.has_threads and group.allows_threads

    def set_backlog(self, items: Collection[str], uploads: Mapping[str, Upload], notes: Notes) -> None:
        """Replace the backlog. A checkpoint that has left it is skipped, unless its copy has begun."""
        backlog = self.backlog
        if set(items) != set(backlog.items) or any(
            backlog.uploads.get(key) is not each for key, each in uploads.items()
        ):
            self.backlog = Backlog(backlog.serial + 1, items, uploads, notes)
            skipped = {each for each in self._pending(backlog) if each < NOTES}.difference(
                items, self._busy, self._gaps
            )
            if skipped and not self._failures and max(skipped) in uploads:
                self._reporter.warn("the archive is slower than the saves, so it skips ahead to the newest checkpoint")
        self._wake()

    def _wake(self) -> None:
        self._bell.ring()
        while not self._has_thread and self._is_behind() and (self._round() or self._is_draining):
            pass

    def start(self) -> None:
        self._has_thread = self._has_thread and self._task.start("relume-archive")

    def _pending(self, backlog: Backlog) -> list[str]:
        items = {*backlog.items, *(backlog.uploads.keys() & self._gaps)}
        return sorted(items - self._done)

    def pinned(self) -> list[str]:
        """The checkpoints whose files a copy may yet read."""
        # In this order: a copy makes its checkpoint the base before it stops being busy with it.
        wanted = {*self._pending(self.backlog), *self._busy, *[self._base] * self.keeps_base}
        return [] if self._stop_reason else sorted(wanted - self._given_up - {""})

    def _is_behind(self) -> bool:
        return self._settled != self.backlog.serial and not self._stop_reason and not self._is_abandoned

    def drain(self, patience_s: float = math.inf) -> None:
        """Wait until all is settled, giving each item one more try. Past `patience_s`, give up for good."""
        self._is_draining = True
        self._wake()
        end_s = self._runtime.monotonic() + patience_s
        while self._is_behind() and not self._task.wait(0):
            if (left_s := end_s - self._runtime.monotonic()) <= 0:
                self.close()
            self._progress.wait(max(min(left_s, 1.0), 0))

    def unsettled(self) -> dict[str, str]:
        """What is still owed, with the reason."""
        cause = self._stop_reason or self._task.error or next(iter(self._failures.values()), _ENDED)
        return {each: self._failures.get(each, str(cause)) for each in self._pending(self.backlog) if each < CHECK}

    def close(self) -> None:
        self._is_abandoned = True
        self._bell.ring()
        self._task.wait()
        self._group.close()

    def _work(self) -> None:
        pause_s = 0.0
        while not self._has_ended and not self._stop_reason:
            # While anything is owed the peers expect a round, so an abandoned thread leaves by way of its vote.
            if self._settled == self.backlog.serial:
                if self._is_abandoned:
                    return
                self._bell.wait(None)
            elif self._round():
                pause_s = 0.0
            else:
                pause_s = min(2 * pause_s or 0.25, _LONGEST_PAUSE_S, self._group.timeout_s / 4)
                end_s = self._runtime.monotonic() + pause_s
                while not (self._is_draining or self._is_abandoned) and end_s > (now_s := self._runtime.monotonic()):
                    self._bell.wait(end_s - now_s)
            if self._is_draining:
                self._progress.ring()

    def _round(self) -> bool:
        """Try the item that has failed least. False if that failed again."""
        while True:
            backlog = self.backlog
            mended = {key for key, each in self.rotted.items() if backlog.uploads.get(key) is not each}
            self._given_up = self._given_up - mended
            self.rotted = {key: each for key, each in self.rotted.items() if key not in mended}
            self._busy = pending = [each for each in self._pending(backlog) if each not in self._given_up]
            if backlog is self.backlog:  # so either we see a new backlog, or its author sees what we hold
                break
        item, is_last_try = "", False
        try:
            with self._group.collective(SaveError, "archiving"):
                vote = [backlog.serial, self._is_draining, self._is_abandoned, pending]
                serials, draining, abandoned, lists = zip(*self._group.all_gather("archive", vote), strict=True)
                if any(abandoned):
                    self._is_abandoned = self._has_ended = True
                    return True
                is_last_try = all(draining)
                common = set(pending).intersection(*lists) if self._last_failures < _MAX_LAST_FAILURES else ()
                item = min(common, key=lambda each: (self._tries[each], each), default="")
                self._busy = [item]
                if item:
                    self._settle(item, backlog)
        except CheckpointError as error:
            self._fail(item, backlog, error, is_last_try)
            return False
        finally:
            self._busy = ()
        if item:
            self._done = self._done | {item}
            self._failures.pop(item, None)
        elif len(set(serials)) == 1:
            self._forget_all_but({*backlog.items, *backlog.uploads})
            self._settled = backlog.serial
        return True

    def _forget_all_but(self, items: set[str]) -> None:
        self._done, self._given_up = self._done & items, self._given_up & items
        self._failures = {each: why for each, why in self._failures.items() if each in self._given_up}
        self._tries.clear()

    def _fail(self, item: str, backlog: Backlog, error: CheckpointError, is_last_try: bool) -> None:
        if self._failures.keys() <= self._given_up and item < CHECK and not self._is_abandoned:
            self._reporter.warn(f"{describe(item, backlog)} is not in the archive yet, and the job goes on: {error}")
        if item in backlog.uploads and item not in self._failures:
            step = backlog.uploads[item].record.step
            self._reporter.event("archive_failed", None, step=step, checkpoint=item, cause=cause_of(error))
        if item in self._gaps:  # the files that did arrive may have replaced chains
            self._index = self._new_index()
        self._failures[item] = str(error)
        self._tries[item] += 1
        self._last_failures += is_last_try
        if self._group.broken or isinstance(error, _FencedError):
            self._stop_reason = str(error)
        elif is_last_try or isinstance(error, _DamageError):
            self._given_up = self._given_up | {item}
            if isinstance(error, _DamageError) and item in backlog.uploads:
                self.rotted = {**self.rotted, item: backlog.uploads[item]}

    def _settle(self, item: str, backlog: Backlog) -> None:
        # A call that has stalled may yet land. Until it has returned, nothing is known and nothing is deleted.
        if self._stragglers:
            self._stragglers = [each for each in self._stragglers if not each[0].is_done]
            self._index = self._new_index()
            self._index.may_delete = not self._stragglers
        index = self._index
        if item.startswith(CHECK):
            whole, gaps = self._on_first(index.check)
            self._gaps, self._done = set(gaps), {*whole, *(each for each in self._done if each >= NOTES)}
            warn_of_gaps(self._reporter, self._gaps - backlog.uploads.keys(), backlog.notes, self._storage)
        elif item.startswith(NOTES):
            self._on_first(lambda: index.commit(None, backlog.notes, backlog.items))
        else:
            self._copy(index, backlog.uploads[item], backlog)

    def _copy(self, index: ArchiveIndex, upload: Upload, backlog: Backlog) -> None:
        record, start_s = upload.record, self._runtime.monotonic()
        deleting = {names.original(token.deleting or "") for _, token in self._stragglers}
        if doomed := deleting & {file.name for file in record.files}:
            raise SaveError(f"an earlier deletion of {doomed.pop()} in {self._storage.location} has not returned yet")
        prepared = self._on_first(lambda: index.prepare(record, self._base))
        if prepared is None:
            if record.milestone or any(target == record.id for _, target in backlog.notes.tags.values()):
                self._reporter.warn(
                    f"step {record.step} is tagged or a milestone, but the archive had rotated it out before, and "
                    "can't take it again. It is kept in the run's folder alone; `relume copy` copies it."
                )
            return
        present, has_base = prepared
        base = backlog.uploads.get(self._base) if self.sends_deltas and has_base and not self._stragglers else None
        everyone = self._patiently(lambda: self._sender.send(upload, present, base))
        stored = {name: size_bytes for theirs, _, _ in everyone for name, size_bytes in theirs.items()}
        moved_bytes = sum(sent_bytes for _, sent_bytes, _ in everyone)
        if any(has_met_damage for _, _, has_met_damage in everyone):  # so the tags and milestones are checked again
            self._done = {each for each in self._done if each >= NOTES}
        self._on_first(self._send_history)
        is_new = self._on_first(lambda: index.commit(record, backlog.notes, backlog.items, stored, self._base))
        self._base = max(self._base, record.id)
        if is_new or moved_bytes:
            took_s = self._runtime.monotonic() - start_s
            text = f"archived step {record.step} to {self._storage.location} ({size_text(moved_bytes)}, {took_s:.2f} s)"
            self._reporter.moved("archive", text, record, moved_bytes, commit_s=took_s, source="local")

    def _on_first(self, action: Callable[[], Any]) -> Any:
        return self._patiently(action if self._group.rank == 0 else lambda: None)[0]

    def _patiently(self, action: Callable[[], Any]) -> list[Any]:
        """Every rank's result. It may take any time, as long as this rank gets on within the timeout."""
        if not self._has_thread:
            return self._group.all_gather("archiving", action())
        token = CancelToken()
        task = Task(self._runtime, token.held()(action))
        try:
            if not task.start("relume-upload"):
                task.run()
            self._watch(task)
        finally:
            if not task.is_done:
                token.is_cancelled = True
                self._stragglers.append((task, token))
        if token.is_cancelled:
            raise SaveError(f"{self._storage.location} made no progress for {self._group.timeout_s:g} s")
        if task.error is not None:
            raise task.error if isinstance(task.error, Exception) else SaveError(f"its thread got {task.error!r}")
        return self._group.all_gather("archived", task.result)

    def _watch(self, task: Task) -> None:
        """Return once each rank's task has ended or is stuck."""
        moved_bytes, moved_s = -1, self._runtime.monotonic()
        while True:
            is_done = task.wait(_POLL_S)
            if self._sender.moved_bytes != moved_bytes:
                moved_bytes, moved_s = self._sender.moved_bytes, self._runtime.monotonic()
            is_stuck = self._runtime.monotonic() - moved_s > self._group.timeout_s
            is_over, is_abandoned = zip(
                *self._group.all_gather("archiving", [is_done or is_stuck, self._is_abandoned]), strict=True
            )
            if any(is_abandoned):
                self._is_abandoned = self._has_ended = True
                raise SaveError(_ENDED)
            if all(is_over):
                return


def describe(item: str, backlog: Backlog) -> str:
    """An item of the backlog, for a message."""
    if item in backlog.uploads:
        return f"step {backlog.uploads[item].record.step}"
    return "the latest tag or mark" if item.startswith(NOTES) else "the newest checkpoint"


def warn_of_gaps(reporter: Reporter, gaps: Collection[str], notes: Notes, storage: Storage) -> None:
    """Tell of archived checkpoints that are not whole, and that the folder can't make up for."""
    if lost := sorted(each for each in gaps if notes.mark(each) != BAD):
        reporter.warn(
            f"{storage.location} lacks files of {', '.join(lost[-3:])}, and there is no sound copy here to send "
            "again. `relume verify` shows what is there, and `relume prune --damaged` removes what is lost."
        )
