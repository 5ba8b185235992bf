"""A block of an array as raw bits, however it lies in memory, and the devices that it may lie on."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from relume._plan.boxes import Box, Extent, boxes_of_range, slices
from relume._storage import Bytes

SMALL_BYTES = 64 << 10
"""Below this, NumPy's letting go of the interpreter costs more than the copy."""

_WORDS: dict[int, Any] = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


def word_bytes(item_bytes: int) -> int:
    """The widest machine word that an item is a whole number of."""
    return min(item_bytes & -item_bytes, 8) or 1


def in_words(box: Box, item_bytes: int) -> Box:
    """`box` counted in words: an item of several words gets an axis of its own."""
    words = item_bytes // word_bytes(item_bytes)
    return box if words == 1 else ((*box[0], 0), (*box[1], words))


def as_words(data: Bytes, item_bytes: int, shape: Extent) -> np.ndarray:
    """Bytes as machine words of that shape."""
    words: np.ndarray = data.view(_WORDS[word_bytes(item_bytes)])
    return words.reshape(shape)


class Memory:
    """Host memory. Offsets count bytes in C order, whatever the strides are."""

    __slots__ = ("_flat", "_words", "item_bytes", "shape", "size_bytes")
    device: Device | None = None
    address = 0
    """Where it starts, if it is contiguous, on the host, and that is quicker to go by than `flat`."""

    def __init__(self, shape: Extent, item_bytes: int, flat: Bytes | None, words: Any = None) -> None:
        self.shape = shape
        self.item_bytes = item_bytes
        self.size_bytes = len(flat) if flat is not None else prod(shape) * item_bytes
        self._flat = flat
        self._words = words

    @classmethod
    def of(cls, array: np.ndarray) -> Memory:
        item_bytes = array.itemsize
        if not array.nbytes:
            return cls(array.shape, item_bytes, np.empty(0, np.uint8))
        if array.flags.c_contiguous:
            return cls(array.shape, item_bytes, array.reshape(-1).view(np.uint8))
        word = word_bytes(item_bytes)
        return cls(
            array.shape,
            item_bytes,
            None,
            (array if word == item_bytes else array[..., None]).view(_WORDS[word]),
        )

    @property
    def flat(self) -> Bytes | None:
        """The bytes themselves, if they are contiguous and on the host."""
        return self._flat

    @property
    def live_bytes(self) -> int:
        """How many of its first bytes are the job's own. The rest is a copy, which the job can't change."""
        return self.size_bytes

    @property
    def words(self) -> Any:
        if self._words is None and (flat := self.flat) is not None:
            self._words = as_words(flat, self.item_bytes, in_words(((), self.shape), self.item_bytes)[1])
        return self._words

    def part(self, box: Box) -> Memory:
        if tuple(box[1]) == tuple(self.shape):
            return self
        return self._around(box[1], self.words[slices(box, [0] * len(self.shape))])

    def _around(self, shape: Extent, words: Any) -> Memory:
        flat = words.reshape(-1).view(np.uint8) if words.flags.c_contiguous else None
        return Memory(shape, self.item_bytes, flat, words)

    def _get(self, index: Any, out: np.ndarray) -> None:
        np.copyto(out, self.words[index])

    def put(self, index: Any, words: np.ndarray) -> None:
        self.words[index] = words

    def _spans(self, start: int, data: Bytes) -> list[tuple[Any, np.ndarray]]:
        """`data` cut into the boxes that it fills from `start` on."""
        word = word_bytes(self.item_bytes)
        shape = tuple(self.words.shape)
        spans = []
        done = 0
        for box in boxes_of_range(shape, start // word, (start + len(data)) // word):
            size_bytes = prod(box[1]) * word
            index = (*slices(box, [0] * len(shape)), ...)
            spans.append((index, as_words(data[done : done + size_bytes], self.item_bytes, box[1])))
            done += size_bytes
        return spans

    def read(self, start: int, out: Bytes) -> None:
        if (flat := self.flat) is not None and len(out) == self.size_bytes < SMALL_BYTES:
            out.data[:] = flat.data
        elif flat is not None:
            out[:] = flat[start : start + len(out)]
        else:
            for index, words in self._spans(start, out):
                self._get(index, words)

    def write(self, start: int, data: Bytes) -> None:
        if (flat := self.flat) is not None:
            flat[start : start + len(data)] = data
        else:
            for index, words in self._spans(start, data):
                self.put(index, words)

    def view(self, start: int, size_bytes: int, scratch: Bytes) -> Bytes:
        """That range, copied to `scratch` only if it has to be."""
        if (flat := self.flat) is not None:
            return flat[start : start + size_bytes]
        self.read(start, scratch[:size_bytes])
        return scratch[:size_bytes]


class Addressed(Memory):
    """Contiguous host memory by its address. Making a NumPy view of it takes longer than copying a few pages."""

    __slots__ = ("_keeper", "address")

    def __init__(self, shape: Extent, item_bytes: int, size_bytes: int, address: int, keeper: object) -> None:
        """The memory must be there for as long as `keeper` is."""
        self.shape = shape
        self.item_bytes = item_bytes
        self.size_bytes = size_bytes
        self.address = address
        self._keeper = keeper
        self._flat = self._words = None

    @property
    def flat(self) -> Bytes:
        if self._flat is None:
            self._flat = host_view(self._keeper, self.address, (self.size_bytes,), "|u1")
        return self._flat


def host_view(keeper: object, address: int, shape: Extent, kind: str, strides: Extent | None = None) -> Any:
    """A NumPy array over memory that lasts as long as `keeper`."""
    interface = {"shape": shape, "typestr": kind, "data": (address, False), "strides": strides, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, keeper=keeper))  # which becomes its base


# All of the address space, which can't start at 0. A slice of it is a memcpy in a third of the time that ctypes takes.
_FROM_ADDRESS_1: memoryview = host_view(None, 1, (sys.maxsize,), "|u1").data


def gather(memories: Iterable[Memory], starts: Iterable[int], out: Bytes) -> None:
    """Copy each memory, whole, to its start in `out`."""
    view = out.data
    for memory, start in zip(memories, starts, strict=True):
        size_bytes, address = memory.size_bytes, memory.address
        if address and size_bytes < SMALL_BYTES:
            view[start : start + size_bytes] = _FROM_ADDRESS_1[address - 1 : address - 1 + size_bytes]
        else:
            memory.read(0, out[start : start + size_bytes])


def scatter(memories: Iterable[Memory], starts: Iterable[int], data: Bytes) -> None:
    """The reverse of `gather`."""
    view = data.data
    for memory, start in zip(memories, starts, strict=True):
        size_bytes, address = memory.size_bytes, memory.address
        if address and size_bytes < SMALL_BYTES:
            _FROM_ADDRESS_1[address - 1 : address - 1 + size_bytes] = view[start : start + size_bytes]
        elif size_bytes < SMALL_BYTES and (flat := memory.flat) is not None:
            flat.data[:] = view[start : start + size_bytes]
        else:
            memory.write(0, data[start : start + size_bytes])


Copy = tuple[Memory, Bytes]


class DeviceBuffer(ABC):
    """Spare memory on a device. It is taken only for as long as one save needs it."""

    @abstractmethod
    def room_bytes(self) -> int:
        """How much it could take now, and still leave the job what that may need."""

    @abstractmethod
    def fill(self, memories: Sequence[Memory], starts: Sequence[int]) -> tuple[Memory, list[Memory]] | None:
        """Copy each memory to its start, and wait. Returns the whole and each copy, or None if there is no room."""

    @abstractmethod
    def free(self) -> None:
        """Give the memory back. Nothing may read what `fill` returned from now on."""


class Device(ABC):
    """An accelerator. It runs queued work late, and in order only within one stream.

    It owns the streams and the pinning that copies need. No copy waits for the job's streams: `synchronize` first.
    """

    is_thread_safe = False
    """Whether another thread may use it while the job does."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work queued so far, on every stream but those that wait for another rank's next step."""

    @abstractmethod
    def copy_out(self, words: Any, out: np.ndarray) -> None:
        """Copy some of a memory's `words` to the host, and wait for that."""

    @abstractmethod
    def copy_in(self, words: Any, data: np.ndarray) -> None:
        """Overwrite some of a memory's `words`, and wait until every stream would see that."""

    def new_buffer(self) -> DeviceBuffer | None:
        """None where it can't copy beside the job's work."""
        return None

    def can_queue(self, memory: Memory) -> bool:
        """Whether `queue_copies` takes it."""
        return False

    def queue_copies(self, copies: Sequence[Copy]) -> Callable[[], None]:
        """Start copies to the host, in order. The result waits for them."""
        raise NotImplementedError

    def finish_copies(self) -> None:  # noqa: B027
        """Wait for whatever `queue_copies` has started, even in a call that was interrupted."""

    def pin(self, buffer: Bytes) -> str | None:
        """Let copies reach `buffer` at the link's speed, until `unpin`. Returns why that failed, if it did."""
        return None

    def unpin(self, buffer: Bytes) -> None:  # noqa: B027
        """Call once every device has finished its copies. Until then, a pinned buffer is never freed."""


device_finders: list[Callable[[], Iterable[Device]]] = []
"""Each lists the devices that this process has used through one library."""


def devices_of(memories: Iterable[Memory]) -> set[Device]:
    """The devices that any of them lie on."""
    return {memory.device for memory in memories if memory.device is not None}


def finish_device_work(memories: Iterable[Memory] = ()) -> None:
    """Wait for the devices of `memories`, and for all others in use: they may be copying to or from the host."""
    in_use = {device for find in device_finders for device in find()}
    for device in in_use | devices_of(memories):
        device.synchronize()


class Comparison(Memory):
    """A stand-in for some memory, which only notes whether a write would have changed that."""

    __slots__ = ("_differs", "_memory")

    def __init__(self, memory: Memory, differs: list[bool] | None = None) -> None:
        super().__init__(memory.shape, memory.item_bytes, None, memory.words)
        self._memory = memory
        self._differs = [] if differs is None else differs

    @property
    def differs(self) -> bool:
        return bool(self._differs)

    def part(self, box: Box) -> Memory:
        return Comparison(self._memory.part(box), self._differs)

    def put(self, index: Any, words: np.ndarray) -> None:
        present = np.empty_like(words)
        self._memory._get(index, present)
        if not np.array_equal(present, words):
            self._differs.append(True)
