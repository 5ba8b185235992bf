"""Simulated GPUs. Work runs only while somebody waits, in order within a stream and in a seeded order between them.

They take the place of `torch.cuda` under Relume's own `CudaDevice`, so all of its code runs. A tensor "on" one is
a host tensor that reports that device. Its `copy_` is queued as CUDA would queue it, and so is whatever a test
passes to `launch`. Any other operation runs at once, as if on an idle stream of its own.
"""

import collections
import contextlib
import random
import threading

import torch

from relume._state.handlers.torch import devices

_RAW = torch._C.TensorBase


class Stream:
    """A queue of work."""

    def __init__(self, gpus, index):
        self.index, self.waiting, self.queued_count = index, collections.deque(), 0
        self._gpus = gpus
        gpus.streams.append(self)

    def put(self, work):
        with self._gpus.lock:
            self.waiting.append(work)
            self.queued_count += 1

    def record_event(self, event):
        event.stream, event.count = self, self.queued_count
        return event

    def synchronize(self):
        self.record_event(Event(self._gpus)).synchronize()


class Event:
    """A place in a stream."""

    def __init__(self, gpus):
        self._gpus = gpus

    def synchronize(self):
        self._gpus.run_until(lambda: self.stream.queued_count - len(self.stream.waiting) >= self.count)


class Gpus:
    """Two GPUs, with the part of `torch.cuda` that Relume uses."""

    def __init__(self, monkeypatch, seed):
        self.lock = threading.RLock()
        self.streams = []
        self.pinned = {}
        self._random = random.Random(seed)
        self._defaults = [Stream(self, index) for index in range(self.device_count())]
        self._local = threading.local()
        self._storages = {}
        self._graph = None
        self._downloads = 0
        self.total_bytes = 1 << 30
        self.job_bytes = self.job_peak_bytes = 0  # what the test says that the job holds, and has held
        self.refuses_pinning = False
        self.pageable_bytes = 0  # that have moved to or from memory that was not pinned
        self.most_queued_bytes = 0  # of downloads at one time
        self._queued_bytes = 0
        self._spares = []
        self._install(monkeypatch)

    # For tests

    def place(self, value, index=0):
        """Move a tensor, or a module's, to a GPU."""
        for each in [*value.parameters(), *value.buffers()] if isinstance(value, torch.nn.Module) else [value]:
            self._storages[each.untyped_storage()._cdata] = each.untyped_storage(), torch.device("cuda", index)
        return value

    def launch(self, kernel, *tensors, stream=None):
        """Queue `kernel` for each half of each tensor. Like a raw kernel, it bumps no version."""
        for tensor in tensors:
            for half in tensor.data.chunk(2):
                if self._graph is not None:
                    self._graph.append((kernel, half))
                else:
                    (stream or self.current_stream(tensor.device)).put(lambda half=half: kernel(half))

    def capture(self, function):
        """As a CUDA graph: the result queues the same kernels again, and runs none of the function's Python."""
        self._graph = graph = []
        function()
        self._graph = None
        return lambda: [self.launch(kernel, half) for kernel, half in graph]

    def run_until(self, is_done):
        with self.lock:
            while not is_done():
                stream = self._random.choice([each for each in self.streams if each.waiting])
                stream.waiting[0]()
                stream.waiting.popleft()

    @property
    def spare_bytes(self):
        """What Relume holds on the GPUs."""
        return sum(each.nbytes() for each in self._spares)

    def is_idle(self):
        return not any(each.waiting for each in self.streams)

    def drain(self):
        self.run_until(self.is_idle)

    # As torch.cuda

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return 2

    def current_device(self):
        return 0

    def device(self, where):
        return contextlib.nullcontext()

    def Stream(self, where="cuda:0"):
        return Stream(self, torch.device(where).index)

    def Event(self, blocking):
        return Event(self)

    def current_stream(self, where):
        return vars(self._local).get(str(where.index), self._defaults[where.index])

    def set_stream(self, stream):
        setattr(self._local, str(stream.index), stream)

    def synchronize(self, where):
        self.run_until(lambda: not any(each.waiting for each in self.streams if each.index == where.index))

    def is_current_stream_capturing(self):
        return self._graph is not None

    def get_rng_state(self, where):
        return torch.zeros(16, dtype=torch.uint8)

    def set_rng_state(self, state, where):
        pass

    def memory_reserved(self, where):
        return self.job_bytes + self.spare_bytes

    def max_memory_reserved(self, where):
        return max(self.job_peak_bytes, self.memory_reserved(where))

    def mem_get_info(self, where):
        return self.total_bytes - self.memory_reserved(where), self.total_bytes

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size_bytes, flags):
        assert address not in self.pinned
        if self.refuses_pinning:
            return 1
        self.pinned[address] = size_bytes
        return 0

    def cudaHostUnregister(self, address):
        assert not self._downloads, "a buffer was unpinned while copies into it were queued"
        del self.pinned[address]

    def check_error(self, status):
        if status:
            raise RuntimeError("invalid argument")

    # As torch's tensors

    def _where(self, tensor):
        if _RAW.layout.__get__(tensor) is not torch.strided or not self._storages:
            return _RAW.device.__get__(tensor)
        return self._storages.get(tensor.untyped_storage()._cdata, (None, _RAW.device.__get__(tensor)))[1]

    def _is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - address < size for address, size in self.pinned.items())

    def _copy(self, target, source, non_blocking=False):
        if target.is_cpu and source.is_cpu:
            return _RAW.copy_(target, source)
        stream = self.current_stream(source.device if target.is_cpu else target.device)
        if (host := target if target.is_cpu else source).is_cpu and not self._is_pinned(host):
            self.pageable_bytes += host.nbytes
        if source.is_cpu:
            source = source.clone()
            if not target.is_contiguous():  # the upload to a temporary is waited for, the kernel after it is not
                stream.synchronize()
                non_blocking = True
        elif target.is_cpu:
            non_blocking = non_blocking and self._is_pinned(target)
        else:
            non_blocking = True

        def work():
            _RAW.copy_(target.data, source.data)
            self._downloads -= target.is_cpu
            self._queued_bytes -= target.is_cpu * target.nbytes

        with self.lock:
            self._downloads += target.is_cpu
            self._queued_bytes += target.is_cpu * target.nbytes
            self.most_queued_bytes = max(self.most_queued_bytes, self._queued_bytes)
            stream.put(work)
        if not non_blocking:
            stream.synchronize()
        return target

    def _to(self, tensor, *arguments, **options):
        if not arguments or not isinstance(arguments[0], (str, torch.device)):
            return _RAW.to(tensor, *arguments, **options)
        if torch.device(arguments[0]) == tensor.device:
            return tensor
        return torch.empty_like(tensor, device=arguments[0]).copy_(tensor)

    def _factory(self, real):
        def create(*arguments, device=None, **options):
            if device is None and real.__name__.endswith("_like"):
                device = arguments[0].device
            if device is None or torch.device(device).type != "cuda":
                return real(*arguments, device=device, **options)
            return self.place(real(*arguments, **options), torch.device(device).index or 0)

        return create

    def _empty(self, real):
        create = self._factory(real)

        def empty(*arguments, **options):
            made = create(*arguments, **options)
            if not made.is_cpu and made.dtype is torch.uint8:
                self._spares.append(made.untyped_storage())
            return made

        return empty

    def _install(self, monkeypatch):
        monkeypatch.setattr(torch, "empty", self._empty(torch.empty))
        monkeypatch.setattr(torch, "_foreach_copy_", lambda targets, sources: list(map(self._copy, targets, sources)))
        for name, value in {
            "device": property(self._where),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "is_pinned": lambda tensor: self._is_pinned(tensor),
            "to": lambda *arguments, **options: self._to(*arguments, **options),
            "clone": lambda tensor: _RAW.copy_(torch.empty_like(tensor), tensor),
            "copy_": lambda *arguments, **options: self._copy(*arguments, **options),
        }.items():
            monkeypatch.setattr(torch.Tensor, name, value)
        for name in ("zeros", "ones", "as_tensor", "empty_permuted", "empty_like", "zeros_like"):
            monkeypatch.setattr(torch, name, self._factory(getattr(torch, name)))
        monkeypatch.setattr(devices, "_module", {"cuda": self}.get)
        monkeypatch.setattr(devices, "has_context", lambda index: True)
        monkeypatch.setattr(devices, "_device", devices.cache(devices._device.__wrapped__))
