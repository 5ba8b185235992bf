"""Simulated GPUs. Work runs only while somebody waits, in order within a stream and in a seeded order between them.

They take the place of `torch.cuda` under Relume's own `CudaDevice`, so all of its code runs. A tensor "on" one is
a host tensor that reports that device. Its `copy_` is queued as CUDA would queue it, and so is whatever a test
passes to `launch`. Any other operation runs at once, as if on an idle stream of its own.

They also have contexts, each thread's device and last error, generators, torch's pool of streams and its caching
allocator, the rules of a capture, and NCCL's open receives. Beside them are an "mps" and a plug-in's device.
"""

import collections
import contextlib
import json
import random
import threading

import torch

from relume._state.handlers.torch import cuda_runtime, devices

_RAW = torch._C.TensorBase
_GLOBAL, _RELAXED = 0, 2


class Stream:
    """A queue of work."""

    def __init__(self, gpus, index):
        self.index, self.waiting, self.queued_count = index, collections.deque(), 0
        self.cuda_stream = len(gpus.streams) + 1
        self.is_blocked = False  # by a receive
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

    def query(self):
        if self.waiting and not self.is_blocked:
            self.waiting.popleft()()
        return not self.waiting


class Event:
    """A place in a stream."""

    def __init__(self, gpus):
        self._gpus = gpus

    def synchronize(self):
        self._gpus.check_call("synchronize")
        self._gpus.run_until(lambda: self.stream.queued_count - len(self.stream.waiting) >= self.count)


class Thread(threading.local):
    """What CUDA and torch keep for each thread."""

    def __init__(self):
        self.device, self.streams, self.mode, self.last_error = 0, {}, _GLOBAL, None


class Backend:
    """torch's module for another kind of device. Like that for MPS, it can't tell whether it is in use."""

    def __init__(self):
        self.generator, self.calls = torch.Generator(), []

    def is_available(self):
        self.calls.append("is_available")
        return True

    def device_count(self):
        return 1

    def synchronize(self, *where):
        self.calls.append("synchronize")

    def get_rng_state(self, where):
        return self.generator.get_state()

    def set_rng_state(self, state, where):
        self.generator.set_state(state)


class Gpus:
    """Two GPUs, with the part of `torch.cuda` that Relume uses."""

    def __init__(self, monkeypatch, seed):
        self.lock = threading.RLock()
        self.streams = []
        self.pinned = {}
        self._random = random.Random(seed)
        self._defaults = [Stream(self, index) for index in range(self.device_count())]
        self._thread = Thread()
        self._pools = collections.defaultdict(collections.deque)
        self.contexts = set()
        self.generators = [torch.Generator().manual_seed(0) for _ in self._defaults]
        self.others = {"mps": Backend(), "privateuseone": Backend()}
        self.side_calls = []  # of those that a capture forbids, the ones from other threads than the main one
        self._is_spoilt = False
        self._receives = []
        self._storages = {}
        self._graph = None
        self._downloads = 0
        self.total_bytes = 1 << 30
        self.job_bytes = self.job_peak_bytes = 0  # what the test says that the job holds, and has held
        self.refuses_pinning = False
        self.pageable_bytes = 0  # that have moved to or from memory that was not pinned
        self.most_queued_bytes = 0  # of downloads at one time
        self._queued_bytes = 0
        self._segments = []  # what Relume has had of torch's allocator
        self._peak_bytes = 0
        self.Stream = lambda where="cuda:0", priority=0: self._pooled_stream(torch.device(where).index, priority)
        self.Stream.priority_range = lambda: (0, -1)
        self._install(monkeypatch)

    # For tests

    def place(self, value, index=0, kind="cuda"):
        """Move a tensor, or a module's, to a GPU."""
        for each in [*value.parameters(), *value.buffers()] if isinstance(value, torch.nn.Module) else [value]:
            self._storages[each.untyped_storage()._cdata] = each.untyped_storage(), torch.device(kind, index)
        self.contexts |= {index} if kind == "cuda" else set()
        return value

    def launch(self, kernel, *tensors, stream=None):
        """Queue `kernel` for each half of each tensor. Like a raw kernel, it bumps no version."""
        self._raise_last_error()
        for tensor in tensors:
            for half in tensor.data.chunk(2):
                if self._graph is not None:
                    self._graph.append((kernel, half))
                else:
                    (stream or self.current_stream(tensor.device)).put(lambda half=half: kernel(half))

    def capture(self, function):
        """As a CUDA graph: the result queues the same kernels again, and runs none of the function's Python."""
        self._graph, self._is_spoilt = (graph := []), False
        try:
            function()
        finally:
            self._graph = None
        assert not self._is_spoilt, "the capture was invalidated"
        return lambda: [self.launch(kernel, half) for kernel, half in graph]

    def receive(self):
        """As NCCL's `irecv`, on one of torch's streams. The result stands for the peer's send."""
        stream = self.Stream()
        stream.put(lambda: None)
        stream.is_blocked = True
        self._receives.append(stream)
        return lambda: setattr(stream, "is_blocked", False)

    def check_call(self, name):
        """A call that makes a context on the thread's device, and that a capture on any thread forbids."""
        self.contexts.add(self._thread.device)
        if threading.current_thread() is not threading.main_thread():
            self.side_calls.append(name)
        if self._graph is not None and self._thread.mode != _RELAXED:
            self._is_spoilt = True
            raise RuntimeError(f"{name} is not permitted when a stream is capturing")

    def run_until(self, is_done):
        with self.lock:
            while not is_done():
                ready = [each for each in self.streams if each.waiting and not each.is_blocked]
                assert ready, "it would wait for ever for a peer's send"
                stream = self._random.choice(ready)
                stream.waiting[0]()
                stream.waiting.popleft()

    @property
    def spare_bytes(self):
        """What Relume holds on the GPUs."""
        return sum(each["total_size"] for each in self._segments if each["user"] is not None)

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
        return self._thread.device

    def set_device(self, index):
        self._thread.device = index

    @contextlib.contextmanager
    def device(self, where):
        before, self._thread.device = self._thread.device, where.index
        try:
            yield
        finally:
            self._thread.device = before

    def _pooled_stream(self, index, priority):
        self.contexts.add(index)
        pool = self._pools[index, priority]
        pool.append(pool.popleft() if len(pool) == 32 else Stream(self, index))
        return pool[-1]

    def ExternalStream(self, handle, where):
        assert self.streams[handle - 1].index == where.index
        return self.streams[handle - 1]

    def Event(self, blocking):
        return Event(self)

    def default_stream(self, where):
        return self._defaults[where.index]

    def current_stream(self, where):
        return self._thread.streams.get(where.index, self._defaults[where.index])

    def set_stream(self, stream):
        self._thread.streams[stream.index] = stream

    def synchronize(self, where):
        with self.device(where):
            self.check_call("synchronize")
        self.run_until(lambda: not any(each.waiting for each in self.streams if each.index == where.index))

    def is_current_stream_capturing(self):
        return self._graph is not None

    def get_rng_state(self, where):
        return self.generators[where.index].get_state()

    def set_rng_state(self, state, where):
        self.generators[where.index].set_state(state)

    def memory_snapshot(self):
        return self._segments

    def empty_cache(self):
        self._segments = [each for each in self._segments if each["user"] is not None]

    def memory_reserved(self, where):
        return self.job_bytes + sum(each["total_size"] for each in self._segments if each["device"] == where.index)

    def max_memory_reserved(self, where):
        return max(self.job_peak_bytes, self._peak_bytes, self.memory_reserved(where))

    def mem_get_info(self, where):
        return self.total_bytes - self.memory_reserved(where), self.total_bytes

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size_bytes, flags):
        self.check_call("cudaHostRegister")
        assert address not in self.pinned
        if self.refuses_pinning:
            self._thread.last_error = "invalid argument"
            return 1
        self.pinned[address] = size_bytes
        return 0

    def cudaHostUnregister(self, address):
        self.check_call("cudaHostUnregister")
        assert not self._downloads, "a buffer was unpinned while copies into it were queued"
        del self.pinned[address]

    def check_error(self, status):
        if status:
            raise RuntimeError("invalid argument")

    def _raise_last_error(self):
        """As torch does after each kernel."""
        error, self._thread.last_error = self._thread.last_error, None
        if error:
            raise RuntimeError(error)

    # As CUDA's runtime, and NCCL's flight recorder

    def ThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._thread.mode = self._thread.mode, mode[0]

    def StreamCreateWithFlags(self, handle, flags):
        handle[0] = Stream(self, self._thread.device).cuda_stream

    def _dump(self, with_entries, only_active):
        like = {"is_p2p": True, "pg_id": 0, "profiling_name": "nccl:recv 0<-1", "retired": False}
        entries = [
            like | {"p2p_seq_id": at, "state": "scheduled" if each.is_blocked else "completed"}
            for at, each in enumerate(self._receives)
            if each.is_blocked or not only_active
        ]
        return json.dumps({"entries": entries})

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
        if (where := source.device if target.is_cpu else target.device).type != "cuda":
            return self.copy_on_other(target, source)
        stream = self.current_stream(where)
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

    def copy_on_other(self, target, source):
        return _RAW.copy_(target, source)

    def _address(self, tensor):
        """On MPS it is that of a small Metal object, plus the offset."""
        if tensor.device.type != "mps":
            return _RAW.data_ptr(tensor)
        number = list(self._storages).index(tensor.untyped_storage()._cdata)
        return 4096 + 256 * number + tensor.storage_offset() * tensor.element_size()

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
            if device is None or (where := torch.device(device)).type not in ("cuda", *self.others):
                return real(*arguments, device=device, **options)
            if not real.__name__.startswith("empty"):
                self._raise_last_error()
            index = self._thread.device if where.index is None else where.index
            return self.place(real(*arguments, **options), index, where.type)

        return create

    def _allocate(self, storage, size_bytes):
        """From the cache of the current stream, else from the device, with the cache emptied if need be."""
        for each in self._segments:
            each["user"] = None if each["user"] is storage else each["user"]
        if not size_bytes:
            return
        where = self._storages[storage._cdata][1]
        ours = {"device": where.index, "stream": self.current_stream(where).cuda_stream, "user": None}
        for each in self._segments:
            if ours.items() <= each.items() and each["total_size"] >= size_bytes:
                each["user"] = storage
                return
        if size_bytes > self.mem_get_info(where)[0]:
            self.empty_cache()
        if size_bytes > self.mem_get_info(where)[0]:
            raise torch.OutOfMemoryError
        self._segments.append(ours | {"total_size": size_bytes, "user": storage})
        self._peak_bytes = self.max_memory_reserved(where)

    def _empty(self, real):
        create = self._factory(real)

        def empty(*arguments, **options):
            made = create(*arguments, **options)
            if made.device.type == "cuda" and made.dtype is torch.uint8:
                self._allocate(made.untyped_storage(), made.nbytes)
            return made

        return empty

    def _resize(self, storage, size_bytes):
        if storage._cdata in self._storages:
            self._allocate(storage, size_bytes)
        return torch._C.StorageBase.resize_(storage, size_bytes)

    def _install(self, monkeypatch):
        monkeypatch.setattr(torch, "empty", self._empty(torch.empty))
        monkeypatch.setattr(torch, "_foreach_copy_", lambda targets, sources: list(map(self._copy, targets, sources)))
        for name, value in {
            "device": property(self._where),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "data_ptr": lambda tensor: self._address(tensor),
            "is_pinned": lambda tensor: self._is_pinned(tensor),
            "to": lambda *arguments, **options: self._to(*arguments, **options),
            "clone": lambda tensor: _RAW.copy_(torch.empty_like(tensor), tensor),
            "copy_": lambda *arguments, **options: self._copy(*arguments, **options),
        }.items():
            monkeypatch.setattr(torch.Tensor, name, value)
        for name in ("zeros", "ones", "as_tensor", "empty_permuted", "empty_like", "zeros_like"):
            monkeypatch.setattr(torch, name, self._factory(getattr(torch, name)))
        monkeypatch.setattr(torch.UntypedStorage, "resize_", lambda *arguments: self._resize(*arguments))
        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", self._dump, raising=False)
        monkeypatch.setattr(cuda_runtime, "_function", lambda name: getattr(self, name))
        monkeypatch.setattr(devices, "_module", {"cuda": self, **self.others}.get)
        monkeypatch.setattr(devices, "has_context", self.contexts.__contains__)
        monkeypatch.setattr(devices, "_kinds_met", set())
        monkeypatch.setattr(devices, "_device", devices.cache(devices._device.__wrapped__))
