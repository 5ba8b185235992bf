"""What a DeepSpeed engine holds beside its module: fp32 weights and moments by parameter name, and its counters."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import torch

from relume._state.capture import Capture
from relume._state.given import Given
from relume._state.handlers.torch import round_robin, settings
from relume._state.handlers.torch.optimizers import counts_on_device, settings_of
from relume._state.handlers.torch.partitions import FlatShard, is_partitioned, partition_of
from relume._state.handlers.torch.tensors import DTYPES
from relume._state.handlers.torch.views import ModuleView, TorchIndex
from relume._state.nodes import ABSENT, CONTAINER, COPY, DIRECT, ENGINE, Node, UnsupportedError, join
from relume._state.restore_plan import MISSING, RestorePlan, resolved
from relume._state.tree import children, describe

_TESTED = "0.20.3"
_MASTER = "fp32"
_PLACED = "placed"
"""The mark of an engine whose arrays are known to be under the right names. Format 2 lacks it."""
_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
# For each of DeepSpeed's optimizers: its lists of parameters, and the flat fp32 partition of each list.
_LISTS = {
    "DeepSpeedZeroOptimizer": ("bit16_groups", "single_partition_of_fp32_groups"),
    "BF16_Optimizer": ("bf16_groups", "fp32_groups_flat_partition"),
    "DeepSpeedZeroOptimizer_Stage3": ("fp16_groups", "fp32_partitioned_groups_flat"),
}
_WITHOUT_STATE = ("NoneType", "DummyOptim", "DeepSpeedZeRoOffload")


def _unsupported_mode(engine: Any) -> str | None:
    kind = type(engine.optimizer).__name__
    modes = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor or sequence parallelism": engine.dp_world_size != engine.world_size,
        "expert parallelism": engine.has_moe_layers,
        "offload to NVMe": engine.zero_nvme_offload_optimizer(),
        "a partial offload": engine.zero_offload_optimizer() is not None and engine.zero_partial_offload() < 1,
        "ZeRO++": engine.zero_hpz_partition_size() > 1 or engine.zero_quantized_weights(),
        "the data efficiency library": engine.data_efficiency_enabled(),
        "torch_autocast in fp16": engine.torch_autocast_enabled() and engine.torch_autocast_dtype() == torch.float16,
        "16-bit weights at stage 0" if kind.startswith("FP16_") else f"the optimizer {kind}": (
            kind not in (*_LISTS, *_WITHOUT_STATE) and engine.optimizer is not engine.basic_optimizer
        ),
    }
    return next((name for name, is_used in modes.items() if is_used), None)


@dataclass
class _Partition:
    """One flat fp32 tensor that the inner optimizer steps, and the parameters that it is cut from."""

    flat: torch.Tensor
    group: int
    parameters: list[Any]


class Engine:
    """One engine's private parts, under names that stay the same."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.zero = engine, engine.optimizer
        self.partitions: list[_Partition] = []
        self.starts: dict[int, int] = {}
        """By `id`: where a parameter begins, from the start of this rank's partition, if its group is reordered."""
        try:
            if mode := _unsupported_mode(engine):
                raise UnsupportedError(
                    f"is a DeepSpeed engine with {mode}, which Relume does not support. Use ZeRO stage 1, 2 or 3 "
                    "without that, or DeepSpeed's own save_checkpoint"
                )
            self.counters = {name: getattr(engine, name) for name in _COUNTERS}
            self._find_partitions()
        except (AttributeError, KeyError) as error:
            raise UnsupportedError(
                f"is an engine of DeepSpeed {sys.modules['deepspeed'].__version__}, which has changed what Relume "
                f"relies on ({error}). Install deepspeed=={_TESTED}, or a later Relume"
            ) from None

    def _find_partitions(self) -> None:
        zero = self.zero
        self.inner: Any = None if type(zero).__name__ in _WITHOUT_STATE else zero
        """The optimizer that makes the steps."""
        if lists := _LISTS.get(type(zero).__name__):
            self.inner = zero.optimizer
            for at, (parameters, flat) in enumerate(zip(*(getattr(zero, each) for each in lists), strict=True)):
                group = zero.sub_group_to_group_id[at] if self.engine.zero_optimization_stage() == 3 else at
                self.partitions.append(_Partition(flat, group, parameters))
                if getattr(zero, "round_robin_gradients", False):  # which DeepSpeed's own mapping may ignore
                    self.place(at, zero.round_robin_bit16_groups[at], getattr(zero, "round_robin_bit16_padding", None))
                for each in parameters[:1]:
                    self.shard(each, flat)

    def place(self, at: int, parameters: list[Any], paddings: list[list[int]] | None = None) -> None:
        """Take the parameters of partition `at` to lie in that order."""
        rank = torch.distributed.get_rank(self.zero.real_dp_process_group[at])
        sizes = (each.numel() + (paddings[at][index] if paddings else 0) for index, each in enumerate(parameters))
        starts = accumulate(sizes, initial=-rank * len(self.partitions[at].flat))
        self.starts.update(zip(map(id, parameters), starts, strict=False))

    def shard(self, parameter: Any, flat: torch.Tensor) -> FlatShard:
        """A parameter's part in its partition, or in a moment that is laid out like that."""
        if is_partitioned(parameter):
            return partition_of(parameter, flat, self.zero.grad_position[self.zero.get_param_id(parameter)][1])
        if (start := self.starts.get(id(parameter))) is not None:
            first, last = (min(max(each, 0), len(flat)) for each in (start, start + parameter.numel()))
            return FlatShard(flat, first, first - start if last > first else 0, last - first, parameter.shape)
        if (mapping := parameter._hp_mapping) is None:
            return FlatShard(flat, 0, 0, 0, parameter.shape)
        there, own = mapping.hp_fragment_address, mapping.lp_fragment_address
        return FlatShard(flat, there.start, own.start, own.numel, parameter.shape)

    def split_state(self, partition: _Partition) -> tuple[dict[str, Any], dict[str, Any]]:
        """The optimizer's state for a partition: what has a value for each element, and the counters."""
        state = self.inner.state.get(partition.flat, {})
        moments = {key: each for key, each in state.items() if getattr(each, "ndim", 0)}
        if odd := [key for key, each in moments.items() if each.shape != partition.flat.shape]:
            raise UnsupportedError(
                f"is a DeepSpeed engine whose {type(self.inner).__name__} keeps {odd[0]!r} otherwise than by element, "
                "which can't be stored by parameter. Use an optimizer such as AdamW"
            )
        return moments, {key: each for key, each in state.items() if key not in moments}

    def loss_scale(self) -> dict[str, Any]:
        """Only a dynamic scale is state."""
        scaler = getattr(self.zero, "loss_scaler", None)
        return {name: getattr(scaler, name) for name in _LOSS_SCALE} if getattr(scaler, "dynamic", False) else {}

    def drop_gradients(self) -> None:
        """Forget the backward passes since the last step, as DeepSpeed does after an overflow."""
        zero, is_offloaded = self.zero, self.engine.zero_offload_optimizer() is not None
        if not self.partitions:
            return
        zero.zero_grad()
        if is_offloaded:
            zero.reset_cpu_buffers()
        if hasattr(zero, "all_grad_tensors"):  # stages 1 and 2
            zero.micro_step_id = -1
            for name in vars(zero):
                if name.startswith("_offload_") and name.endswith("_param_ids"):
                    getattr(zero, name).clear()
            for table in (zero.averaged_gradients, zero.all_grad_tensors):
                table.update(dict.fromkeys(table))

    def copy_weights(self, parameter: Any, flat: torch.Tensor) -> None:
        """Make the fp32 weights follow the module's. Else the next step would bring the old ones back."""
        master = self.shard(parameter, flat)
        whole = parameter.detach().reshape(-1)[master.start : master.start + len(master.local)]
        master.local.copy_(partition_of(parameter).local if is_partitioned(parameter) else whole)


def is_accumulating(engine: Any) -> bool:
    """Whether it is between two steps of its optimizer, with gradients in buffers of its own."""
    if not getattr(engine, "managed_gradient_accumulation", lambda: True)():
        return bool(engine._unmanaged_backward_count)
    if (is_boundary := getattr(engine, "_is_gradient_accumulation_boundary", None)) is not None:
        return not is_boundary  # as Accelerate sets it before each backward pass
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def note_start(given: Given, engine: Any, path: str) -> None:
    """Tell `given` of the settings of the optimizer and the scheduler."""
    if (found := Engine(engine)).partitions:
        settings.note_optimizer(given, found.inner, join(path, ENGINE))
    elif found.inner is not None:
        settings.note_optimizer(given, found.inner, f"{path}/{ENGINE}/optimizer")
    given.note(engine.lr_scheduler, f"{path}/{ENGINE}/scheduler")


def _members(found: Engine, view: ModuleView) -> Iterator[tuple[str, Any, _Partition]]:
    names = view.names_by_id()
    for partition in found.partitions:
        for each in partition.parameters:
            if id(each) not in names:
                raise UnsupportedError(
                    "is a DeepSpeed engine that trains a parameter outside its module; register it in the module"
                )
            yield names[id(each)], each, partition


def _others(found: Engine, index: TorchIndex) -> dict[str, Any]:
    """The objects that are saved as they would be by themselves."""
    is_plain = not found.partitions and not any(each is found.inner for each in index.optimizers)
    others = {"optimizer": found.inner if is_plain else None, "scheduler": found.engine.lr_scheduler}
    return {name: each for name, each in others.items() if each is not None}


def capture_engine(capture: Capture, view: ModuleView, path: str) -> Node:
    """A dict's node, with the same entries on every rank."""
    found = Engine(view.engine)
    state: dict[str, Any] = {"counters": found.counters, "loss scale": found.loss_scale(), "parameters": {}}
    state[_PLACED] = True
    for name, parameter, partition in _members(found, view):
        moments, counts = found.split_state(partition)
        arrays = {_MASTER: partition.flat} | moments
        state["parameters"][name] = {key: found.shard(parameter, each) for key, each in arrays.items()}
        state["parameters"][name]["group"] = partition.group
        state[f"(group {partition.group})"] = settings_of(found.inner.param_groups[partition.group])
        state[f"(counts {partition.group})"] = counts
        state["class"] = type(found.inner).__name__
    return capture.encode(state | _others(found, capture.tracked.index(TorchIndex)), join(path, ENGINE))


def _table(node: Node) -> dict[str, Node]:
    return {key: child for _, key, child in children(node)}


class EnginePlan:
    """The plan of an engine's restore, which comes after that of its module's weights."""

    def __init__(self, plan: RestorePlan, view: ModuleView, path: str) -> None:
        self._plan, self._view, self._module_path, self._path = plan, view, path, join(path, ENGINE)
        self._found = Engine(view.engine)
        self._moments: dict[int, dict[str, torch.Tensor]] = {id(each): {} for each in self._found.partitions}

    def make(self, node: Node | None, weights: Mapping[str, Node]) -> None:
        plan, found, path = self._plan, self._found, self._path
        if plan.is_rehearsal:
            if getattr(found.engine, "training_dataloader", None) is not None:
                plan.refuse(path, "has a loader whose position is not saved. Track a relume.torch.DataLoader instead")
            return
        if node is None or not plan.is_training or plan.leaves(path, found.engine, is_saved=True):
            if node is None and plan.is_training:
                plan.warnings.append(
                    f"the checkpoint lacks the fp32 weights, moments and counters of the DeepSpeed engine "
                    f"{self._module_path}. It goes on from the module's weights."
                )
            for name, parameter, partition in _members(found, self._view):
                if not plan.surgery.leaves(f"{self._module_path}/{name}"):
                    plan.last_actions.append(partial(found.copy_weights, parameter, partition.flat))
            return
        saved, kind = _table(node), type(found.inner).__name__
        if (before := saved.pop("class", kind)) != kind:
            plan.warnings.append(
                f"{path} has a {kind} here, and had a {before}. It takes the saved state as it is; to start it anew, "
                f"pass skip=[{path!r}]."
            )
        plan.actions.append(found.drop_gradients)
        parameters = _table(saved.pop("parameters"))
        if not saved.pop(_PLACED, False) and plan.layout.saved_size > 1:
            self._follow_old_order({name: _table(each) for name, each in parameters.items()}, weights)
        self._bind_parameters(parameters)
        for name, live in _others(found, plan.tracked.index(TorchIndex)).items():
            if name in saved:
                plan.bind(saved.pop(name), live, f"{path}/{name}", CONTAINER)
            elif not plan.leaves(f"{path}/{name}", live, is_saved=False):
                plan.refuse(f"{path}/{name}", MISSING)
        for name in saved.keys() & {"optimizer", "scheduler"}:
            if not plan.leaves(f"{path}/{name}", ABSENT, is_saved=True):
                plan.unclaimed.append(f"{path}/{name}")
            del saved[name]
        rest = {key: plan.bind(child, ABSENT, f"{path}/{key}", COPY) for key, child in saved.items()}
        plan.last_actions.append(partial(self._apply, rest))

    def _follow_old_order(self, saved: dict[str, dict[str, Node]], weights: Mapping[str, Node]) -> None:
        """Arrays that were stored under the wrong names are right again only if they go back the same way."""
        plan, found, ranks = self._plan, self._found, self._plan.layout.saved_size
        groups: dict[int, dict[str, int]] = {}
        for name, entry in saved.items() if saved.keys() <= weights.keys() else ():
            groups.setdefault(entry["group"], {})[name] = prod(describe(entry[_MASTER])["shape"])
        is_misplaced = round_robin.is_misplaced(
            list(groups.values()),
            ranks,
            lambda name: plan.detach(saved[name][_MASTER], f"{self._path}/parameters/{name}/{_MASTER}"),
            lambda name: plan.detach(weights[name], f"{self._module_path}/{name}"),
        )
        names = [name for name, _, _ in _members(found, self._view)]
        paths = (f"{each}/{name}" for each in (self._module_path, f"{self._path}/parameters") for name in names)
        is_alike = plan.layout.size == ranks and names == list(saved) and not any(map(plan.surgery.leaves, paths))
        way_out = f"Resume it once as it was, on {ranks} ranks with round_robin_gradients, and save"
        is_padded = any(map(any, getattr(found.zero, "round_robin_bit16_padding", ())))  # then the mapping was right
        if is_misplaced is not False and is_alike and found.starts and not is_padded:
            for at, partition in enumerate(found.partitions):
                found.place(at, partition.parameters)
        elif is_misplaced:
            plan.refuse(
                self._path,
                f"was saved under round_robin_gradients by an earlier release, in a form that fits only that layout. "
                f"{way_out}; or go on from the weights alone, with skip=[{self._path!r}]",
            )
        elif is_misplaced is None and not is_alike:
            plan.warnings.append(
                f"the fp32 weights of {self._module_path} differ from its own, so it can't be told whether an earlier "
                f"release saved them under round_robin_gradients. If it did, they are wrong now. {way_out}."
            )

    def _bind_parameters(self, saved: dict[str, Node]) -> None:
        plan, found = self._plan, self._found
        for name, parameter, partition in _members(found, self._view):
            where, entry = f"{self._path}/parameters/{name}", _table(saved.pop(name, None))
            if plan.surgery.leaves(f"{self._module_path}/{name}"):
                continue
            if plan.leaves(where, parameter, is_saved=bool(entry)):
                plan.last_actions.append(partial(found.copy_weights, parameter, partition.flat))
            elif entry.pop("group", None) != partition.group:
                plan.refuse(where, "was not trained in the checkpoint, or was in another group of the optimizer")
            else:
                for key, child in entry.items():
                    flat = partition.flat if key == _MASTER else self._moment(partition, key, child)
                    plan.bind(child, found.shard(parameter, flat), f"{where}/{key}", DIRECT)
        for name in saved:
            where = f"{self._path}/parameters/{name}"
            if not plan.surgery.leaves(f"{self._module_path}/{name}") and not plan.leaves(where, ABSENT, is_saved=True):
                plan.unclaimed.append(where)

    def _moment(self, partition: _Partition, key: str, node: Node) -> torch.Tensor:
        """The live one, or zeros for an optimizer that has not stepped. The padding stays zero."""
        moments = self._moments[id(partition)]
        if key not in moments:
            present = self._found.split_state(partition)[0].get(key)
            dtype = DTYPES.get(describe(node)["dtype"])
            moments[key] = torch.zeros_like(partition.flat, dtype=dtype) if present is None else present
        return moments[key]

    def _apply(self, rest: dict[str, Any]) -> None:
        found, engine = self._found, self._found.engine
        rest = {key: resolved(each) for key, each in rest.items() if each is not ABSENT}
        for partition in found.partitions:
            group = found.inner.param_groups[partition.group]
            saved = rest.get(f"(group {partition.group})", {})
            group.update({key: each for key, each in saved.items() if key not in settings.IMPLEMENTATION})
            moments = self._moments[id(partition)]
            device = partition.flat.device if counts_on_device(group) else "cpu"
            counts = {
                key: each.to(device, copy=True) if isinstance(each, torch.Tensor) else each
                for key, each in rest.get(f"(counts {partition.group})", {}).items()
            }
            found.inner.state[partition.flat] = counts | moments if moments else {}
        if hasattr(found.zero, "_hp_optimizer_states_linked"):  # its views of the moments are to be made anew
            found.zero._hp_optimizer_states_linked = False
        vars(engine).update({name: each for name, each in rest.get("counters", {}).items() if name in _COUNTERS})
        # With another number of micro-batches in a step, the count must still lie between two steps.
        if engine.micro_steps % engine.gradient_accumulation_steps():
            engine.micro_steps += -engine.micro_steps % engine.gradient_accumulation_steps()
        for name in found.loss_scale().keys() & rest.get("loss scale", {}).keys():
            setattr(found.zero.loss_scaler, name, rest["loss scale"][name])
        if self._plan.changes is not None and found.partitions:
            settings.apply_changes(self._plan.changes, found.inner, self._path, self._plan.surgery.leaves)
