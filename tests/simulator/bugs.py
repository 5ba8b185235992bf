"""Bugs to plant in the real engine, each with the cases that must catch it and the verdict expected."""

from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from relume._engine.archive.sender import Sender, Sent
from relume._engine.archive.uploader import Uploader
from relume._engine.catalog import keeper
from relume._engine.catalog.catalog import Catalog
from relume._engine.catalog.chains import Chains
from relume._engine.job.loop import Loop
from relume._engine.job.pending import PendingSaves
from relume._engine.repair import encode
from relume._engine.restore import run_reader
from relume._engine.run import housekeeping, resuming, run
from relume._engine.save.staged import Gate
from relume._engine.save.writer import CheckpointWriter
from relume._engine.tasks import Task
from relume._format import names
from relume._format.container import DataFile
from relume._format.notes import Notes
from relume._group import Group
from relume._policy import retention
from relume._redundancy import stripes
from relume._storage import Folder, Writer
from relume.errors import SaveError, _FullError
from tests.simulator.campaigns import every_operation, forget_worlds
from tests.simulator.system import SimulatedSystem


class Bug(NamedTuple):
    owner: Any
    name: str
    wrong: Any  # takes the real function, and then its arguments
    cases: Any
    verdicts: tuple

    @contextmanager
    def planted(self):
        real = getattr(self.owner, self.name)

        def wrong(*arguments, **keywords):
            return self.wrong(real, *arguments, **keywords)

        forget_worlds()
        try:
            with mock.patch.object(self.owner, self.name, property(wrong) if type(real) is property else wrong):
                yield
        finally:
            forget_worlds()


def _every(scenario, way):
    return lambda: reversed(list(every_operation(scenario, [way])))


def _seeded(campaign):
    return lambda: (f"{campaign}:bug-{number}" for number in range(1500))


def _nothing(real, *arguments, **keywords):
    return None


def _finish_unsynced(real, writer):
    with mock.patch.object(writer._system, "sync_file", lambda descriptor: None):
        real(writer)


def _record_before_data(real, writer, record, *rest):
    folder = writer._folder
    mine = [
        file.name for file in record.ranks[writer._topology.group.rank] if names.checkpoint_of(file.name) == record.id
    ]
    paths = [f"{folder.location}/{name}" for name in mine]
    for path in paths:
        folder._system.rename(path, f"{path}.00000000.tmp")
    real(writer, record, *rest)
    for path in paths:
        folder._system.rename(f"{path}.00000000.tmp", path)
    folder.sync(names.folder(record.id))


def _prune_before_commit(real, self, *rest):
    catalog = self.housekeeper.catalog
    doomed = sorted(catalog.records)[: max(0, len(catalog.records) + 1 - self.options.keep)]
    keeper.remove(self.topology, catalog, self.housekeeper._token, doomed)
    return real(self, *rest)


def _record_on_one_node(real, writer, *rest):
    if writer._topology.group.rank == 0:
        real(writer, *rest)


def _parity_of_one_cell(real, scheme, cells, outs):
    for out in outs:
        out[:] = cells[0]


def _same_attempt_again(real, attempt, sequence, token):
    return real(1, sequence, token)


def _receive_late(real, group, peer, out):
    return lambda: real(group, peer, out)()


def _keep_error_quiet(real, group, purpose, value=None):
    return real(group, "done" if purpose == "failed" else purpose, value)


def _place_by_rank(real, nodes, width):
    return real(tuple(map(str, range(len(nodes)))), width)


def _sweep_everything(real, catalog, listing, horizon=None):
    return [*real(catalog, listing, horizon), *(name for name in listing if name.endswith(".txt"))]


def _wait_like_join(real, task, *rest):
    """`Thread.join`, once interrupted, reports a running thread as finished."""
    try:
        return real(task, *rest)
    except KeyboardInterrupt:
        task.is_done, task._thread = True, SimpleNamespace(join=lambda: None)
        raise


def _trace_by_listed_records(real, topology):
    catalog = real(topology)
    if not catalog.records and not catalog.note_names:
        catalog.unreadable, catalog.notes = {}, Notes()
    return catalog


def _best_once_tried(real, pending, metrics):
    tried = pending._open.get("the new best")
    return real(pending, metrics) and (tried is None or metrics["loss"] <= tried.metrics["loss"])


def _no_room_no_deletion(real, *arguments, **keywords):
    try:
        real(*arguments, **keywords)
    except _FullError as error:
        raise SaveError(str(error)) from None


def _metrics_stick(real, loop, step, *, is_final):
    loop.metrics = metrics = real(loop, step, is_final=is_final)
    return dict(metrics)


def _step_leaves_no_trace(real, loop, step, *, is_final):
    ended, metrics = loop.ended, real(loop, step, is_final=is_final)
    loop.ended = ended
    return metrics


_LOST = ("needless refusal", "too old", "silent fresh start")
_BROKEN = ("broken checkpoint",)
BUGS = {
    "no file sync": Bug(Writer, "finish", _finish_unsynced, _every("prune", "cut"), _LOST),
    "no folder sync": Bug(Folder, "sync", _nothing, _every("prune", "cut"), _LOST),
    "the record before the data": Bug(
        CheckpointWriter, "_commit", _record_before_data, _every("first", "kill"), _BROKEN
    ),
    "pruning before the commit": Bug(
        run.Run, "save", _prune_before_commit, _every("prune", "kill"), ("rotated too soon",)
    ),
    "a skipped checksum": Bug(
        DataFile,
        "is_sound",
        lambda real, file, block, data, index: len(data) == file.span(block)[1],
        _seeded("flip"),
        ("wrong restore",),
    ),
    "a damaged run taken for a new one": Bug(
        Catalog, "has_trace", lambda real, catalog: bool(catalog.records), _seeded("history"), ("silent fresh start",)
    ),
    "the record on one node only": Bug(CheckpointWriter, "_commit", _record_on_one_node, _seeded("losses"), _LOST),
    "no repair after a lost node": Bug(housekeeping, "rebuild", _nothing, _seeded("losses"), _LOST),
    "wrong parity": Bug(stripes, "compute_parity", _parity_of_one_cell, _seeded("losses"), _LOST),
    "partners on one node": Bug(encode, "group_slots", _place_by_rank, _seeded("losses"), _LOST),
    "a record archived without its files": Bug(
        Sender, "send", lambda real, *arguments: Sent({}, 0), _every("archive", "kill"), _BROKEN
    ),
    "rotation that ignores what deltas build on": Bug(
        Chains, "needed", lambda real, chains, files: lambda name: False, _every("deltas", "kill"), _BROKEN
    ),
    "an attempt number used again": Bug(
        names, "checkpoint_id", _same_attempt_again, _seeded("history"), ("wrong order",)
    ),
    "sending before receiving": Bug(Group, "start_receive", _receive_late, _seeded("losses"), ("hang",)),
    "an error that the peers never hear of": Bug(
        Group, "all_gather", _keep_error_quiet, _every("shared", "full"), ("split outcome", "hang")
    ),
    "rotation that ignores tags": Bug(
        retention, "special", lambda real, *arguments: set(), _seeded("history"), ("tag lost",)
    ),
    "leftovers never removed": Bug(
        keeper, "collect_garbage", lambda real, *arguments: keeper.Collected(), _seeded("history"), ("unbounded disk",)
    ),
    "a sweep that takes the user's files": Bug(
        keeper, "leftovers", _sweep_everything, _seeded("losses"), ("foreign file deleted",)
    ),
    "a buffer reused after an interrupted wait": Bug(
        Task, "wait", _wait_like_join, _every("background", "ctrl-c"), ("wrong checkpoint",)
    ),
    "data with no record taken for leftovers": Bug(
        run_reader, "scan", _trace_by_listed_records, _seeded("folders"), ("silent fresh start",)
    ),
    "a failed best that hides the next": Bug(
        PendingSaves, "is_best", _best_once_tried, _every("best", "error"), ("best lost",)
    ),
    "a failed milestone forgotten": Bug(
        PendingSaves, "owes_milestone", lambda real, pending: False, _every("best", "error"), ("milestone lost",)
    ),
    "a close that ignores what the archive lacks": Bug(
        Uploader, "check", _nothing, _every("archive", "full"), ("not archived",)
    ),
    "a prune that trusts its lock": Bug(keeper, "find_horizon", _nothing, _every("background", "prune"), _BROKEN),
    "a writer that never looks at the claims": Bug(
        keeper, "check_claim", _nothing, _every("background", "rival"), ("wrong order",)
    ),
    "a rollback forgotten": Bug(
        resuming, "abandoned", lambda real, *arguments: (), _every("rollback", "ctrl-c"), ("wrong branch",)
    ),
    "a deletion that needs room": Bug(keeper, "write_notes", _no_room_no_deletion, _seeded("full"), ("no room made",)),
    "a file recycled while it has another name": Bug(
        SimulatedSystem, "is_sole_user", lambda real, *arguments: True, _every("ram", "error"), ("changed file",)
    ),
    "a job let go before its live arrays are read": Bug(
        Gate, "wait", _nothing, _every("staging", "kill"), ("wrong checkpoint",)
    ),
    "metrics that stick": Bug(Loop, "end_step", _metrics_stick, _seeded("loop"), ("wrong label",)),
    "steps() that repeats what step() ended": Bug(
        Loop, "end_step", _step_leaves_no_trace, _seeded("loop"), ("repeated step",)
    ),
}
