"""Modules: their nodes, and the plan that fills one."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from relume._state import classes, registry
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.given import Given
from relume._state.handlers.torch import (
    adapters,
    ddp,
    deepspeed,
    fsdp1,
    fsdp1_state,
    gaps,
    metrics,
    partitions,
    quantized,
    tensors,
)
from relume._state.handlers.torch.gradients import capture_tensor
from relume._state.handlers.torch.loading import Loading
from relume._state.handlers.torch.steps import Stepped, parameters_of
from relume._state.handlers.torch.views import ModuleTree, ModuleView, TorchIndex
from relume._state.nodes import (
    ABSENT,
    COPY,
    DIRECT,
    ENGINE,
    STATE,
    ArrayNode,
    ModuleNode,
    Node,
    UnsupportedError,
    join,
    type_of,
)
from relume._state.registry import Reach
from relume._state.restore_plan import MISSING, RestorePlan, misfit, resolved
from relume._state.tracked import Tracked
from relume._state.tree import arrays_in

_NAMED = ("state", "buffers", "ddp")
_SEE_TO_THEMSELVES = ("torchmetrics.", "bitsandbytes.", "deepspeed.", "torch.jit.", "torch.fx.")
"""The modules whose attributes are their library's affair, or are saved in another way."""
_first_flags: Any = WeakIdKeyDictionary()
"""Each module's flags at this process's first resume of it. A later Checkpointer sees what the run has made of them."""


def _switches(tree: ModuleTree, path: str) -> dict[str, tuple[Any, str]]:
    found = {}
    for prefix, each in tree.all:
        wrapper = "" if tree.owners[prefix] is each else f" of {type(each).__name__}"
        found[f"{path}/{prefix}(training{wrapper})"] = each, "training"
    return found | {f"{path}/{name}.(requires_grad)": (each, "requires_grad") for name, each in tree.parameters.items()}


def _tree(module: Any, tracked: Tracked | None) -> ModuleTree:
    """Within a save, the module has been walked already."""
    return (tracked and tracked.index(TorchIndex).views.get(id(module))) or ModuleTree(module)


def count_non_finite(value: Any) -> int:
    """How many of a module's trained parameters and running statistics hold a NaN or an infinity."""
    if not isinstance(value, Module):
        return 0

    def plain(tensors: Iterable[Any]) -> Iterator[Any]:
        local = (getattr(each, "_local_tensor", each) for each in tensors)
        dense = (each for each in local if type(each) in (torch.Tensor, torch.nn.Parameter))
        return (each.detach() for each in dense if each.layout == torch.strided and not each.is_meta)

    trained = plain(each for each in value.parameters() if each.requires_grad)
    statistics = plain(each for name, each in value.named_buffers() if "running_" in name)  # masks hold -inf
    return sum(not each.isfinite().all() for each in (*trained, *statistics) if each.element_size() > 1)


def replicas(value: Any) -> dict[int, int]:
    """By `id`, how many ranks hold each of a module's parameters that DDP syncs."""
    wrappers = ModuleTree(value).wrappers.values() if isinstance(value, Module) else ()
    return {each: len(ddp.ranks_of(wrapper)) for wrapper in wrappers for each in ddp.syncs(wrapper)}


def _has_fsdp1(module: Any) -> bool:
    try:
        return bool(fsdp1.units_of(module.modules()))
    except UnsupportedError:
        return True


class ModuleHandler(registry.TypeHandler):
    """Modules."""

    bases, names, turn = (Module,), ("module",), 2
    is_given = is_always_essential = True
    remade_from = ("torch.nn.modules.", "torch.optim.", "torchvision.", "timm.", "transformers.", "diffusers.")

    def children(self, value: Any, reach: Reach) -> Iterable[tuple[Any, Any]] | None:
        if reach == Reach.CONTAINERS:
            return None
        tree = ModuleTree(value)
        if reach == Reach.BESIDE:
            owners = ((prefix[:-1] or None, each) for prefix, each in tree.owners.items())
            return [(key, each) for key, each in owners if not classes.descends(type(each), _SEE_TO_THEMSELVES)]
        buffers = {prefix + name: each for prefix, owner in tree.holders for name, each in owner._buffers.items()}
        if reach == Reach.PATHS:
            with tree.unflattened():
                return dict.fromkeys([*map(tree.our_name, value.state_dict()), *buffers]).items()
        return (tree.parameters | buffers).items()

    def note_start(self, given: Given, value: Any, path: str) -> None:
        if _has_fsdp1(value) and (entry := given.origins.of(value)):  # not every such model can be saved
            given.origins.doubtful.append(entry)
        tree = ModuleTree(value)
        flags = {name: bool(getattr(*place)) for name, place in _switches(tree, "").items()}
        if value in _first_flags:
            given.used.add(path)
        elif given.is_settled:
            _first_flags[value] = flags
        given.flags |= {path + name: is_on for name, is_on in (flags | _first_flags.get(value, {})).items()}
        held = weakref.ref(value)  # the run may drop it
        given.switches[path] = lambda tracked: {} if held() is None else _switches(_tree(held(), tracked), path)
        for name, each in tree.parameters.items():
            given.note_array(tree.parts[name].weights if name in tree.parts else each, f"{path}/{name}")
        if tree.engine is not None:
            deepspeed.note_start(given, tree.engine, path)

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        view = capture.tracked.index(TorchIndex).view(value)
        return adapters.with_adapters(capture.apart(_capture, capture, view, path), view)

    def decode(self, decoder: Decoder, node: ModuleNode, path: str) -> Any:
        return OrderedDict(decoder.table({**node["state"], **node["shards"]}, path))  # as torch's `state_dict`

    def plan_restore(self, plan: RestorePlan, node: ModuleNode, live: Any, path: str, place: int) -> Any:
        if not self.matches(live):
            raise misfit(live, "a module")
        _ModulePlan(plan, plan.tracked.index(TorchIndex).view(live), node, path).make()
        return live


def _capture(capture: Capture, view: ModuleView, path: str) -> ModuleNode:
    replicas: dict[int, list[int] | None] = {}
    followers: set[int] = set()
    for wrapper in view.wrappers.values():
        replicas |= dict.fromkeys(ddp.syncs(wrapper), capture.group_ranks(ddp.ranks_of(wrapper)))
        if wrapper.broadcast_buffers:
            named = wrapper.module.named_buffers()
            followers |= {id(each) for name, each in named if name not in wrapper.parameters_to_ignore}
    index = capture.tracked.index(TorchIndex)
    optimizers = index.optimizers
    trained = {id(each): optimizer for optimizer in optimizers for each in parameters_of(optimizer)}
    renormed = {id(each.weight) for _, each in view.all if getattr(each, "max_norm", None) and hasattr(each, "weight")}
    index.renormed |= renormed
    if view.engine is not None:  # it steps them in ways that can't be held back
        trained = dict.fromkeys(map(id, view.parameters.values())) | trained
    scales = quantized.scales(view)

    def encode(name: str) -> Any:
        value, own = view.entry(name)
        where = f"{path}/{name}"
        if name in scales:
            node, array = capture.array(value, where)
            array.is_frozen = True
            return node
        if own is None or ((plain := tensors.plain(value)) is None and own.is_sparse):
            return capture.encode(value, where)
        is_frozen = name in view.parameters and (not own.requires_grad or bool(optimizers and id(own) not in trained))
        if plain is None and not registry.handler_of(value).arrays:
            start, whole = len(capture.snapshot.arrays), capture.encode(value, where)
            for part in capture.snapshot.arrays[start:]:
                part.is_frozen = is_frozen
            return whole
        node, array = capture.array(value, where, replicas.get(id(own)), plain)
        if name in view.parameters:
            array.is_frozen = is_frozen
            array.steady = Stepped(own, trained.get(id(own)), own) if id(own) not in renormed else None
        elif id(own) in followers:
            node["lead"] = True
        return capture_tensor(capture, own, where, node, view.parts.get(name))

    names = view.names_by_id() if view.wrappers else {}
    gathered = {name: capture.encode(each, f"{path}/{name}") for name, each in metrics.gather(view).items()}
    module: ModuleNode = {
        "type": "module",
        "state": {name: encode(name) for name in view.raw_names},
        "buffers": {name: encode(name) for name in view.buffers if name not in view.raw_names} | gathered,
        "shards": {name: capture.encode(each, f"{path}/{name}") for name, each in view.loose_shards().items()},
        "ddp": {prefix: ddp.capture_ddp(each, names) for prefix, each in view.wrappers.items()},
    }
    if view.engine is not None:
        module["engine"] = deepspeed.capture_engine(capture, view, path)
    return module


def _with_names(node: Any, names: dict[str, str]) -> Any:
    """A module's node of format 1, with the names that `ModuleTree` gives."""
    tables = {part: {names.get(name, name): each for name, each in node[part].items()} for part in _NAMED}
    for prefix, wrapper in tables["ddp"].items():
        lists = {key: each for key, each in wrapper.items() if type(each) is list}
        tables["ddp"][prefix] = wrapper | {key: [names.get(name, name) for name in each] for key, each in lists.items()}
    return node | tables


class _ModulePlan:
    """The plan of one module's restore.

    Its tensors are filled in place. Where it has loading code of its own, that code gets copies instead, as from torch.
    """

    def __init__(self, plan: RestorePlan, view: ModuleView, node: ModuleNode, path: str) -> None:
        if "engine" not in node and (former := view.former_names()):
            node = _with_names(node, former)
        self._plan, self._view, self._node, self._path = plan, view, node, path
        self._saved = {**node["buffers"], **node["shards"], **node["state"]}
        self._loading = Loading(view, path, plan)
        self._loose = view.loose_shards()
        self._scales = quantized.scales(view)
        self._loading.withheld.update(self._scales)
        self._saved_scales: dict[str, dict[str, Any]] = {}
        self._flat_gradients = fsdp1_state.PartGradients(plan, view.units)
        self._after: list[Any] = []
        """Changes to make once the module's own code has run."""
        # A tied weight grows under all of its names.
        grows = plan.surgery.grow
        self._growing = {
            id(view.parts.get(name, each))
            for name, each in view.parameters.items()
            if plan.is_growing and grows.match(f"{path}/{name}")
        }

    def make(self) -> None:
        plan, view, node, path = self._plan, self._view, self._node, self._path
        for name in (*view.raw_names, *self._loose):
            if name not in self._saved:
                self._do_without(name)
        gathered = metrics.states(view)
        for name, child in self._saved.items():
            prefix, _, attribute = name.rpartition(".")
            owner = view.owners.get(f"{prefix}." if prefix else "")
            is_new = (name in view.buffers or name in node["buffers"]) and getattr(owner, attribute, None) is None
            if name not in gathered or name in node["state"]:
                bind = partial(plan.bind_beside, partial(self._new_buffer, prefix)) if is_new else plan.bind
                self._bind(bind, name, child, owner, attribute)
        for prefix, entries in self._saved_scales.items():
            plan.actions.append(partial(quantized.put_scales, view.owners[prefix], entries))
        if view.may_be_partitioned:
            plan.actions.append(partial(partitions.release_gathered, view.parameters.values()))
        if view.self_loading or self._loading.is_needed:
            plan.actions.append(self._loading.run)
        plan.actions += self._after
        if "adapters" in node:
            plan.actions.append(partial(adapters.note_restored, node, view))
        metrics.plan_restore(plan, view, node, path)
        if view.engine is not None:
            deepspeed.EnginePlan(plan, view, path).make(node.get("engine"), node["state"])
        elif "engine" in node and plan.is_training and not plan.leaves(join(path, ENGINE), ABSENT, is_saved=True):
            plan.unclaimed.append(join(path, ENGINE))
        if plan.is_rehearsal:
            for text in gaps.in_module(plan.tracked, view, node):
                plan.refuse(path, text)
        elif plan.is_training and plan.layout.size == plan.layout.saved_size:
            for prefix, wrapper in view.wrappers.items():
                if node["ddp"].get(prefix, {}).get("ranks") == wrapper.process_group.size():
                    plan.joint_actions.append(
                        partial(self._restore_ddp, wrapper, node["ddp"][prefix], ddp.HookStates(wrapper))
                    )

    def _do_without(self, name: str) -> None:
        """For an entry that the checkpoint lacks."""
        plan, where = self._plan, f"{self._path}/{name}"
        if self._node.get("partial") and not getattr(self._view.parameters.get(name), "requires_grad", False):
            plan.outcomes["left"][f"the frozen base of {self._path}"] = None
        elif not plan.leaves(where, self._view.entry(name)[0], is_saved=False):
            if name in self._loose or not self._is_left_to_module(name):
                plan.refuse(where, MISSING)
            self._loading.withheld.add(name)

    def _is_left_to_module(self, name: str) -> bool:
        """For a name that only one side has: whether the module's own code is to judge that."""
        is_own = name.startswith(self._view.self_loading)
        self._plan.may_be_lenient |= is_own
        return is_own and self._plan.terms.is_lenient

    def _bind(self, bind: Callable[..., Any], name: str, child: Node, owner: Any, attribute: str) -> None:
        plan, view, where = self._plan, self._view, f"{self._path}/{name}"
        is_known = name in view.raw_names or name in view.buffers
        if plan.is_cutting:
            live = view.entry(name)[0] if is_known else self._loose.get(name, ABSENT)
            if plan.leaves(where, live, is_saved=True):
                return
        if name in self._loose:
            bind(child, self._loose[name], where, DIRECT)
        elif (prefix := self._scales.get(name)) is not None:
            self._saved_scales.setdefault(prefix, {})[name[len(prefix) :]] = bind(child, ABSENT, where, COPY)
        elif is_known:
            self._bind_entry(bind, name, child, where)
        elif name in self._node["buffers"]:  # one that forward() registers
            is_tensor = child is None or (any(arrays_in(child)) and type_of(child) != "list")
            if owner is not None and plan.is_training and is_tensor and not hasattr(owner, attribute):
                value = bind(child, ABSENT, where, STATE)
                self._after.append(lambda: owner.register_buffer(attribute, resolved(value), persistent=False))
        elif self._is_left_to_module(name):
            self._loading.values[name] = bind(child, ABSENT, where, COPY)
        else:
            plan.unclaimed.append(where)

    def _bind_entry(self, bind: Callable[..., Any], name: str, child: Node, where: str) -> None:
        plan, view, node = self._plan, self._view, self._node
        live, own = view.entry(name)
        is_buffer = name in view.buffers and (own is not None or live is None)
        if is_buffer and name in node["buffers"] and not plan.is_training and type_of(child) == "each":
            return
        if id(view.parts.get(name, own)) in self._growing:
            child = _grown(plan, child, live, where)
        if name in view.parts:
            bind(child["value"] if type_of(child) == "graded" else child, live, where, DIRECT)
            self._flat_gradients.bind(view.parts[name], child, where)
            return
        is_persistent = name in node["state"] or name in view.raw_names
        is_grown = id(own) in self._growing or (plan.is_growing and plan.surgery.grow.match(where))
        if name.startswith(view.self_loading) and is_persistent and not (is_grown or partitions.is_partitioned(own)):
            self._loading.values[name] = bind(child, _template(live), where, COPY)
            return
        is_strict = own is not None and (name in view.parameters or (name in node["state"] and not plan.is_training))
        value = bind(child, live, where, DIRECT if is_strict else STATE if is_buffer else COPY)
        if is_buffer:
            if id(own) in view.cast_buffers:
                plan.actions.append(partial(_cast_into, own, value))
            elif value is not live or name.startswith(view.self_loading):
                replace = partial(_replace_buffer, view.buffers[name], value)
                (plan.actions if is_persistent else self._after).append(replace)
        elif own is None:
            self._loading.values[name], self._loading.is_needed = value, True
            if name in view.parameters and getattr(value, "shape", live.shape) != live.shape:
                plan.refuse(where, "has another shape or type here than in the checkpoint")
            elif name not in view.parameters and name not in view.buffers and not self._is_extra_state(name):
                plan.refuse(where, "is in the module's state_dict(), but its load_state_dict() has no place for it")

    def _is_extra_state(self, name: str) -> bool:
        prefix, found, _ = name.rpartition("_extra_state")
        owner = self._view.owners.get(prefix) if found else None
        is_taken = owner is not None and type(owner).set_extra_state is not Module.set_extra_state
        return is_taken or name.startswith(self._view.self_loading)

    def _new_buffer(self, prefix: str, node: ArrayNode) -> Any:
        """A buffer that was on the device of its module's parameters goes where they are now."""
        saved, parameters = self._saved, self._view.parameters
        names = [name for name in parameters if name in saved]
        if not names or node["library"] != "torch" or node.get("sharded"):
            return None
        nearest = next((name for name in names if name.startswith(f"{prefix}.")), names[0])
        if any(each.get("device", "cpu") == node.get("device", "cpu") for each in arrays_in(saved[nearest])):
            return tensors.allocate(node, node["shape"], parameters[nearest].device)
        return None

    def _restore_ddp(self, wrapper: Any, node: Node, hooks: ddp.HookStates) -> None:
        is_collective = self._plan.terms.torch_ranks.issuperset(ddp.ranks_of(wrapper))
        if warning := ddp.restore_ddp(wrapper, node, self._view.parameters, is_collective, hooks):
            self._plan.warnings.append(f"{self._path}: {warning}")


def _grown(plan: RestorePlan, node: Node, live: Any, path: str) -> Node:
    if type_of(node) != "graded":
        return plan.grow(node, live, path) if type_of(node) == "array" else node
    return node | {"value": _grown(plan, node["value"], live, path)}


def _template(live: Any) -> Any:
    """What shows a copy's device and sharding, and will not itself be filled."""
    if not isinstance(live, torch.Tensor):
        return live
    return ABSENT if torch.nn.parameter.is_lazy(live) or live.is_meta else live.detach()


def _cast_into(buffer: Any, value: Any) -> None:
    buffer.data = resolved(value).to(buffer)


def _replace_buffer(place: tuple[Any, str], value: Any) -> None:
    owner, attribute = place
    present, value = owner._buffers[attribute], resolved(value)
    owner._buffers[attribute] = value if present is None or value is None else value.to(present.device)
