"""A short script as `__main__` of a process of its own, which may be killed. Its source is what Relume looks at."""

import json
import logging
import os
import runpy
import signal
import sys
import textwrap
import warnings
from typing import NamedTuple

import relume
from tests.support.processes import _context

_START = """
import itertools, os, random, time, numpy as np, torch, relume
torch.manual_seed(0), np.random.seed(0), random.seed(0)
ckpt = relume.Checkpointer("run", on_event=on_event, **{"every": 4, "background": False, **options})
"""


class Launch(NamedTuple):
    warnings: list
    lines: list
    events: list
    result: object

    def named(self, kind):
        return [each for each in self.events if each["event"] == kind]


def _main(folder, kill_at, options, given):
    os.chdir(folder)
    sys.path.insert(0, os.getcwd())

    def note(kind, value):
        with open("heard", "a") as file:
            print(json.dumps([kind, value]), file=file)

    def check(step):
        if step == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    handler = logging.Handler()
    handler.emit = lambda record: note("lines", record.getMessage())
    logging.getLogger("relume").addHandler(handler)
    logging.getLogger("relume").setLevel(logging.DEBUG)
    warnings.simplefilter("always")
    warnings.showwarning = lambda text, kind, *_: kind is relume.CheckpointWarning and note("warnings", str(text))
    names = {"check": check, "options": options, "on_event": lambda event: note("events", event), **given}
    found = runpy.run_path("script.py", names, "__main__")
    found["ckpt"].close()
    note("result", repr(found.get("result")))


def launch(folder, script, kill_at=None, options=None, **given):
    """The script has `ckpt` and what is `given`. It calls `check(step)` to be killed there, and may set `result`."""
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(_START + textwrap.dedent(script))
    (folder / "heard").write_text("")
    process = _context.Process(target=_main, args=(folder, kill_at, options or {}, given))
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGKILL if kill_at else 0)
    heard = [json.loads(line) for line in (folder / "heard").read_text().splitlines()]
    found = Launch(*([value for kind, value in heard if kind == name] for name in Launch._fields))
    assert "a look at the job has failed" not in found.lines
    return found
