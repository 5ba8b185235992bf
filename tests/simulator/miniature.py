"""The engine at a small scale, so that a few kilobytes span blocks, cells, rounds and shared files."""

import gc
import logging
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

from greenlet import getcurrent

from relume import CheckpointWarning
from relume._engine.events import logger
from relume._engine.job.job import Job
from relume._state import variables
from tests.simulator import values
from tests.support.sizes import scaled

_SIZES = {
    "block_bytes": values.BLOCK_BYTES,
    "max_cell_bytes": 768,
    "shareable_from_bytes": 2048,
    "split_from_bytes": 512,
    "recycled_from_bytes": 300,
    "page_bytes": 64,
    "round_requests": 12,
    "recheck_every": 4,
    "recheck_chain_bytes": 2 * values.BLOCK_BYTES,
    "max_deltas": 3,
}


@contextmanager
def miniature():
    with ExitStack() as stack, scaled(**_SIZES), warnings.catch_warnings():
        warnings.simplefilter("always", CheckpointWarning)
        warnings.showwarning = _tell_process
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # The variables in the program's frames are the simulator's own, and noting them would take half of the time.
        stack.enter_context(mock.patch.object(variables, "read", dict))
        # All simulated threads have one id, so the Checkpointer of a killed job would seem to be dropped by a live one.
        stack.enter_context(mock.patch.object(Job, "drop", lambda job: None))
        stack.callback(gc.enable)  # ranks that take turns can leave it off
        yield


def _tell_process(warning, category, *place):
    if category is CheckpointWarning:
        getcurrent().process.warnings.append(str(warning))
