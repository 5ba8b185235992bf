"""Checkpoints as a reader sees them: lazily, in one process, with nothing written."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any

from relume._engine import hooks
from relume._engine.catalog.history import Choice, History
from relume._engine.cluster.topology import local_topology
from relume._engine.events import warn
from relume._engine.journal import pages
from relume._engine.restore.follower import Follower
from relume._engine.restore.loader import decode, malformed_as_damage, restore
from relume._engine.restore.matching import RestoreRequest
from relume._engine.restore.reader import CheckpointReader
from relume._engine.restore.run_reader import RunReader
from relume._engine.runtime import Runtime, without_collection
from relume._format.record import Record
from relume._group.job import job_rank
from relume._policy import amounts
from relume._state.nodes import RESERVED
from relume._state.reducers import Reduce, Reducers
from relume._state.surgery import Surgery
from relume._state.tracked import check_trackable
from relume._state.tree import describe, unfolded
from relume._storage import Folder, open_storage
from relume.errors import CheckpointError, UnrecoverableError, _DamageError


class Checkpoint:
    """One committed checkpoint, from `relume.open`, `relume.checkpoints`, `relume.follow` or `Checkpointer.restored`.

        checkpoint = relume.open("runs/gpt", tag="best")
        checkpoint.load_into(model=model)
        print(checkpoint.step, checkpoint.metrics, checkpoint["stats"])

    Every byte that it gives has passed its checksum.
    """

    __module__ = "relume"

    def __init__(
        self,
        run_reader: Callable[[], RunReader],
        record: Record,
        tag: str | None,
        reduce: Reduce | None,
        surgery: Surgery | None = None,
    ) -> None:
        """Not for users: the functions above make these."""
        self._run_reader = run_reader
        self._record = record
        self._tag = tag
        self._rules = Reducers(reduce)
        self._surgery = surgery or Surgery()
        self._reader: CheckpointReader | None = None
        self._trees: dict[str, Any] | None = None

    @classmethod
    def _restored_from(cls, source: RunReader, record: Record, reduce: Reduce | None) -> Checkpoint:
        storages, archive = list(source.topology.storages.values()), source.archive
        run_reader = cache(lambda: RunReader(local_topology(Runtime(), storages), archive))
        return cls(run_reader, record, _tag_of(source.history, record), reduce)

    @property
    def step(self) -> int:
        """The number of steps that had been done."""
        return self._record.step

    @property
    def metrics(self) -> dict[str, Any]:
        """What rank 0 gave to `report()` or `save()` in that step."""
        return dict(self._record.metrics)

    @property
    def info(self) -> dict[str, Any]:
        """What the job that saved it was: versions, ranks, threads, device and flags, with the script's `info=`."""
        return copy.deepcopy(self._record.info)

    @property
    def tag(self) -> str | None:
        """The tag that names this checkpoint now, if any."""
        return self._tag

    @contextmanager
    def _open(self) -> Iterator[CheckpointReader]:
        run_reader = self._run_reader()
        topology = run_reader.topology
        with topology.runtime.working(), topology.group.collective(CheckpointError, f"reading step {self.step}"):
            try:
                self._reader = self._reader or run_reader.read(self._record)
                with malformed_as_damage(), without_collection():
                    yield self._reader
            except _DamageError as error:
                run_reader.check_kept(self._record)
                raise UnrecoverableError(
                    f"step {self.step} in {topology.location} can't be read: {error}. If the run is spread over "
                    'nodes, open its archive, or all their folders with "{node}".'
                ) from error

    def _merged(self) -> dict[str, Any]:
        if self._trees is None:
            with self._open() as reader:
                self._trees = reader.merged(RESERVED, None, rules=self._rules)
        return self._trees

    def __getitem__(self, name: str) -> Any:
        """That object's saved state with shards joined, as NumPy arrays or tensors, whichever was saved."""
        if name not in self:
            raise KeyError(f"{name!r} is not in this checkpoint, which has {', '.join(map(repr, self))}")
        trees = self._merged()
        with self._open() as reader:
            return decode(reader, trees, name, self._rules)

    def __contains__(self, name: object) -> bool:
        return name in self._merged()

    def __iter__(self) -> Iterator[str]:
        """The tracked names."""
        return iter(sorted(self._merged()))

    def describe(self) -> dict[str, Any]:
        """What `[name]` would give for each name, with `{"shape": ..., "dtype": ...}` in place of each array.

            rows, width = checkpoint.describe()["model"]["embedding.weight"]["shape"]

        No array is read.
        """
        trees = self._merged()
        with self._open():
            return {name: describe(tree) for name, tree in sorted(unfolded(trees).items())}

    def load_into(self, **objects: Any) -> None:
        """Restore just these objects, in place.

            checkpoint.load_into(model=model)

        The names are those given to `track()`. All else is left alone, the global generators too.
        Where the saved ranks had a generator each, a rank of a job gets its own, or else keeps the one that it has.
        """
        for name, value in objects.items():
            check_trackable(name, value)
        request = RestoreRequest(objects, self._rules, self._surgery, is_training=False, ignores_others=True)
        request.call, request.lone_rank = "relume.open(..., ", job_rank()
        with self._open() as reader:
            restore(reader, request)

    def __repr__(self) -> str:
        tag = f", tag={self.tag!r}" if self.tag else ""
        return f"Checkpoint(step={self.step}{tag}, metrics={self.metrics})"


def _tag_of(history: History, record: Record) -> str | None:
    tags = history.tags_of(record.id)
    return record.tag if record.tag in tags else next(iter(tags), None)


def _run_reader(location: str | os.PathLike[str]) -> RunReader:
    return RunReader(local_topology(Runtime(), hooks.installed.open_storages(location)))


def open(
    location: str | os.PathLike[str],
    *,
    step: int | None = None,
    tag: str | None = None,
    reduce: Reduce | None = None,
    skip: Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    grow: Iterable[str] = (),
) -> Checkpoint:
    """A run's newest checkpoint, or the one with that `step` or `tag`.

        relume.open("runs/gpt").load_into(model=model)

    `location` is a folder, a pattern with "{node}", or a URL. The other options are as in
    `Checkpointer.resume`; `skip`, `rename` and `grow` apply to `load_into`.
    """
    choice, surgery, run_reader = Choice.of(step, tag), Surgery.of(skip, rename, grow), _run_reader(location)
    history = run_reader.history
    if not history.has_trace:
        raise UnrecoverableError(f"{run_reader.topology.location} holds no checkpoint. Check the path.")
    record = history.find(choice)
    for text in history.warnings(choice, record):
        warn(text)
    is_tagged = choice.tag in history.tags_of(record.id)
    return Checkpoint(
        lambda: run_reader, record, choice.tag if is_tagged else _tag_of(history, record), reduce, surgery
    )


def checkpoints(location: str | os.PathLike[str]) -> list[Checkpoint]:
    """A run's committed checkpoints, oldest first.

        losses = {each.step: each.metrics.get("loss") for each in relume.checkpoints("runs/gpt")}

    `location` is as in `relume.open`. The list is empty if there is no such run.
    """
    run_reader = _run_reader(location)
    history = run_reader.history
    lost = [f"checkpoint {each} is lost, and is not listed: {why}" for each, why in history.unreadable.items()]
    for text in (*history.doubts, *lost[-3:]):
        warn(text)
    records = (each for each in history.records.values() if not each.base)
    return [_checkpoint_of(run_reader, each) for each in records]


def follow(location: str | os.PathLike[str], *, timeout: str | float | timedelta | None = None) -> Iterator[Checkpoint]:
    """Each newer checkpoint of a run as it is committed, beginning with the newest that it has.

        for checkpoint in relume.follow("runs/gpt", timeout="1h"):
            checkpoint.load_into(model=model)
            evaluate(model, checkpoint.step)

    `location` is as in `relume.open`, and need not exist yet. A slow reader skips to the newest. Each checkpoint stays
    readable until the next is asked for. The loop ends once none has come for `timeout`.
    """
    is_number = isinstance(timeout, (int, float)) and not isinstance(timeout, bool) and timeout in (0, math.inf)
    timeout_s = math.inf if timeout is None else timeout if is_number else amounts.seconds(timeout, "timeout")
    return _following(Follower(partial(hooks.installed.open_storages, _anchored(location))), timeout_s)


def _anchored(location: Any) -> Any:
    storage = open_storage(location)
    return storage.location if isinstance(storage, Folder) else location  # which a later chdir does not move


def _following(follower: Follower, timeout_s: Any) -> Iterator[Checkpoint]:
    while found := follower.next(timeout_s):
        yield _checkpoint_of(*found)


def _checkpoint_of(run_reader: RunReader, record: Record) -> Checkpoint:
    return Checkpoint(lambda: run_reader, record, _tag_of(run_reader.history, record), None)


def history(location: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The metrics of a run, as one row for each step, with no repeats and none that a rollback has abandoned.

        losses = [row["loss"] for row in relume.history("runs/gpt")]

    `location` is as in `relume.open`. The list is empty if there is no such run.
    """
    return pages.history(hooks.installed.open_storages(location))
