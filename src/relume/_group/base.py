"""Collectives over JSON values, and one outcome for all ranks.

Every collective starts with an all-gather of one small frame that names its purpose. So ranks that
are in different calls find out at once, and a rank that has failed tells the others by sending its
error as its next frame, whichever collective they are in.
"""

from __future__ import annotations

import copy
import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from relume import errors
from relume._text import without_secrets
from relume.errors import CheckpointError, _DamageError

Bytes: TypeAlias = "np.ndarray[tuple[int, ...], np.dtype[np.uint8]]"
Wait: TypeAlias = Callable[[], object]

_FRAME_BYTES = 100
_HEAD = struct.Struct("<16sI")
_INLINE_BYTES = _FRAME_BYTES - _HEAD.size
_PADDED_BYTES = 64 << 10
_FAILED = "failed"


_KINDS: dict[str, type[CheckpointError]] = {
    kind.__name__: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, CheckpointError)
}
_encode = json.JSONEncoder(separators=(",", ":")).encode


def frame_of(purpose: str, payload: bytes) -> bytes:
    """What a rank first sends in a collective."""
    return (_HEAD.pack(purpose.encode(), len(payload)) + payload[:_INLINE_BYTES]).ljust(_FRAME_BYTES)


class Group(ABC):
    """One ordered channel among the ranks, for one thread at a time."""

    rank: int
    size: int
    timeout_s: float = 600.0
    allows_threads = True
    broken: str | None = None
    """Why nothing more can be sent."""
    has_lost_peer = False
    is_waiting = False
    """Whether a thread is inside the transport, where it may be waiting for peers."""

    @abstractmethod
    def split(self) -> Group:
        """Another channel among the same ranks. Collective."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the channel, without waiting for peers."""

    def before_shutdown(self, action: Callable[[], None]) -> None:  # noqa: B027
        """Run `action` before the transport is torn down under us, where that can happen."""

    @abstractmethod
    def _gather(self, mine: Bytes, everyone: Bytes) -> Wait:
        """Start an all-gather of equal parts."""

    @abstractmethod
    def _all_to_all(self, sent: Bytes, sent_sizes: list[int], received: Bytes, sizes: list[int]) -> Wait: ...

    @abstractmethod
    def _send(self, peer: int, data: Bytes) -> Wait: ...

    @abstractmethod
    def _receive(self, peer: int, out: Bytes) -> Wait: ...

    def _link(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        """Use the transport. After any failure there, nobody knows what the peers have seen."""
        if self.broken:
            raise CheckpointError(self.broken)
        try:
            self.is_waiting = True
            return operation(*arguments)
        except Exception as error:
            cause, self.has_lost_peer = str(error).partition("\n")[0][:300], True
            self.broken = (
                f"rank {self.rank} lost contact with a peer, which died or was silent for "
                f"{self.timeout_s:g} s ({cause}). Restart the job; if the peer was only slow, raise timeout=."
            )
            raise CheckpointError(self.broken) from error
        except BaseException:
            self.broken = f"rank {self.rank} was interrupted while talking to its peers. Restart the job."
            raise
        finally:
            self.is_waiting = False

    def send(self, peer: int, data: Bytes) -> None:
        self._link(self._link(self._send, peer, data))

    def start_receive(self, peer: int, out: Bytes) -> Wait:
        wait = self._link(self._receive, peer, out)
        return lambda: self._link(wait)

    def all_gather(self, purpose: str, value: Any = None) -> list[Any]:
        """Every rank's value, in rank order. It takes one exchange if all are short, and else two or three."""
        return self.start_all_gather(purpose, value)()

    def start_all_gather(self, purpose: str, value: Any) -> Callable[[], list[Any]]:
        """Start `all_gather`. Call the result before any other use of this channel."""
        payload = _encode(value).encode()
        frame = frame_of(purpose, payload)
        frames = np.empty(self.size * _FRAME_BYTES, np.uint8)
        wait = self._link(self._gather, np.frombuffer(bytearray(frame), np.uint8), frames)

        def finish() -> list[Any]:
            self._link(wait)
            data = frames.tobytes()
            if len(payload) <= _INLINE_BYTES and purpose != _FAILED and data == frame * self.size:
                return [json.loads(payload)] * self.size  # as in most votes, which then cost no time for each peer
            starts = range(0, len(data), _FRAME_BYTES)
            purposes, sizes = zip(*(_HEAD.unpack_from(data, start) for start in starts), strict=True)
            if max(sizes) <= _INLINE_BYTES:
                parts = [data[at + _HEAD.size : at + _HEAD.size + n] for at, n in zip(starts, sizes, strict=True)]
            else:
                parts = self._gather_unequal(payload, list(sizes))
            self._compare([name.rstrip(b"\0").decode() for name in purposes], parts)
            return list(json.loads(b"[" + b",".join(parts) + b"]"))

        return finish

    def _gather_unequal(self, payload: bytes, sizes: list[int]) -> list[bytes]:
        """Padding every value to the largest would multiply a large one by the ranks. So even them out first."""
        ends, width = list(accumulate(sizes)), max(sizes)
        starts = [0, *ends[:-1]]
        if width * self.size <= max(2 * ends[-1], _PADDED_BYTES):
            starts = list(range(0, width * self.size, width))
            mine = np.frombuffer(bytearray(payload.ljust(width)), np.uint8)
        else:  # rank n gets the nth part of all the values joined
            width = -(-ends[-1] // self.size)
            cuts = np.arange(self.size + 1) * width
            sent_sizes = np.diff(np.clip(cuts, starts[self.rank], ends[self.rank])).tolist()
            received_sizes = np.diff(np.clip([0, *ends], cuts[self.rank], cuts[self.rank + 1])).tolist()
            sent, mine = np.frombuffer(bytearray(payload), np.uint8), np.zeros(width, np.uint8)
            self._link(self._link(self._all_to_all, sent, sent_sizes, mine[: sum(received_sizes)], received_sizes))
        everyone = np.empty(self.size * width, np.uint8)
        self._link(self._link(self._gather, mine, everyone))
        return [everyone[start : start + each].tobytes() for start, each in zip(starts, sizes, strict=True)]

    def _compare(self, purposes: list[str], parts: list[bytes]) -> None:
        if _FAILED in purposes:
            failures = {rank: json.loads(parts[rank]) for rank, name in enumerate(purposes) if name == _FAILED}
            raise _joint_error(failures, self.size)
        for rank, name in enumerate(purposes):
            if name != purposes[0]:
                self.broken = (
                    f"the ranks are in different calls: rank 0 is in '{purposes[0]}', rank {rank} in '{name}'. "
                    "Every rank must make the same Checkpointer calls in the same order."
                )
                raise CheckpointError(self.broken)

    def all_to_all(self, purpose: str, values: dict[int, Any]) -> dict[int, Any]:
        """Give each rank named in `values` its value, and get those meant for this one, by sender."""
        parts = {rank: _encode(value).encode() for rank, value in values.items()}
        sent = np.frombuffer(bytearray().join(parts[rank] for rank in sorted(parts)), np.uint8)
        if not any(self.all_gather(purpose, bool(parts))):
            return {}
        received, sizes = self._exchange(sent, [len(parts.get(rank, b"")) for rank in range(self.size)], None)
        ends = list(accumulate(sizes))
        return {
            rank: json.loads(received[end - size_bytes : end].tobytes())
            for rank, (size_bytes, end) in enumerate(zip(sizes, ends, strict=True))
            if size_bytes
        }

    def exchange(
        self, purpose: str, items: np.ndarray, counts: list[int], arriving: list[int] | None = None
    ) -> tuple[np.ndarray, list[int]]:
        """Give each rank in turn so many of `items`. Returns those that arrive, and how many from each rank."""
        self.all_gather(purpose)
        return self._exchange(items, counts, arriving)

    def _exchange(
        self, items: np.ndarray, counts: list[int], arriving: list[int] | None
    ) -> tuple[np.ndarray, list[int]]:
        if arriving is None:
            arriving = self._exchange(np.array(counts, np.int64), [1] * self.size, [1] * self.size)[0].tolist()
        received = np.empty(sum(arriving), items.dtype)
        sent_sizes, sizes = ([count * items.itemsize for count in each] for each in (counts, arriving))
        self._link(self._link(self._all_to_all, items.view(np.uint8), sent_sizes, received.view(np.uint8), sizes))
        return received, arriving

    def require_equal(self, call: str, arguments: dict[str, Any]) -> None:
        """Raise on all ranks unless all are in `call` with equal `arguments`."""
        everyone = self.all_gather(call, arguments)
        for rank, theirs in enumerate(everyone):
            for name, value in theirs.items():
                if value != everyone[0].get(name):
                    raise _agreed(
                        CheckpointError(
                            f"the ranks disagree on {name} in {call}: rank 0 has "
                            f"{everyone[0].get(name)!r}, rank {rank} has {value!r}"
                        )
                    )

    @contextmanager
    def collective(self, kind: type[CheckpointError], doing: str, *, vote: bool = True) -> Iterator[None]:
        """Run the body so that an error on any rank is raised on all. Foreign errors become `kind`.

        With `vote=False` the body must end in a collective.
        """
        try:
            yield
            if vote:
                self.all_gather("done")
        except Exception as error:
            ours = error
            if not isinstance(error, CheckpointError):
                ours = kind(f"{doing} failed: {type(error).__name__}: {without_secrets(str(error), is_foreign=True)}")
            elif self.broken and not isinstance(error, kind):
                ours = kind(f"{doing} failed: {error}")
            if self.size > 1 and not self.broken and not getattr(error, "_is_agreed", False):
                try:
                    self.all_gather(_FAILED, [type(ours).__name__, str(ours)[:8000]])
                except CheckpointError as joint:
                    if not self.broken:
                        raise joint from error
            if ours is error:
                raise
            raise ours from error
        except BaseException:
            if self.size > 1:
                self.broken = self.broken or f"rank {self.rank} was interrupted while {doing}. Restart the job."
            raise


def _agreed(error: CheckpointError) -> CheckpointError:
    error._is_agreed = True  # type: ignore[attr-defined]
    return error


def _joint_error(failures: dict[int, Sequence[str]], size: int) -> CheckpointError:
    # Damage lets the ranks fall back, so any other error must outrank it.
    first = min(failures, key=lambda rank: (failures[rank][0] == _DamageError.__name__, rank))
    kind, message = failures[first]
    alike = [rank for rank, failure in failures.items() if failure[1] == message]
    if len(alike) < size:
        others = [f"rank {rank}" for rank in failures if rank != first]
        also = f" (also failed: {', '.join(others[:8])}{', …' if len(others) > 8 else ''})" if others else ""
        message = f"rank {first}: {message}{also}"
    return _agreed(_KINDS.get(kind, CheckpointError)(message))


class Solo(Group):
    """A process on its own."""

    rank = 0
    size = 1

    def split(self) -> Group:
        return copy.copy(self)

    def close(self) -> None:
        """There is nothing to let go of."""

    def start_all_gather(self, purpose: str, value: Any) -> Callable[[], list[Any]]:
        return lambda: [value]

    def all_to_all(self, purpose: str, values: dict[int, Any]) -> dict[int, Any]:
        return values

    def _no_peers(self, *arguments: Any, **keywords: Any) -> Wait:
        raise CheckpointError("a lone process has no peers")

    _gather = _all_to_all = _send = _receive = _no_peers
