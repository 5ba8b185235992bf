"""Where a program that runs other programs, such as the drill, can watch and steer every Checkpointer."""

from __future__ import annotations

from typing import Any

from relume._storage import Storage, open_storages


class Hooks:
    """The calls that each Checkpointer makes to an observer. These do nothing; put a subclass in `installed`."""

    follows_clock = True
    """Whether time alone may make the job save or leave."""

    def __init__(self, job: Any, arguments: dict[str, Any]) -> None:
        """Called before anything is opened. It may change the Checkpointer's `arguments`."""

    @staticmethod
    def open_storages(location: Any, timeout_s: float = 600.0) -> list[Storage]:
        """The run that is to be read for `location`."""
        return open_storages(location, timeout_s)

    @staticmethod
    def on_plain_call(name: str) -> None:
        """One of `relume.torch`'s two functions has been called."""

    def on_resume(self, step: int | None) -> None:
        """A resume has ended; with None, it has started afresh."""

    def on_loop(self, total: int | None) -> None:
        """A loop over `steps(total)` begins."""

    def on_step(self, step: Any, is_last: bool = False) -> None:
        """`step` or `save` has been called."""

    def should_save(self, step: int) -> bool:
        return False

    def on_save(self, step: int) -> None:
        """A save is under way, or has ended."""


installed: type[Hooks] = Hooks
