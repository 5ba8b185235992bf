"""The engine at a small scale, so that a few kilobytes span blocks, cells, rounds and shared files."""

import gc
import importlib
import logging
import sys
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

from relume import CheckpointWarning

_SIZES = {
    "BLOCK_BYTES": 1024,
    "MOST_CELL_BYTES": 768,
    "SHAREABLE_FROM_BYTES": 2048,
    "_SPLIT_FROM_BYTES": 512,
    "_SCRATCH_BYTES": 1024 + 8192,
    "_ROUND_REQUESTS": 12,
    "_BATCH_BYTES": 4096,
    "RECHECK_EVERY": 4,
    "_RESERVE_BYTES": 16,
}


@contextmanager
def miniature():
    # First the import: a module loaded later would keep the small sizes for good.
    importlib.import_module("relume.checkpointer")
    from relume._engine import messages, session
    from relume._state import generators

    with ExitStack() as stack, warnings.catch_warnings():
        for name, module in list(sys.modules.items()):
            if name.startswith("relume._") and ".torch" not in name:
                for constant in _SIZES.keys() & vars(module).keys():
                    stack.enter_context(mock.patch.object(module, constant, _SIZES[constant]))
        stack.enter_context(mock.patch.object(generators, "_global_generators", lambda wanted=(): {}))
        stack.enter_context(mock.patch.object(session, "atexit", _NoExit))
        stack.enter_context(mock.patch.object(session, "_open", {}))
        warnings.simplefilter("ignore", CheckpointWarning)
        stack.callback(messages.logger.setLevel, messages.logger.level)
        messages.logger.setLevel(logging.CRITICAL)
        stack.callback(gc.enable)  # ranks that take turns can leave it off
        yield


class _NoExit:
    register = unregister = staticmethod(lambda action: None)
