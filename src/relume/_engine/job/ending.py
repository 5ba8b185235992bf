"""What a job does for its run once no save is left to make."""

from __future__ import annotations

import math

from relume._engine import events, frames
from relume._engine.healing.watchdog import NoWatchdog
from relume._engine.job.loop import Loop
from relume._engine.ledger import PEER_LOST
from relume._engine.run.run import Run
from relume._engine.run.saver import Saver
from relume._group.job import tells_of_lost_peer
from relume.errors import CheckpointError, Preempted


def finish_run(run: Run, loop: Loop, is_collective: bool, patience_s: float) -> None:
    """Log the end, and give the archive what it is owed, for at most `patience_s`."""
    run.reporter.log("end", reason=loop.reason)
    if is_collective or run.group.size == 1:
        run.refresh()
    loop.report()
    if uploader := run.uploader:
        is_thorough = is_collective and patience_s == math.inf
        uploader.finish(run.housekeeper.catalog, patience_s, checks=is_thorough)
        if is_thorough:
            uploader.release_base()
            run.rotate()  # what the copy held on to
            run.finish_archive()  # what that has mended
        uploader.check()


def note_failure(saver: Saver, loop: Loop, watchdog: NoWatchdog, error: BaseException) -> None:
    """Log the error that ends the job, and whether it is this rank's own."""
    run, control = saver.run, saver.control
    log, step = run.reporter.log, None if loop.ended is None else loop.ended + 1
    has_lost_peer = isinstance(error, CheckpointError) and (control.has_lost_peer or run.group.has_lost_peer)
    if isinstance(error, (KeyboardInterrupt, Preempted)):
        log("end", reason=loop.reason)
    elif has_lost_peer or (tells_of_lost_peer(error) and frames.is_from_compiled_code(error)):
        log("failure", step=step, cause=PEER_LOST)
        watchdog.await_news()
    else:
        log("failure", step=step, cause=events.cause_of(error)[:120], ranks=[control.rank], nodes=[run.options.node])
