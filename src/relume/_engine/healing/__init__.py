"""Getting over faults that kill no process: the guard for NaNs and spikes, and the watchdog for hangs.

The guard has all ranks review their values before every save, so no checkpoint is made after a fault. What to do about
one is a pure function of the strikes so far, and the way back is a plain restore.

The watchdog is a thread on each rank. It talks to rank 0 over plain sockets, because a collective can't tell which rank
is missing. A helper process, the sentinel, ends a rank whose threads can't run at all.
"""
