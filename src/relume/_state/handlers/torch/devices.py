"""Accelerators: their memory, their generators, and staging through pinned memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from relume._plan.boxes import Extent
from relume._state.memory import Copy, Device, Memory, device_finders, word_bytes
from relume._storage import Bytes

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_KINDS = ("cuda", "xpu", "mps")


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
        return DeviceMemory(shape, self.item_bytes, words)

    def _get(self, index: Any, out: np.ndarray) -> None:
        self.device.copy_out(self.words[index], out)

    def put(self, index: Any, words: np.ndarray) -> None:
        self.device.copy_in(self.words[index], words)


class TorchDevice(Device):
    """Any device of torch's. Copies run on the calling thread's stream."""

    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._backend = _module(where.type)

    def synchronize(self) -> None:
        if self._where.type == "mps":
            self._backend.synchronize()
        else:
            self._backend.synchronize(self._where)

    def copy_out(self, words: Any, out: np.ndarray) -> None:
        _host(out).copy_(words)

    def copy_in(self, words: Any, data: np.ndarray) -> None:
        # A tensor made in inference mode takes writes only in that mode.
        with torch.inference_mode(words.is_inference()):
            words.copy_(_host(data))
        if not words.is_contiguous():  # torch has only waited for the upload, not for the kernel that spreads it
            self.synchronize()

    def snapshot(self, memories: Sequence[Memory]) -> list[Memory]:
        copies = [torch.empty_like(each.words, memory_format=torch.contiguous_format) for each in memories]
        for copy, memory in zip(copies, memories, strict=True):
            copy.copy_(memory.words)
        self.synchronize()
        return [memory._around(memory.shape, copy) for copy, memory in zip(copies, memories, strict=True)]


class CudaDevice(TorchDevice):
    """A GPU, which can also copy to pinned memory on a stream of its own, beside the job's kernels."""

    @cached_property
    def _stream(self) -> Any:
        return self._backend.Stream(self._where)

    def can_queue(self, memory: Memory) -> bool:
        # A strided tensor would be made contiguous on the device first, all at once.
        return bool(memory.words.is_contiguous())

    def queue_copies(self, copies: Sequence[Copy], buffer: Bytes) -> Callable[[], None]:
        cuda = self._backend
        if not _is_pinned(buffer):
            with cuda.device(self._where):
                portable = 1  # pinned for every GPU
                cuda.check_error(int(cuda.cudart().cudaHostRegister(buffer.ctypes.data, len(buffer), portable)))
        sources = [memory.words.view(-1).view(torch.uint8) for memory, _ in copies]
        job_stream = cuda.current_stream(self._where)
        with cuda.device(self._where):
            try:  # not `with cuda.stream()`, whose entry an interrupt could cut short, leaving the job on our stream
                cuda.set_stream(self._stream)
                for source, (_, out) in zip(sources, copies, strict=True):
                    torch.from_numpy(out).copy_(source, non_blocking=True)
                cuda.set_stream(job_stream)
            except BaseException:
                cuda.set_stream(job_stream)
                raise
        event = self._stream.record_event(cuda.Event(blocking=True))

        def wait() -> None:
            event.synchronize()
            sources.clear()  # until here, they kept their memory from being reused

        return wait

    def finish_copies(self) -> None:
        self._stream.synchronize()

    def unpin(self, buffer: Bytes) -> None:
        if _is_pinned(buffer):
            with self._backend.device(self._where):
                self._backend.cudart().cudaHostUnregister(buffer.ctypes.data)


def _is_pinned(buffer: Bytes) -> bool:
    # The driver is asked, since an interrupt could come between its call and a note of ours.
    return torch.from_numpy(buffer).is_pinned()


@cache
def _device(where: torch.device) -> Device:
    return CudaDevice(where) if where.type == "cuda" else TorchDevice(where)


def _is_awake(kind: str) -> bool:
    return bool(getattr(_module(kind), "is_initialized", lambda: kind == "mps")())


def _backend(kind: str) -> Any:
    backend = _module(kind) if kind in _KINDS else None
    return backend if backend is not None and backend.is_available() else None


def _in_use() -> Iterator[Device]:
    for kind in _KINDS:
        backend = _backend(kind) if _is_awake(kind) else None
        if backend is not None and kind == "cuda":
            yield from (_device(torch.device(kind, at)) for at in range(backend.device_count()) if _has_context(at))
        elif backend is not None:
            yield _device(available(kind))


device_finders.append(_in_use)


def is_capturing() -> bool:
    """Whether this thread's kernels are going into a CUDA graph."""
    return _is_awake("cuda") and bool(_module("cuda").is_current_stream_capturing())


def available(kind: str) -> torch.device:
    """This process's device of that kind, or the CPU if it has none. Never another rank's."""
    backend = _backend(kind)
    if backend is None:
        return torch.device("cpu")
    return torch.device(kind, backend.current_device() if hasattr(backend, "current_device") else 0)


class _DeviceGenerator:
    """A device's default generator, with the methods of a `torch.Generator`."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend, self.device = backend, device

    def get_state(self) -> Any:
        return self._backend.get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        self._backend.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        self.set_state(torch.Generator(self.device).manual_seed(seed).get_state())


def _has_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def generators(wanted: Collection[str]) -> dict[str, Any]:
    """The generators of the devices in use, and of those `wanted`, without waking any other device.

    The current one is named by its kind alone, so that a rank may come back on another GPU.
    """
    found: dict[str, Any] = {}
    for kind in _KINDS:
        backend = _backend(kind) if _is_awake(kind) or kind in wanted else None
        if backend is None:
            continue
        current = available(kind)
        found[kind] = _DeviceGenerator(backend, current)
        for index in range(backend.device_count() if kind == "cuda" else 0):
            name = f"cuda:{index}"
            if index != current.index and (name in wanted or _has_context(index)):
                found[name] = _DeviceGenerator(backend, torch.device(name))
    return found
