"""How one thread wakes another."""

import threading
from contextlib import suppress


class Bell:
    """A signal that wakes one waiter, now or at its next wait. Rings that nobody has heard yet count as one.

    A queue won't do: in Python 3.10 and 3.11, `SimpleQueue.get` waits for ever if its time runs out between two of
    its tries, as it can during a signal's handler.
    """

    def __init__(self) -> None:
        self._silence = threading.Lock()
        self._silence.acquire()

    def ring(self) -> None:
        with suppress(RuntimeError):  # it has rung already
            self._silence.release()

    def wait(self, timeout_s: float | None) -> bool:
        """False if the time ran out first."""
        return self._silence.acquire(timeout=-1 if timeout_s is None else timeout_s)
