"""Tensors as raw memory, and new ones to a saved description."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from relume._format.manifest import MAX_AXES
from relume._state.arrays import ArrayInfo, Form, Plain, place
from relume._state.handlers.torch import devices
from relume._state.handlers.torch.wrappers import is_instance
from relume._state.memory import Addressed, Memory, host_view, in_words, word_bytes
from relume._state.nodes import ArrayNode, UnknownTypeError, UnsupportedError

DTYPES = {str(value)[6:]: value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def is_dtensor(value: Any) -> bool:
    """Whether it is a DTensor, without importing that part of torch."""
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def local_of(tensor: Any) -> Any:
    """The plain tensor that this rank holds."""
    return tensor._local_tensor if type(tensor) not in _PLAIN and is_dtensor(tensor) else tensor


def is_wrapper(tensor: Any) -> bool:
    """Whether it is a subclass that keeps its values in other tensors. A DTensor counts only through `local_of`."""
    return (
        type(tensor) not in _PLAIN and hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")
    )


def version_of(tensor: Any) -> int:
    """A count that writes in place raise."""
    version: int = tensor._version
    return version if type(tensor) in _PLAIN or not is_dtensor(tensor) else version + tensor._local_tensor._version


@lru_cache(maxsize=4096)
def _form(dtype: torch.dtype, shape: torch.Size, device: torch.device | None) -> Form | None:
    if _NAMES[dtype].startswith("q") or 0 in shape or len(shape) > MAX_AXES:
        return None
    return Form("torch", _NAMES[dtype], dtype.itemsize, tuple(shape), str(device or "cpu"))


def plain(tensor: torch.Tensor) -> Plain | None:
    """A plain tensor's form, address and memory. Each call into torch counts here."""
    try:
        if type(tensor) not in _PLAIN or tensor._base is not None or not tensor.is_contiguous():
            return None
        dtype, device = tensor.dtype, None if tensor.is_cpu else tensor.device
        form, address = _form(dtype, tensor.shape, device), tensor.data_ptr()
    except RuntimeError:  # it is sparse or nested
        return None
    if form is None or not address or tensor.is_neg() or (dtype.is_complex and tensor.is_conj()):
        return None
    if device is not None:
        return None if device.type == "mps" else (form, address, devices.DeviceMemory.of_tensor(tensor))
    # Not by `Tensor.numpy()`, which would forbid resizing the tensor ever after.
    return form, address, Addressed(form.shape, form.item_bytes, form.size_bytes, address, tensor.untyped_storage())


def describe(tensor: torch.Tensor) -> ArrayInfo:
    """A tensor's memory and layout."""
    if type(tensor) not in _PLAIN:
        if is_dtensor(tensor):
            from relume._state.handlers.torch.dtensors import describe_dtensor

            return describe_dtensor(tensor, describe(local_of(tensor)))
        if torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedError("is not allocated yet; run the lazy module once first")
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or not isinstance(
            tensor, torch.nn.Parameter
        ):
            raise UnknownTypeError(type(tensor), "is a tensor whose layout is unknown")
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise UnsupportedError("is quantized, nested or sparse but not COO; store its parts as plain tensors")
    is_on_host = tensor.is_cpu
    if not is_on_host and tensor.is_meta:
        raise UnsupportedError("is on the meta device, so not allocated yet; call to_empty() first")
    is_literal = not (tensor.is_conj() or tensor.is_neg())
    if not is_literal:
        tensor = tensor.detach().resolve_conj().resolve_neg()
    shape, dtype, item_bytes = tuple(tensor.shape), _NAMES[tensor.dtype], tensor.element_size()
    size_bytes, address = tensor.nbytes, tensor.data_ptr()
    if len(shape) > MAX_AXES:
        raise UnsupportedError(f"has more than {MAX_AXES} axes; reshape it")
    strides = None if tensor.is_contiguous() else tuple(step * item_bytes for step in tensor.stride())
    if not size_bytes:
        nothing = Memory(shape, item_bytes, np.empty(0, np.uint8))
        return ArrayInfo(
            "torch", dtype, nothing, (tensor.untyped_storage()._cdata, tensor.storage_offset(), shape, dtype)
        )
    if not address:
        raise UnsupportedError("has had its storage freed; allocate it again first, or stop tracking it")
    memory: Memory
    if not is_on_host:
        memory = devices.DeviceMemory.of_tensor(tensor)
    elif strides is None:
        memory = Addressed(shape, item_bytes, size_bytes, address, tensor.untyped_storage())
    else:
        word, extent = word_bytes(item_bytes), tuple(in_words(((), shape), item_bytes)[1])
        view = host_view(tensor.untyped_storage(), address, extent, f"=u{word}", (*strides, word)[: len(extent)])
        memory = Memory(shape, item_bytes, None, view)
    device = "cpu" if is_on_host else str(tensor.device)
    form = None if strides else _form(tensor.dtype, tensor.shape, None if is_on_host else tensor.device)
    if device.startswith("mps"):  # the address is that of a Metal object, and says nothing between two storages
        device, form = f"{device} {tensor.untyped_storage()._cdata}", None
    live = ArrayInfo("torch", dtype, memory, (address, form.name) if form else (address, shape, strides, dtype, device))
    live.is_fillable = is_literal
    base = tensor._base
    if base is not None and type(base) in _PLAIN and base.nbytes > size_bytes:
        live.facts["part"] = [address - base.data_ptr(), base.nbytes, *(step * item_bytes for step in tensor.stride())]
    place(live, device, address, strides)
    if not is_on_host:
        live.facts["device"] = tensor.device.type
    return live


def _dtype(name: str) -> torch.dtype:
    if name not in DTYPES or name.startswith("q"):
        raise UnsupportedError(f"has dtype {name[:60]}, which this torch does not know; upgrade torch")
    return DTYPES[name]


def allocate(node: ArrayNode, shape: Sequence[int], device: Any = None) -> torch.Tensor:
    """An unfilled tensor like the saved one, on `device` or on the kind that it was on."""
    order = node.get("order") or list(range(len(shape)))
    where = device or devices.available(node.get("device", "cpu"))
    return as_trained(torch.empty_permuted(shape, order, dtype=_dtype(node["dtype"]), device=where), node)


def view(allocation: torch.Tensor, offset: int, node: ArrayNode, strides: Sequence[int]) -> torch.Tensor | None:
    """A tensor like the saved one over a tensor of bytes. None unless its elements are aligned there."""
    dtype = _dtype(node["dtype"])
    size = dtype.itemsize
    if any(each < 0 or each % size for each in (offset, *strides)):
        return None
    elements = allocation[: len(allocation) // size * size].view(dtype)
    return as_trained(elements.as_strided(node["shape"], [each // size for each in strides], offset // size), node)


def as_trained(tensor: torch.Tensor, node: ArrayNode) -> torch.Tensor:
    """A new tensor, which gathers gradients if the saved one did."""
    if node.get("trains") == "parameter":
        return torch.nn.Parameter(tensor)
    return tensor.requires_grad_("trains" in node)


def allocate_like(tensor: torch.Tensor, node: ArrayNode) -> torch.Tensor:
    """A plain, unfilled tensor laid out and sharded like `tensor`, in the saved dtype."""
    if is_wrapper(local := local_of(tensor)):
        bare = torch.empty(local.shape, dtype=_dtype(node["dtype"]), device=local.device)
        return bare if local is tensor else spread_like(tensor, bare)
    return torch.empty_like(tensor, dtype=_dtype(node["dtype"]), requires_grad=False)


def spread_like(dtensor: Any, local: Any) -> Any:
    """A DTensor with the layout of `dtensor`, around `local`."""
    layout = dtensor.device_mesh, dtensor.placements
    return type(dtensor).from_local(local, *layout, run_check=False, shape=dtensor.shape, stride=dtensor.stride())


def overwrite(tensor: torch.Tensor, value: Any) -> None:
    """Copy a tensor, an array or a number into `tensor`."""
    with torch.no_grad():
        tensor.copy_(value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value)))


def owns_its_memory(tensor: Any) -> bool:
    """Whether no other tensor, array or autograd graph can still reach this one's memory."""
    try:
        uses = torch._C._storage_Use_Count
        alone: Any = torch.empty(1, device="cpu")
        return bool(
            type(tensor) in _PLAIN
            and tensor._use_count() <= alone._use_count()
            and tensor.untyped_storage().resizable()
            and uses(tensor.untyped_storage()._cdata) <= uses(alone.untyped_storage()._cdata)
        )
    except (AttributeError, RuntimeError):
        return False
