"""A program that ends its parent, a rank, if none of that rank's threads can run any more.

A thread that is stuck with the GIL stops the watchdog's thread too. faulthandler's own timer would see to that,
but it also goes off when a suspended job wakes up. This program counts only the time for which the rank has run.

Its arguments are the rank's process id, the signal on which that prints its stacks, and the sockets to its peers.
Each line of its input is a sign of life, and gives the seconds of silence to allow from then on.
It runs with no site packages, and imports nothing of Relume.
"""

from __future__ import annotations

import math
import os
import select
import signal
import sys
import time
from contextlib import suppress

_TICK_S = 0.2
_REPORT_S = 4.0  # for the peers to name this rank, before its death breaks their collectives


def _is_stopped(process: int) -> bool:
    with suppress(OSError), open(f"/proc/{process}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    return False


def main(rank: int, stack_signal: int, *sockets: int) -> None:
    """Watch until the rank has gone."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    peers = select.poll()
    for descriptor in sockets:
        peers.register(descriptor, getattr(select, "POLLRDHUP", 0))
    limit_s, silent_s, running_s, has_told = math.inf, 0.0, 0.0, False
    while os.getppid() == rank:
        start_s = time.monotonic()
        if select.select([0], [], [], _TICK_S)[0]:
            if not (lines := os.read(0, 1 << 16).split()):
                return
            limit_s, silent_s, running_s, has_told = float(lines[-1]), 0.0, 0.0, False
            continue
        passed_s = min(time.monotonic() - start_s, 2 * _TICK_S)
        silent_s += passed_s
        running_s += 0 if _is_stopped(rank) else passed_s
        if running_s > limit_s and not has_told:
            has_told = True
            with suppress(OSError):
                os.write(2, f"relume: process {rank} has held the GIL for {limit_s:g} s. Its stacks:\n".encode())
            os.kill(rank, stack_signal)
        # A frozen rank would not heed its launcher's SIGTERM, once its peers have given up on it.
        elif running_s > limit_s + _REPORT_S or (silent_s > limit_s and peers.poll(0)):
            os.kill(rank, signal.SIGKILL)
            return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
