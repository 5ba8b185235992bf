"""Accelerators: their memory, and the copies from it to spare or pinned memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch

from relume._plan.boxes import Extent
from relume._state.handlers.torch import cuda_runtime
from relume._state.handlers.torch.transfers import Transfers
from relume._state.memory import Copy, Device, DeviceBuffer, Memory, device_finders, word_bytes
from relume._storage import Bytes

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_T = TypeVar("_T")
_pinned: dict[int, Bytes] = {}
"""By address. If one were freed, the driver would go on copying to its pages, whatever came to lie there."""
_kinds_met: set[str] = set()
"""The kinds of device that a tracked tensor has lain on."""


def _host(words: np.ndarray) -> torch.Tensor:
    signed = words if words.itemsize == 1 else words.view(f"i{words.itemsize}")
    return torch.from_numpy(signed if signed.flags.writeable else signed.copy())


def _module(kind: str) -> Any:
    return getattr(torch, kind, None)


class DeviceMemory(Memory):
    """Memory that only torch can copy. It moves a block at a time, so no whole second copy is made."""

    __slots__ = ("device",)
    device: Device

    def __init__(self, shape: Extent, item_bytes: int, words: torch.Tensor) -> None:
        super().__init__(shape, item_bytes, None, words)
        self.device = _device(words.device)

    @classmethod
    def of_tensor(cls, tensor: torch.Tensor) -> DeviceMemory:
        item_bytes = tensor.element_size()
        plain = torch.view_as_real(tensor.detach()) if item_bytes > 8 else tensor.detach()
        return cls(tuple(tensor.shape), item_bytes, plain.view(_WORDS[word_bytes(item_bytes)]))

    def _around(self, shape: Extent, words: Any) -> Memory:
        return type(self)(shape, self.item_bytes, words)

    def _get(self, index: Any, out: np.ndarray) -> None:
        self.device.copy_out(self.words[index], out)

    def put(self, index: Any, words: np.ndarray) -> None:
        self.device.copy_in(self.words[index], words)


class TorchDevice(Device):
    """Any device of torch's. Copies run on the calling thread's stream."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.backend = _module(where.type)
        self._turn = threading.RLock()

    def call(self, action: Callable[[], _T]) -> _T:
        """Every call to the device goes through this. MPS aborts the process if two threads meet in it."""
        with self._turn:
            return action()

    def synchronize(self) -> None:
        self.call(partial(self.backend.synchronize, *([] if self.where.type in ("mps", "hpu") else [self.where])))

    def copy_out(self, words: Any, out: np.ndarray) -> None:
        self.call(lambda: _host(out).copy_(words))

    def copy_in(self, words: Any, data: np.ndarray) -> None:
        # A tensor made in inference mode takes writes only in that mode.
        with torch.inference_mode(words.is_inference()):
            self.call(lambda: words.copy_(_host(data)))
        if not words.is_contiguous():  # torch has only waited for the upload, not for the kernel that spreads it
            self.synchronize()


class CudaDevice(TorchDevice):
    """A GPU, which can also copy to pinned memory on a stream of its own, beside the job's kernels."""

    is_thread_safe = True

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._transfers = Transfers(self.backend, where)

    @cached_property
    def stream(self) -> Any:
        return self.call(partial(cuda_runtime.new_stream, self.backend, self.where))

    def call(self, action: Callable[[], _T]) -> _T:
        """A new thread's device is GPU 0, and the job's thread may be capturing a graph."""
        with self.backend.device(self.where), cuda_runtime.beside_captures():
            return action()

    def synchronize(self) -> None:
        if not self._transfers.wait_for_the_rest():
            super().synchronize()
        elif "stream" in vars(self):
            self.finish_copies()

    def can_queue(self, memory: Memory) -> bool:
        # A strided tensor would be made contiguous on the device first, all at once.
        return bool(memory.words.is_contiguous())

    def aside(self, action: Callable[[], _T]) -> _T:
        """Run `action` with Relume's stream as the current one."""
        cuda = self.backend

        def run() -> _T:
            job_stream = cuda.current_stream(self.where)
            try:  # not `with cuda.stream()`, whose entry an interrupt could cut short, leaving the job on our stream
                cuda.set_stream(self.stream)
                result = action()
                cuda.set_stream(job_stream)
            except BaseException:
                cuda.set_stream(job_stream)
                raise
            return result

        return self.call(run)

    def queue_copies(self, copies: Sequence[Copy]) -> Callable[[], None]:
        # Not `view(-1)`, which keeps the stride of a single element, whatever that is.
        sources = [memory.words.as_strided([memory.words.numel()], [1]).view(torch.uint8) for memory, _ in copies]

        def queue() -> Any:
            for source, (_, out) in zip(sources, copies, strict=True):
                torch.from_numpy(out).copy_(source, non_blocking=True)
            return self.stream.record_event(self.backend.Event(blocking=True))

        event = self.aside(queue)

        def wait() -> None:
            self.call(event.synchronize)
            sources.clear()  # until here, they kept their memory from being reused

        return wait

    def finish_copies(self) -> None:
        self.call(self.stream.synchronize)

    def new_buffer(self) -> DeviceBuffer:
        return _CudaBuffer(self)

    def pin(self, buffer: Bytes) -> str | None:
        return self.call(partial(self._pin, buffer))

    def _pin(self, buffer: Bytes) -> str | None:
        cuda = self.backend
        if _is_pinned(buffer):
            return None
        _pinned[buffer.ctypes.data] = buffer
        try:
            portable = 1  # pinned for every GPU
            cuda.check_error(int(cuda.cudart().cudaHostRegister(buffer.ctypes.data, len(buffer), portable)))
        except RuntimeError as error:
            with suppress(RuntimeError):  # CUDA repeats the error at the next kernel, which must not be the job's
                torch.zeros(1, device=self.where)
            return str(error)
        return None if _is_pinned(buffer) else "the driver does not report it as pinned"

    def unpin(self, buffer: Bytes) -> None:
        self.call(lambda: _is_pinned(buffer) and self.backend.cudart().cudaHostUnregister(buffer.ctypes.data))
        _pinned.pop(buffer.ctypes.data, None)


class _CudaCopy(DeviceMemory):
    """A part of a `_CudaBuffer`. It is read while the job runs, so never on the job's stream."""

    __slots__ = ()
    device: CudaDevice

    @property
    def live_bytes(self) -> int:
        return 0

    def _get(self, index: Any, out: np.ndarray) -> None:
        self.device.aside(lambda: self.device.copy_out(self.words[index], out))


class _CudaBuffer(DeviceBuffer):
    """Spare memory from the pool of Relume's stream, which takes none of the blocks that torch has cached for the job.

    Between saves it is back in that pool, which torch empties before it would run out of memory.
    """

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._whole: Any = None
        self._layout: list[Any] = []
        self._copies: list[Memory] = []
        self._reserved_bytes = self._own_bytes = self._most_own_bytes = self._job_peak_bytes = 0

    def _measure(self) -> None:
        """Tell the job's memory from ours, which torch counts together, and may free at any time."""
        cuda, where = self._device.backend, self._device.where
        reserved_bytes = cuda.memory_reserved(where)
        if reserved_bytes != self._reserved_bytes:  # listing the segments is slow
            ours = where.index, self._device.stream.cuda_stream
            with suppress(RuntimeError):  # the allocator cudaMallocAsync has no list
                segments = cuda.memory_snapshot()
                self._own_bytes = sum(
                    each["total_size"] for each in segments if (each["device"], each["stream"]) == ours
                )
        self._reserved_bytes = reserved_bytes
        self._most_own_bytes = max(self._most_own_bytes, self._own_bytes)
        peak_bytes = cuda.max_memory_reserved(where) - self._most_own_bytes
        self._job_peak_bytes = max(self._job_peak_bytes, peak_bytes, reserved_bytes - self._own_bytes)

    def room_bytes(self) -> int:
        """What torch could have of the device, less the most that the job has needed, less a tenth of the device."""
        self._measure()
        free_bytes, total_bytes = self._device.backend.mem_get_info(self._device.where)
        return int(free_bytes + self._reserved_bytes - self._job_peak_bytes - total_bytes // 10)

    def _take(self, size_bytes: int) -> bool:
        if self._whole is None or len(self._whole) != size_bytes:
            self.free()
            self._whole, self._layout = None, []
        try:
            if self._whole is None:
                self._whole = torch.empty(size_bytes, dtype=torch.uint8, device=self._device.where)
            else:  # which keeps the views of it
                self._whole.untyped_storage().resize_(size_bytes)
        except torch.OutOfMemoryError:
            return False
        self._measure()
        return True

    def fill(self, memories: Sequence[Memory], starts: Sequence[int]) -> tuple[Memory, list[Memory]] | None:
        device, size_bytes = self._device, starts[-1] + memories[-1].size_bytes
        if not device.aside(lambda: self._take(size_bytes)):
            return None
        layout = [(start, each.shape, each.item_bytes) for start, each in zip(starts, memories, strict=True)]
        if layout != self._layout:
            self._layout = []
            self._copies = [self._view(start, memory) for start, memory in zip(starts, memories, strict=True)]
            self._layout = layout
        # Only a call with one dtype and no strides becomes a few kernels. As integers, all bits stay as they are.
        batches: dict[Any, tuple[list[Any], list[Any]]] = {}
        for copy, memory in zip(self._copies, memories, strict=True):
            words = memory.words
            targets, sources = batches.setdefault((words.dtype, words.is_contiguous()), ([], []))
            targets.append(copy.words)
            sources.append(words)
        with torch.inference_mode():
            for batch in batches.values():
                device.aside(partial(torch._foreach_copy_, *batch))
        device.finish_copies()
        return _CudaCopy((size_bytes,), 1, self._whole), self._copies

    def _view(self, start: int, like: Memory) -> Memory:
        words = self._whole[start : start + like.size_bytes].view(like.words.dtype).view(like.words.shape)
        return _CudaCopy(like.shape, like.item_bytes, words)

    def free(self) -> None:
        if self._whole is not None:
            self._device.finish_copies()
            self._whole.untyped_storage().resize_(0)


def _is_pinned(buffer: Bytes) -> bool:
    # The driver is asked, since an interrupt could come between its call and a note of ours.
    return torch.from_numpy(buffer).is_pinned()


@cache
def _device(where: torch.device) -> Device:
    _kinds_met.add(where.type)
    return CudaDevice(where) if where.type == "cuda" else TorchDevice(where)


def kinds() -> list[str]:
    """The kinds of accelerator that torch may have. A plug-in, such as that for "npu", gives its own the last name."""
    return list(dict.fromkeys(["cuda", "xpu", "mps", "hpu", "mtia", torch._C._get_privateuse1_backend_name()]))


def is_awake(kind: str) -> bool:
    """Whether this process has used a device of that kind. MPS can't be asked without waking it."""
    return bool(getattr(_module(kind), "is_initialized", lambda: kind in _kinds_met)())


def backend_of(kind: str) -> Any:
    """torch's module for that kind of device, or None if this machine has none."""
    backend = _module(kind) if kind in kinds() else None
    return backend if backend is not None and backend.is_available() else None


def used(kind: str) -> list[torch.device]:
    """The devices of that kind that this process has used. Only CUDA tells which; of any other, it is the current."""
    if (backend := backend_of(kind) if is_awake(kind) else None) is None:
        return []
    if kind != "cuda":
        return [current(kind)]
    return [torch.device(kind, index) for index in range(backend.device_count()) if has_context(index)]


def _in_use() -> Iterator[Device]:
    return (_device(where) for kind in kinds() for where in used(kind))


device_finders.append(_in_use)


def is_capturing() -> bool:
    """Whether this thread's kernels are going into a CUDA graph."""
    return is_awake("cuda") and bool(_module("cuda").is_current_stream_capturing())


def current(kind: str) -> torch.device:
    """It stays the first until `set_device` is called, wherever the job's tensors are."""
    return torch.device(kind, getattr(_module(kind), "current_device", int)())


def available(kind: str) -> torch.device:
    """This process's device of that kind, or the CPU if it has none. Never another rank's."""
    if backend_of(kind) is None:
        return torch.device("cpu")
    return found[0] if len(found := used(kind)) == 1 else current(kind)


def has_context(index: int) -> bool:
    """Whether this process has used that GPU."""
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]
