"""The engine at a small scale, so that a few kilobytes span blocks, cells, rounds and shared files."""

import gc
import logging
import warnings
from contextlib import ExitStack, contextmanager

from greenlet import getcurrent

from relume import CheckpointWarning
from relume._engine.events import logger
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
}


@contextmanager
def miniature():
    with ExitStack() as stack, scaled(**_SIZES), warnings.catch_warnings():
        warnings.simplefilter("always", CheckpointWarning)
        warnings.showwarning = _tell_process
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        stack.callback(gc.enable)  # ranks that take turns can leave it off
        yield


def _tell_process(warning, category, *place):
    if category is CheckpointWarning:
        getcurrent().process.warnings.append(str(warning))
