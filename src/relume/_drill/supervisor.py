"""Runs one command, and ends all that it started when it exits or when standard input closes.

This is a process of its own, so that it also cleans up after a drill that was itself killed. It is
run as a script, with nothing but the standard library.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36


def _parents() -> dict[int, int]:
    if sys.platform != "linux":
        with subprocess.Popen(["ps", "-A", "-o", "pid=", "-o", "ppid="], stdout=subprocess.PIPE) as lister:
            rows = [line.split() for line in lister.communicate()[0].splitlines()]
        return {int(pid): int(parent) for pid, parent in rows if int(pid) != lister.pid}
    parents = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parents[int(name)] = int(file.read().rpartition(b")")[2].split()[1])
    return parents


def _kill_descendants() -> None:
    children: dict[int, list[int]] = {}
    for pid, parent in _parents().items():
        children.setdefault(parent, []).append(pid)
    family = children.pop(os.getpid(), [])
    for pid in family:  # launchers first, so that none restarts its ranks
        family += children.pop(pid, [])
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def _kill_when_input_closes() -> None:
    os.read(0, 1)
    _kill_descendants()


def main(words: list[str]) -> int:
    """Run the command `words`. Returns its exit code as a shell would, once no descendant is left."""
    if sys.platform == "linux":  # orphans become our children, even those that left their session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *arguments: _kill_descendants())
    try:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"cannot start {words[0]}: {error.strerror}", flush=True)
        return 127
    threading.Thread(target=_kill_when_input_closes, daemon=True).start()
    while (ended := os.wait())[0] != process.pid:
        pass
    code = process.returncode = os.waitstatus_to_exitcode(ended[1])
    with suppress(ChildProcessError):
        while True:
            _kill_descendants()
            os.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))
