"""NumPy's arrays and generators, and `Shard`."""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash

from relume._format.document import FormatError
from relume._format.manifest import ALL_RANKS
from relume._state import registry
from relume._state.arrays import ArrayInfo, describe_numpy, numpy_dtype
from relume._state.generators import GeneratorHandler, seed_for
from relume._state.handlers import numpy_parts
from relume._state.handlers.subclasses import Base, SubclassHandler
from relume._state.nodes import ABSENT, ArrayNode, Node, UnsupportedError
from relume._state.shard import Shard, _id_array, _misfit

_FAMILIES = ("Generator", "RandomState", "BitGenerator")
_TWISTER_BYTES = 625 * 4  # its words, and its place among them
BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class _Arrays(registry.Arrays):
    """NumPy, as a library of arrays."""

    def describe(self, value: Any) -> ArrayInfo:
        return describe_numpy(value)

    def allocate(self, node: ArrayNode, shape: Sequence[int], like: Any = ABSENT, tracked: Any = None) -> Any:
        dtype, order = numpy_dtype(node["dtype"]), node.get("order") or range(len(shape))
        if node["item_bytes"] != dtype.itemsize:
            raise FormatError("an array has a dtype and an item size that do not match")
        block = np.empty([shape[axis] for axis in order], dtype)
        return block.transpose(np.argsort(order)) if "order" in node else block

    def assign(self, plan: Any, value: Any, live: Any) -> Any:
        if np.shape(value) != live.shape or not live.flags.writeable:
            return value
        plan.actions.append(partial(np.copyto, live, value, "unsafe"))
        return live

    def anchor(self, value: Any) -> Any:
        return value.base if isinstance(value.base, np.ndarray) else value

    def allocation(self, value: Any) -> tuple[Any, int] | None:
        whole = self.anchor(value).view(np.ndarray)
        whole = whole.transpose(np.argsort(whole.strides, kind="stable")[::-1])
        if not whole.flags.c_contiguous or not whole.flags.writeable or whole.dtype.hasobject:
            return None
        return whole.reshape(-1).view(np.uint8), whole.__array_interface__["data"][0]

    def view(self, allocation: Any, offset: int, node: ArrayNode, strides: Sequence[int]) -> Any:
        if not getattr(allocation, "is_cpu", True):
            return None
        return np.ndarray(node["shape"], numpy_dtype(node["dtype"]), np.asarray(allocation), offset, strides)

    def is_sole_owner(self, value: Any) -> bool:
        return value.base is None


class NumpyHandler(registry.TypeHandler):
    """NumPy arrays."""

    types = bases = (np.ndarray,)
    names, arrays, turn, has_identity = ("array numpy",), _Arrays(), 0, False


class _Shards(registry.Arrays):
    """Shards, as parts of the job's arrays."""

    def describe(self, value: Any) -> ArrayInfo:
        if value.local is None or getattr(value.local, "is_meta", False):
            raise UnsupportedError("is a Shard that is not allocated yet; allocate its local block first")
        if fault := _misfit(value):
            raise UnsupportedError(f"is a Shard, and {fault}")
        info = registry.describe(value.local)
        if info is None or info.mesh or info.library == "buffer" or registry.handler_of(value.local).is_immutable:
            raise UnsupportedError(
                "is a Shard whose local block is not a plain NumPy array or tensor; give it one, or track the block "
                "without a Shard"
            )
        info.shape = [int(length) for length in value.shape]
        info.facts = {"sharded": "shard", "device": info.facts.get("device", "cpu")}
        if value.ids is not None:
            value.ids = _id_array(value.ids) if not hasattr(value.ids, "dtype") else value.ids
            info.ids, info.facts["domain"] = registry.describe(value.ids), ALL_RANKS
            info.blocks = [([0] * len(info.shape), info.blocks[0][1])]
            info.identity = info.identity, info.ids and info.ids.identity, tuple(value.shape)
            return info
        info.blocks = [([int(start) for start in value.offset], info.blocks[0][1])]
        info.identity = info.identity, tuple(value.offset), tuple(value.shape)
        info.is_job_wide = True
        return info

    def assign(self, plan: Any, value: Any, live: Any) -> Any:
        if tuple(getattr(value, "shape", ())) != tuple(live.shape):
            raise UnsupportedError(f"is sharded here, so its reducer must give an array of shape {list(live.shape)}")
        lengths = zip(live.offset or (), live.local.shape, strict=False)
        box = tuple(slice(at, at + length) for at, length in lengths)
        plan.assign(value[box if live.ids is None else live.ids], live.local)
        return live


class ShardHandler(registry.TypeHandler):
    """A `Shard`, whose block may be of any library that can fill it in place."""

    types = bases = (Shard,)
    arrays, turn, has_identity = _Shards(), 0, False
    is_always_essential = True

    def capture(self, capture: Any, value: Any, path: str) -> Node:
        if numpy_parts.MASKED.matches(value):
            return numpy_parts.MASKED.capture(capture, value, path)
        return capture.array(value, path)[0]


class NumpyGeneratorHandler(GeneratorHandler):
    """NumPy's generators, old and new."""

    names = tuple(f"generator {family}" for family in _FAMILIES)

    def matches(self, value: Any) -> bool:
        return isinstance(value, tuple(getattr(np.random, family) for family in _FAMILIES))

    def kind_of(self, generator: Any) -> str:
        variety = type(_bits(generator)).__name__
        if variety not in BIT_GENERATORS:
            raise UnsupportedError(
                f"uses {variety}, a bit generator that is not NumPy's own; track a dict that holds its state instead"
            )
        return f"{next(each for each in _FAMILIES if isinstance(generator, getattr(np.random, each)))}:{variety}"

    def encode(self, generator: Any) -> Node:
        if isinstance(generator, np.random.RandomState):
            return {"state": _plain(generator.get_state(legacy=False))}
        seeds = getattr(_bits(generator), "seed_seq", None)  # what spawn() draws on
        more = {"seeds": _plain(seeds.state)} if isinstance(seeds, np.random.SeedSequence) else {}
        return {"state": _plain(_bits(generator).state), **more}

    def checksum(self, generator: Any) -> str:
        if type(bits := _bits(generator)) is np.random.MT19937:  # whose `state` takes ten times as long
            return xxhash.xxh32_hexdigest(ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES))
        return xxhash.xxh32_hexdigest(repr(bits.state).encode())

    def create(self, kind: str) -> Any:
        family, _, variety = kind.partition(":")
        if variety not in BIT_GENERATORS:
            raise FormatError("a generator is of an unknown kind")
        bits = getattr(np.random, variety)(0)
        return bits if family == "BitGenerator" else getattr(np.random, family)(bits)

    def restore(self, generator: Any, node: Node) -> None:
        state = node["state"]
        # NumPy indexes its tables with these unchecked.
        if not 0 <= state["state"].get("pos", 0) <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
            raise FormatError("a generator's position is out of range")
        if isinstance(generator, np.random.RandomState):
            generator.set_state(state)
            return
        if "seeds" in node and np.lib.NumpyVersion(np.__version__) >= "2.0.0":
            numpy_parts.check_seeds(node["seeds"])
            _bits(generator).__setstate__((state, np.random.SeedSequence(**node["seeds"])))
        _bits(generator).state = state

    def reseed(self, generator: Any, source: Any, rank: int) -> None:
        fresh = type(_bits(generator))(seed_for(self.kind_of(generator), source, rank))
        is_legacy = isinstance(generator, np.random.RandomState)
        self.restore(generator, self.encode(np.random.RandomState(fresh) if is_legacy else fresh))

    def globals(self, wanted: Collection[str], objects: Any) -> dict[str, Any]:
        return {"numpy": np.random.mtrand._rand}


def _bits(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or getattr(generator, "_bit_generator", generator)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    if isinstance(state, (tuple, list)):
        return [*map(_plain, state)]
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


_ARRAY = Base(np.ndarray, lambda value: np.ndarray.view(value, np.ndarray), None, lambda kind, base: base.view(kind))
_SUBCLASSES = SubclassHandler([_ARRAY], exact=[np.memmap])
LIBRARY = registry.Library(
    (ShardHandler(), *numpy_parts.HANDLERS, _SUBCLASSES, NumpyHandler(), NumpyGeneratorHandler()),
    info=lambda: {"numpy": np.__version__},
)
