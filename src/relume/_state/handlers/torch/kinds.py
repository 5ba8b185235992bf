"""The handlers of torch's kinds of value."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor, strided

from relume._format.document import FormatError, dumps
from relume._state import classes, registry
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.generators import GeneratorHandler
from relume._state.given import Given
from relume._state.handlers.torch import (
    accelerators,
    deepspeed,
    device_generators,
    devices,
    fsdp1,
    gaps,
    gradients,
    keras,
    loaders,
    modules,
    optimizer_plan,
    optimizers,
    partitions,
    settings,
    subclasses,
    tensors,
    workers,
    wrappers,
)
from relume._state.handlers.torch.views import TorchIndex
from relume._state.nodes import ABSENT, ArrayNode, Node, UnsupportedError
from relume._state.registry import Reach
from relume._state.restore_plan import RestorePlan, misfit
from relume._state.tracked import Tracked
from relume._state.values import from_text, to_text


class _Tensors(registry.Arrays):
    """torch, as a library of arrays."""

    describe = staticmethod(tensors.describe)  # type: ignore[assignment]
    plain = staticmethod(tensors.plain)  # type: ignore[assignment]
    allocate_like = staticmethod(tensors.allocate_like)  # type: ignore[assignment]
    concatenate = staticmethod(torch.cat)  # type: ignore[assignment]
    plan_gradient = staticmethod(gradients.plan_no_gradient)  # type: ignore[assignment]
    is_sole_owner = staticmethod(tensors.owns_its_memory)  # type: ignore[assignment]

    def allocate(self, node: ArrayNode, shape: Sequence[int], like: Any = ABSENT, tracked: Any = None) -> Any:
        return tensors.allocate(node, shape, tracked.index(TorchIndex).device_for(node, like) if tracked else "cpu")

    def anchor(self, value: Any) -> Any:
        try:  # not the tensor itself, since `Module.to` can't swap one that has a weak reference
            local = value if type(value) is Tensor else tensors.local_of(value)
            return local.untyped_storage() if value.layout is strided else None
        except (TypeError, RuntimeError, AttributeError, ValueError):
            return None

    def allocation(self, value: Any) -> tuple[Any, int] | None:
        storage = value.untyped_storage()
        return torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage), storage.data_ptr()

    def view(self, allocation: Any, offset: int, node: ArrayNode, strides: Sequence[int]) -> Any:
        return tensors.view(torch.as_tensor(allocation), offset, node, strides)

    def assign(self, plan: RestorePlan, value: Any, live: Any) -> Any:
        is_alike = tuple(getattr(value, "shape", ())) == tuple(live.shape)
        if tensors.is_dtensor(live):
            from relume._state.handlers.torch.dtensors import split_like

            if not is_alike:
                raise UnsupportedError(
                    f"is sharded here, so its reducer must give an array of shape {list(live.shape)}"
                )
            value = split_like(live, value)
        if is_alike:
            plan.actions.append(partial(tensors.overwrite, live, value))
        return live if is_alike else value


class TensorHandler(registry.TypeHandler):
    """Tensors: dense, sparse or distributed, and with the gradient that an optimizer has yet to use."""

    types, bases = (torch.Tensor, torch.nn.Parameter), (torch.Tensor,)
    names, arrays, turn = ("array torch", "graded", "sparse"), _Tensors(), 0
    has_identity = False

    def is_essential(self, value: Any) -> bool:
        return type(value) is not Tensor and issubclass(type(value), torch.nn.Parameter)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        if value.requires_grad or ((plain := tensors.plain(value)) is None and value.is_sparse):
            return gradients.capture_tensor(capture, value, path)
        return capture.array(value, path, None, plain)[0]

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        indices, values = decoder.items([node["indices"], node["values"]], path)
        return torch.sparse_coo_tensor(
            indices, values, node["shape"], is_coalesced=node["coalesced"], check_invariants=True
        )

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if node["type"] == "graded":
            if not plan.is_training:
                return plan.bind(node["value"], live, path, place)
            return gradients.bind_graded(plan, node, live, path, place)
        if (tensor := plan.detach(node, path)) is ABSENT:
            return live
        if getattr(live, "is_sparse", False):
            return plan.assign(tensor, live)
        return tensor.to(plan.tracked.index(TorchIndex).device_for(node["values"], live))


class OptimizerHandler(registry.TypeHandler):
    """Optimizers."""

    names = ("optimizer", "torch.engine")
    turn = 3
    is_given = changes_unseen = is_always_essential = True
    remade_from = ("torch.optim.",)

    def matches(self, value: Any) -> bool:
        return isinstance(value, torch.optim.Optimizer) or wrappers.is_engine_optimizer(value)

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        if reach == Reach.BESIDE:
            return () if classes.is_library(type(value).__module__) else [(None, value)]
        if reach == Reach.PATHS:
            return ((f"(group {at})", dict.fromkeys(group)) for at, group in enumerate(value.param_groups))
        inner = wrappers.unwrapped(value)
        return enumerate(list(getattr(getattr(inner, "optim", inner), "state", {}).values())) if reach else None

    def note_start(self, given: Given, value: Any, path: str) -> None:
        if not wrappers.is_engine_optimizer(wrappers.unwrapped(value)):
            settings.note_optimizer(given, value, path)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        if capture.tracked.index(TorchIndex).is_in_engine(value):
            return {"type": "torch.engine", "text": "a part of the DeepSpeed engine"}
        if wrappers.is_engine_optimizer(wrappers.unwrapped(value)):
            raise UnsupportedError("is a part of a DeepSpeed engine. Track the engine, which holds all of its state")
        node = capture.apart(optimizers.capture_optimizer, capture, value, path)
        node.update(accelerators.count_of(value))
        return node

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        return None if node["type"] == "torch.engine" else optimizers.decode_optimizer(decoder, node, path)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if node["type"] == "torch.engine":
            if not plan.tracked.index(TorchIndex).is_in_engine(live):
                raise misfit(live, node["text"])
            return live
        if not self.matches(live):
            raise misfit(live, "an optimizer")
        if wrappers.is_engine_optimizer(wrappers.unwrapped(live)):
            raise misfit(live, "an optimizer of its own")
        for text in gaps.in_optimizer(plan.tracked, live, node) if plan.is_rehearsal else ():
            plan.refuse(path, text)
        optimizer_plan.OptimizerPlan(plan, node, live, path).make()
        accelerators.plan_count(plan, node, live)
        return live


class TorchValueHandler(registry.TypeHandler):
    """Dtypes, devices and sizes."""

    types = (torch.dtype, torch.device, torch.Size)
    names = tuple(f"torch.{kind.__name__}" for kind in types)
    is_immutable, has_identity = True, False

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        content = {"parts": list(value)} if type(value) is torch.Size else {"text": str(value)}
        return {"type": f"torch.{type(value).__name__}", **content}

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        if node["type"] == "torch.dtype":
            return tensors.DTYPES[node["text"][6:]]
        if node["type"] == "torch.Size":
            return torch.Size(node["parts"])
        if not re.fullmatch(r"[a-z]+(:[0-9]+)?", node["text"]):
            raise FormatError("a value has an unknown type")
        return torch.device(node["text"])


class ProcessGroupHandler(registry.TypeHandler):
    """Process groups, as a hook's state holds them. They belong to the job, so the live one stays."""

    names = ("torch.group",)
    is_immutable, has_identity = True, False

    def matches(self, value: Any) -> bool:
        return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        return {"type": "torch.group", "text": "a process group"}

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        return None

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if live is ABSENT:
            raise misfit(live, "a process group, which only the script can make,")
        return live


class TorchGeneratorHandler(GeneratorHandler):
    """torch's generators, on any device."""

    types = bases = (torch.Generator,)
    names = ("generator torch",)

    def kind_of(self, generator: Any) -> str:
        return f"torch:{generator.device.type}"

    def encode(self, generator: Any) -> Node:
        return {"state": to_text(generator.get_state().numpy().tobytes())}

    def checksum(self, generator: Any) -> str:
        state = generator.get_state()
        return xxhash.xxh32_hexdigest(ctypes.string_at(state.data_ptr(), state.nbytes))

    def create(self, kind: str) -> Any:
        if (device := devices.available(kind[6:])).type != kind[6:]:
            raise UnsupportedError(f"is a generator of {kind[6:26]}, and this node has no such device")
        return torch.Generator(device)

    def restore(self, generator: Any, node: Node) -> None:
        generator.set_state(torch.frombuffer(bytearray(from_text(node["state"])), dtype=torch.uint8))

    def reseed(self, generator: Any, source: Any, rank: int) -> None:
        # torch's CPU generator uses only 32 bits of a seed, so make those differ by construction.
        generator.manual_seed(xxhash.xxh3_64_intdigest(dumps([self.kind_of(generator), source]).encode()) // 2 + rank)

    def globals(self, wanted: Collection[str], objects: Mapping[str, Any] | None) -> dict[str, Any]:
        by_role = {} if objects is None else device_generators.by_role(objects)
        return {"torch": torch.default_generator, **device_generators.generators(wanted), **by_role}


def _on_track(objects: Iterable[Any], undo: ExitStack) -> None:
    gradients.watch_optimizers(objects, undo)
    workers.shield_all_loaders(undo)


def _readiness(tracked: Callable[[], Tracked], may_wait: bool) -> tuple[bool, bool]:
    if not may_wait and "torch.distributed.fsdp" not in sys.modules and "deepspeed" not in sys.modules:
        return False, False
    index = tracked().index(TorchIndex)
    is_hidden = gradients.has_hidden_gradients(index.modules.values())
    is_hidden |= any(map(deepspeed.is_accumulating, index.engines))
    return is_hidden, may_wait and gradients.is_accumulating(index.optimizers)


def _info() -> dict[str, Any]:
    cuda, backends = torch.cuda, torch.backends
    found = {
        "torch": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "device_kind": f"cpu ({backends.cpu.get_cpu_capability()})",
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
    }
    if cuda.is_initialized() and cuda.is_available():
        with suppress(Exception):  # a record is not worth a failed job
            found["device_kind"] = cuda.get_device_name()
        found |= {"cudnn_benchmark": backends.cudnn.benchmark, "cudnn_deterministic": backends.cudnn.deterministic}
    with suppress(RuntimeError):  # a program that uses torch's newer flags may not ask
        found["float32_matmul_precision"] = torch.get_float32_matmul_precision()
    return found


_HANDLERS = (
    subclasses.SubclassHandler(),
    TensorHandler(),
    partitions.FlatShardHandler(),
    fsdp1.PartShardHandler(),
    keras.KerasHandler(),
    modules.ModuleHandler(),
    settings.SchedulerHandler(),
    ProcessGroupHandler(),
    OptimizerHandler(),
    TorchValueHandler(),
    TorchGeneratorHandler(),
    loaders.TorchdataHandler(),
    loaders.PlainLoaderHandler(),
    loaders.LoaderHandler(),
)
LIBRARY = registry.Library(_HANDLERS, _on_track, _readiness, modules.count_non_finite, modules.replicas, _info)
