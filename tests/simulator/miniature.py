"""The engine at a small scale, so that a few kilobytes span blocks, cells, rounds and shared files."""

import gc
import importlib
import logging
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from greenlet import getcurrent

from tests.simulator import scheduler, values

_SIZES = {
    "BLOCK_BYTES": values.BLOCK_BYTES,
    "MAX_CELL_BYTES": 768,
    "SHAREABLE_FROM_BYTES": 2048,
    "_SPLIT_FROM_BYTES": 512,
    "_SCRATCH_BYTES": 1024 + 8192,
    "_ROUND_REQUESTS": 12,
    "_BATCH_BYTES": 4096,
    "RECHECK_EVERY": 4,
    "_RESERVE_BYTES": 16,
}
_THREADING = SimpleNamespace(
    Lock=scheduler.Lock, current_thread=getcurrent, main_thread=lambda: getcurrent().process.threads[0]
)
_WARNINGS = SimpleNamespace(warn=lambda text, *arguments, **keywords: getcurrent().process.warnings.append(text))


@contextmanager
def miniature():
    # First the import: a module loaded later would keep the small sizes for good.
    importlib.import_module("relume.checkpointer")
    importlib.import_module("tests.simulator.commands")
    from relume._engine import events
    from relume._engine.session import session
    from relume._state import generators

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("relume._") and ".torch" not in name:
                for constant in _SIZES.keys() & vars(module).keys():
                    stack.enter_context(mock.patch.object(module, constant, _SIZES[constant]))
        stack.enter_context(mock.patch.object(generators, "_globals", lambda wanted=(): ()))
        stack.enter_context(mock.patch.object(session, "atexit", _NoExit))
        stack.enter_context(mock.patch.object(session, "_open", _NoneOpen()))
        stack.enter_context(mock.patch.object(events, "threading", _THREADING))
        stack.enter_context(mock.patch.object(events, "warnings", _WARNINGS))
        stack.callback(events.logger.setLevel, events.logger.level)
        events.logger.setLevel(logging.CRITICAL)
        stack.callback(gc.enable)  # ranks that take turns can leave it off
        yield


class _NoneOpen(dict):
    """Each simulated process has one Checkpointer, and must not find another's here."""

    def __setitem__(self, key, session):
        pass


class _NoExit:
    register = unregister = staticmethod(lambda action: None)
