"""torch's pickled tensors and values, as views of the file's storages."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from relume._convert.importers import numpy_values
from relume._convert.importers.pickles import Call, name_of
from relume._convert.importers.rebuilding import Build, Builder, Rebuilder, of_arguments
from relume._convert.importers.source import LazyTensor, Unread, UnreadTensor
from relume._format.document import FormatError
from relume._format.manifest import check_extent
from relume._state.handlers.torch.tensors import DTYPES, describe
from relume._state.memory import Memory
from relume._storage import Bytes

_LEGACY_TYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8"},
    **{"ComplexDouble": "complex128", "ComplexFloat": "complex64", "QInt32": "qint32", "QInt8": "qint8"},
    **dict.fromkeys(("QUInt8", "QUInt4x2", "QUInt2x4"), "quint8"),
}
_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")


class Storage(Unread):
    """The bytes that tensors are views of. On its own, it is left out."""

    def __init__(self, data: Bytes, dtype: torch.dtype) -> None:
        super().__init__("a bare storage")
        self.data, self.dtype = data, dtype


def storage_dtype(kind: str | None) -> torch.dtype:
    """The dtype of a class such as `torch.cuda.FloatStorage`."""
    name = (kind or "").rpartition(".")[2].removesuffix("Storage")
    if name not in _LEGACY_TYPES:
        raise FormatError(f"it has a storage of the unknown type {name[:40]}")
    return DTYPES[_LEGACY_TYPES[name]]


def lazy_of(tensor: torch.Tensor) -> LazyTensor:
    """A tensor that is in memory, in the form of one that is not."""
    live = describe(tensor.detach())
    [(offset, memory)] = live.blocks
    return LazyTensor(live.dtype, live.item_bytes, live.shape, [((offset, live.shape), memory.read)])


def tensor_of(lazy: LazyTensor) -> torch.Tensor:
    """The reverse of `lazy_of`."""
    whole = torch.empty(lazy.shape, dtype=DTYPES[lazy.dtype])
    [(_, memory)] = describe(whole).blocks
    for box, read in lazy.pieces if lazy.size_bytes else ():
        part = memory.part(box)
        data = np.empty(part.size_bytes, np.uint8) if part.flat is None else part.flat
        read(0, data)
        if part.flat is None:
            part.write(0, data)
    return whole


class Views:
    """A maker of lazy tensors over a file's storages. The same memory gives the same tensor."""

    def __init__(self, is_swapped: bool) -> None:
        """`is_swapped` says that the file has another byte order than this machine."""
        self._is_swapped = is_swapped
        self._known: dict[Hashable, LazyTensor] = {}

    def view(
        self, storage: Storage, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: Any = None
    ) -> LazyTensor:
        """The tensor at `offset` in a storage, with both that and `strides` counted in items."""
        dtype = dtype or storage.dtype
        shape, item_bytes = list(shape), dtype.itemsize
        check_extent(shape)
        last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if prod(shape) and (min((offset, *strides)) < 0 or (last + 1) * item_bytes > len(storage.data)):
            raise FormatError("a tensor does not lie inside its storage")
        if not prod(shape):
            return LazyTensor.whole(dtype, item_bytes, shape, lambda start, out: None)
        identity = (storage.data.ctypes.data + offset * item_bytes, dtype, *shape, *strides)
        if identity not in self._known:
            steps = [stride * item_bytes for stride in strides]
            array: np.ndarray = np.ndarray(shape, f"V{item_bytes}", storage.data, offset * item_bytes, steps)
            if self._is_swapped:
                word = f"u{item_bytes // 2 if dtype.is_complex else item_bytes}"
                array = array.copy().reshape(-1).view(word).byteswap().view(array.dtype).reshape(shape)
            self._known[identity] = LazyTensor.whole(dtype, item_bytes, shape, Memory.of(array).read)
        return self._known[identity]

    def _from_state(self, call: Call, build: Build) -> Any:
        """Before version 0.4, tensors and variables were made empty and then given their state."""
        if call.state is None:
            return build(call.arguments[0])
        return self.view(*build(call.state)) if len(call.state) == 4 else build(call.state[0])

    def rebuilder(self, own: Mapping[str, Builder]) -> Rebuilder:
        """For one pickle. `own` has the builders of its storages."""
        old = [f"torch.{device}{kind}Tensor" for kind in _LEGACY_TYPES for device in ("", "cuda.")]
        builders = {
            **own,
            **dict.fromkeys((*_PLAIN_TENSORS, *old), self._from_state),
            "torch._utils._rebuild_tensor": of_arguments(self.view),
            # The last argument has the flags. In the third version, a dtype comes before them.
            "torch._utils._rebuild_tensor_v2": of_arguments(lambda *it: _resolved(self.view(*it[:4]), *it[6:])),
            "torch._utils._rebuild_tensor_v3": of_arguments(
                lambda *it: _resolved(self.view(*it[:4], *it[6:7]), *it[7:])
            ),
        }
        constants = {f"torch.{name}": dtype for name, dtype in DTYPES.items()}
        return Rebuilder(numpy_values.BUILDERS | _BUILDERS | builders, constants)


def _resolved(tensor: LazyTensor, flags: dict[str, bool] | None = None) -> LazyTensor:
    """torch keeps a conjugate or a negative as a flag on the stored values."""
    if not flags or not (flags.get("conj") or flags.get("neg")):
        return tensor
    values = tensor_of(tensor)
    values = values.conj_physical() if flags.get("conj") else values
    return lazy_of(-values if flags.get("neg") else values)


def _first(call: Call, build: Build) -> Any:
    return build(call.arguments[0])


def _subclass(call: Call, build: Build) -> Any:
    function, kind, arguments, state = call.arguments
    if name_of(kind) not in _PLAIN_TENSORS and (state or "wrapper" in function.name):
        advice = ", so one rank's part; save the whole with DCP" if kind.name.endswith(".DTensor") else ""
        return UnreadTensor(kind.name + advice)
    return build(function(*arguments))


def _sparse(call: Call, build: Build) -> Any:
    layout, parts = call.arguments
    if layout.arguments != ("torch.sparse_coo",):
        return UnreadTensor(f"a tensor in the layout {layout.arguments[0]}")
    indices, values, shape, *rest = build(parts)
    is_coalesced = rest[0] if rest else None
    return torch.sparse_coo_tensor(
        tensor_of(indices), tensor_of(values), shape, check_invariants=True, is_coalesced=is_coalesced
    )


def _generator(call: Call, build: Build) -> torch.Generator:
    if build(call.arguments[0]).type != "cpu":
        raise ValueError("it needs its device")
    generator = torch.Generator()
    generator.set_state(tensor_of(build(call.state[-1])))
    return generator


def _from_device(data: Any, dtype: torch.dtype, *others: Any) -> LazyTensor:
    """Some devices save a copy on the host, perhaps in a wider dtype."""
    return lazy_of((torch.from_numpy(data.copy()) if isinstance(data, np.ndarray) else tensor_of(data)).to(dtype))


_BUILDERS: dict[str, Builder] = {
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler": lambda call, build: build(call.state),
    "torch.Size": of_arguments(torch.Size),
    "torch.device": of_arguments(torch.device),
    "torch._C.Generator": _generator,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": of_arguments(_from_device),
    "torch._utils._rebuild_device_tensor_from_numpy": of_arguments(_from_device),
    "torch._utils._rebuild_xla_tensor": of_arguments(_from_device),
    "torch._utils._rebuild_meta_tensor_no_storage": lambda call, build: UnreadTensor("a meta tensor, with no values"),
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_qtensor": lambda call, build: UnreadTensor("a quantized tensor"),
    "torch._utils._rebuild_sparse_tensor": _sparse,
}
