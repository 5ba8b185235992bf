"""The handlers of torch's kinds of value."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import xxhash

from relume._format.document import FormatError, dumps
from relume._state import registry
from relume._state.arrays import ArrayInfo
from relume._state.capture import Capture
from relume._state.generators import GeneratorHandler
from relume._state.given import Given
from relume._state.handlers import objects
from relume._state.handlers.torch import (
    deepspeed,
    device_generators,
    devices,
    gaps,
    gradients,
    loaders,
    modules,
    optimizer_plan,
    optimizers,
    partitions,
    settings,
    subclasses,
    tensors,
    wrappers,
)
from relume._state.handlers.torch.views import TorchIndex
from relume._state.nodes import ABSENT, ArrayNode, Node, UnsupportedError
from relume._state.restore_plan import RestorePlan, misfit
from relume._state.tracked import Tracked
from relume._state.values import from_text, to_text


class TensorHandler(registry.ArrayHandler):
    """Tensors: dense, sparse or distributed, and with the gradient that an optimizer has yet to use."""

    types = (torch.Tensor, torch.nn.Parameter)
    names = ("array torch", "graded", "sparse")

    def matches(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def is_essential(self, value: Any) -> bool:
        return issubclass(type(value), torch.nn.Parameter)

    plain = staticmethod(tensors.plain)  # type: ignore[assignment]

    def describe(self, value: Any) -> ArrayInfo:
        return tensors.describe(value)

    def allocate(self, node: ArrayNode, shape: Sequence[int], like: Any = ABSENT, tracked: Any = None) -> Any:
        return tensors.allocate(node, shape, tracked.index(TorchIndex).device_for(node, like) if tracked else "cpu")

    def allocate_like(self, like: Any, node: ArrayNode) -> Any:
        return tensors.allocate_like(like, node)

    def anchor(self, value: Any) -> Any:
        # `Module.to` can't swap a tensor that has a weak reference.
        return tensors.local_of(value).untyped_storage() if value.layout is torch.strided else None

    def is_sole_owner(self, value: Any) -> bool:
        return tensors.owns_its_memory(value)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        if value.requires_grad or ((plain := tensors.plain(value)) is None and value.is_sparse):
            return gradients.capture_tensor(capture, value, path)
        return capture.array(value, path, None, plain)[0]

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if node["type"] == "graded":
            if plan.is_detached or not plan.is_training:
                return plan.bind(node["value"], live, path, place)
            return gradients.bind_graded(plan, node, live, path, place)
        if (parts := plan.detach([node["indices"], node["values"]], path)) is ABSENT:
            return live
        tensor = torch.sparse_coo_tensor(
            parts[0], parts[1], node["shape"], is_coalesced=node["coalesced"], check_invariants=True
        )
        if plan.is_detached or getattr(live, "is_sparse", False):
            return plan.assign(tensor, live)
        return tensor.to(plan.tracked.index(TorchIndex).device_for(node["values"], live))

    plan_gradient = staticmethod(gradients.plan_no_gradient)  # type: ignore[assignment]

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


class OptimizerHandler(registry.TypeHandler):
    """Optimizers, which also decide whether now is a good moment to save."""

    names = ("optimizer", "torch.engine")
    turn = 3

    def matches(self, value: Any) -> bool:
        return isinstance(value, torch.optim.Optimizer) or wrappers.is_engine_optimizer(value)

    def is_essential(self, value: Any) -> bool:
        return True

    def paths(self, value: Any, path: str) -> Iterator[str]:
        return (f"{path}/(group {at})/{key}" for at, group in enumerate(value.param_groups) for key in group)

    def note_start(self, given: Given, value: Any, path: str) -> None:
        if not wrappers.is_engine_optimizer(wrappers.unwrapped(value)):
            settings.note_optimizer(given, value, path)

    def arrays(self, value: Any) -> Iterable[tuple[Any, int]]:
        inner = wrappers.unwrapped(value)
        return [(dict(getattr(getattr(inner, "optim", inner), "state", {})), 1)]

    def on_track(self, objects: Iterable[Any], undo: ExitStack) -> None:
        gradients.watch_optimizers(objects, undo)

    def readiness(self, tracked: Callable[[], Tracked], may_wait: bool) -> tuple[bool, bool]:
        if not may_wait and "torch.distributed.fsdp" not in sys.modules and "deepspeed" not in sys.modules:
            return False, False
        index = tracked().index(TorchIndex)
        is_hidden = gradients.has_hidden_gradients(index.modules.values())
        is_hidden |= any(map(deepspeed.is_accumulating, index.engines))
        return is_hidden, may_wait and gradients.is_accumulating(index.optimizers)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        if capture.tracked.index(TorchIndex).is_in_engine(value):
            return {"type": "torch.engine", "text": "a part of the DeepSpeed engine"}
        if wrappers.is_engine_optimizer(wrappers.unwrapped(value)):
            raise UnsupportedError("is a part of a DeepSpeed engine. Track the engine, which holds all of its state")
        return capture.untied(optimizers.capture_optimizer, capture, value, path)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if node["type"] == "torch.engine":
            if not plan.is_detached and not plan.tracked.index(TorchIndex).is_in_engine(live):
                raise misfit(live, node["text"])
            return None if plan.is_detached else live
        if plan.is_detached:
            return optimizers.detach_optimizer(plan, node, path)
        if not self.matches(live):
            raise misfit(live, "an optimizer")
        if wrappers.is_engine_optimizer(wrappers.unwrapped(live)):
            raise misfit(live, "an optimizer of its own")
        for text in gaps.in_optimizer(plan.tracked, live, node) if plan.is_rehearsal else ():
            plan.refuse(path, text)
        return optimizer_plan.bind_optimizer(plan, node, live, path)


class TorchValueHandler(registry.TypeHandler):
    """Dtypes, devices and sizes."""

    types = (torch.dtype, torch.device, torch.Size)
    names = tuple(f"torch.{kind.__name__}" for kind in types)
    is_immutable = True

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        content = {"parts": list(value)} if type(value) is torch.Size else {"text": str(value)}
        return {"type": f"torch.{type(value).__name__}", **content}

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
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
    is_immutable = True

    def matches(self, value: Any) -> bool:
        return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        return {"type": "torch.group", "text": "a process group"}

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if not plan.is_detached and live is ABSENT:
            raise misfit(live, "a process group, which only the script can make,")
        return None if plan.is_detached else live


class TorchGeneratorHandler(GeneratorHandler):
    """torch's generators, on any device."""

    types = (torch.Generator,)
    names = ("generator torch",)

    def matches(self, value: Any) -> bool:
        return isinstance(value, torch.Generator)

    def kind_of(self, generator: Any) -> str:
        return f"torch:{generator.device.type}"

    def encode(self, generator: Any) -> Node:
        return {"state": to_text(generator.get_state().numpy().tobytes())}

    def create(self, kind: str) -> Any:
        if (device := devices.available(kind[6:])).type != kind[6:]:
            raise UnsupportedError(f"is a generator of {kind[6:26]}, and this node has no such device")
        return torch.Generator(device)

    def restore(self, generator: Any, node: Node) -> None:
        generator.set_state(torch.frombuffer(bytearray(from_text(node["state"])), dtype=torch.uint8))

    def reseed(self, generator: Any, source: Any, rank: int) -> None:
        # torch's CPU generator uses only 32 bits of a seed, so make those differ by construction.
        generator.manual_seed(xxhash.xxh3_64_intdigest(dumps([self.kind_of(generator), source]).encode()) // 2 + rank)

    def globals(self, wanted: Collection[str]) -> dict[str, Any]:
        return {"torch": torch.default_generator, **device_generators.generators(wanted)}

    def globals_by_role(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        return device_generators.by_role(objects)


objects.vouched.add("torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook.PowerSGDState")

HANDLERS = (
    subclasses.SubclassHandler(),
    TensorHandler(),
    partitions.FlatShardHandler(),
    modules.ModuleHandler(),
    settings.SchedulerHandler(),
    ProcessGroupHandler(),
    OptimizerHandler(),
    TorchValueHandler(),
    TorchGeneratorHandler(),
    loaders.TorchdataHandler(),
    loaders.PlainLoaderHandler(),
)
