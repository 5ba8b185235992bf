"""Plain values, buffers and Python's generator, and the order in which Python's own kinds are asked for."""

from __future__ import annotations

import array
import mmap
import random
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np

from relume._format.document import FormatError
from relume._state import registry, values
from relume._state.arrays import ArrayInfo, Itself, describe_numpy
from relume._state.capture import Capture
from relume._state.decode import Decoder
from relume._state.generators import GeneratorHandler
from relume._state.handlers import code, containers, made, objects, outputs, reduced, registered, subclasses
from relume._state.handlers.stateful import StatefulHandler
from relume._state.nodes import ABSENT, ArrayNode, Node, UnknownTypeError
from relume._state.restore_plan import RestorePlan

_INLINE_BYTES = 64 << 10


class PlainHandler(registry.TypeHandler):
    """Numbers, strings, dates and the like. Long bytes are stored as an array."""

    types = values.TYPES
    names = (*values.NAMES, "long bytes")
    is_immutable, has_identity = True, False

    def matches(self, value: Any) -> bool:
        return isinstance(value, (np.generic, np.dtype)) or values.encode(value) is not ABSENT

    def capture(self, capture: Capture, value: Any, path: str) -> Node:
        if type(value) is bytes and len(value) > _INLINE_BYTES:
            return {"type": "long bytes", "array": capture.array(np.frombuffer(value, np.uint8), path)[0]}
        node = values.encode(value)
        return capture.once(reduced.HANDLER, value, path) if node is ABSENT else node  # a time in a zone

    def decode(self, decoder: Decoder, node: Node, path: str) -> Any:
        return decoder.value(node["array"], path).tobytes() if node["type"] == "long bytes" else values.decode(node)

    def plan_restore(self, plan: RestorePlan, node: Node, live: Any, path: str, place: int) -> Any:
        if node["type"] != "long bytes":
            return values.decode(node, live)
        found = plan.detach(node["array"], path)
        return b"" if found is ABSENT else found.tobytes()


class RandomHandler(GeneratorHandler):
    """`random.Random`, and the module's own."""

    names = ("generator python",)

    def matches(self, value: Any) -> bool:
        return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)

    def kind_of(self, generator: Any) -> str:
        return "python"

    def encode(self, generator: Any) -> Node:
        version, words, spare = generator.getstate()
        return {"state": [version, list(words), spare]}

    def checksum(self, generator: Any) -> str:
        return f"{hash(generator.getstate()[1]) & 0xFFFFFFFF:08x}"

    def create(self, kind: str) -> Any:
        return random.Random()

    def restore(self, generator: Any, node: Node) -> None:
        version, words, spare = node["state"]
        generator.setstate((version, tuple(words), spare))

    def globals(self, wanted: Collection[str], objects: Any) -> dict[str, Any]:
        return {"python": random}


def _is_read_only(value: Any) -> bool:
    """Such a buffer could only come back as a bytearray."""
    return not isinstance(value, (memoryview, mmap.mmap)) and memoryview(value).readonly


class _Buffers(registry.Arrays):
    """The buffer protocol, as a library of arrays."""

    def describe(self, value: Any) -> ArrayInfo:
        if _is_read_only(value):
            raise UnknownTypeError(type(value), "is a read-only array of a library that Relume doesn't know")
        view = memoryview(value)
        if not view.c_contiguous:
            return describe_numpy(np.asarray(view))
        info = describe_numpy(np.frombuffer(view, np.uint8) if view.nbytes else np.empty(0, np.uint8))
        info.library = f"array:{value.typecode}" if isinstance(value, array.array) else "buffer"
        info.identity = (info.identity, info.library) if view.nbytes else Itself(value)
        return info

    def allocate(self, node: ArrayNode, shape: Sequence[int], like: Any = ABSENT, tracked: Any = None) -> Any:
        if node["item_bytes"] != 1:
            raise FormatError("an array has a dtype and an item size that do not match")
        is_typed = node["library"].startswith("array:")
        return array.array(node["library"][6:], bytes(prod(shape))) if is_typed else bytearray(prod(shape))


class BufferHandler(registry.TypeHandler):
    """Anything else that exposes its memory, such as a bytearray."""

    names = ("array buffer", "array array")
    arrays, has_identity = _Buffers(), False

    def matches(self, value: Any) -> bool:
        try:
            memoryview(value).release()
        except (TypeError, ValueError):
            return False
        return not isinstance(value, bytes)

    def is_essential(self, value: Any) -> bool:
        return _is_read_only(value)


_HANDLERS = (
    containers.ListHandler(),
    containers.DictHandler(),
    containers.SetHandler(set),
    containers.SetHandler(frozenset),
    containers.TupleHandler(),
    PlainHandler(),
    StatefulHandler(),
    made.MadeHandler(),
    outputs.OutputHandler(),
    code.CodeHandler(),
    subclasses.SubclassHandler(subclasses.PYTHONS),
    RandomHandler(),
    reduced.OwnReduceHandler(),
    objects.FieldsHandler(),
    registered.HANDLER,
    BufferHandler(),
    reduced.HANDLER,
)
LIBRARY = registry.Library(_HANDLERS)
