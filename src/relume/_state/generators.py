"""What all random generators share: their nodes, new streams for new ranks, and the global ones."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import xxhash

from relume._format.document import dumps
from relume._state import registry
from relume._state.nodes import Node


class GeneratorHandler(registry.TypeHandler):
    """One library's generators. A node's "kind" is a family, then perhaps a colon and a variety."""

    def encode(self, generator: Any) -> Node:
        raise NotImplementedError

    def checksum(self, generator: Any) -> str:
        """A short text that tells its state. Every step asks for it."""
        return xxhash.xxh32_hexdigest(repr(self.encode(generator)).encode())

    def kind_of(self, generator: Any) -> str:
        raise NotImplementedError

    def create(self, kind: str) -> Any:
        raise NotImplementedError

    def restore(self, generator: Any, node: Node) -> None:
        raise NotImplementedError

    def reseed(self, generator: Any, source: Any, rank: int) -> None:
        """Start a stream that only `source` (any JSON) and `rank` decide."""
        generator.seed(seed_for(self.kind_of(generator), source, rank))

    def globals(self, wanted: Collection[str], objects: Mapping[str, Any] | None) -> dict[str, Any]:
        """The library's global generators, by name: those in use, and those `wanted`.

        Those of the devices that hold `objects` also get second names, which do not depend on the devices' indexes.
        """
        raise NotImplementedError

    def capture(self, capture: Any, value: Any, path: str) -> Node:
        return node_of(self, value)

    def decode(self, decoder: Any, node: Node, path: str) -> Any:
        self.restore(generator := self.create(node["kind"]), node)
        return generator

    def plan_restore(self, plan: Any, node: Node, live: Any, path: str, place: int) -> Any:
        layout = plan.layout
        if not self.matches(live) or self.kind_of(live) != node["kind"] or not plan.may_keep(live, place):
            live = self.create(node["kind"])
        if layout.rank >= layout.saved_size and (layout.saved_size == 1 or "own" in node):
            plan.actions.append(partial(self.reseed, live, node["state"], layout.rank))
        else:
            plan.actions.append(partial(self.restore, live, node))
        return live


def seed_for(kind: str, source: Any, rank: int) -> int:
    return xxhash.xxh3_128_intdigest(dumps([kind, source, rank]).encode())


def node_of(handler: GeneratorHandler, generator: Any) -> Node:
    return {"type": "generator", "kind": handler.kind_of(generator), **handler.encode(generator)}


def global_generators(
    wanted: Collection[str] = (), objects: Mapping[str, Any] | None = None
) -> Iterator[tuple[str, GeneratorHandler, Any]]:
    for handler in reversed(registry.handlers()):
        if isinstance(handler, GeneratorHandler):
            yield from ((name, handler, each) for name, each in handler.globals(wanted, objects).items())


def encode_globals(objects: Mapping[str, Any] | None = None) -> dict[str, Node]:
    """The state of the global generators. With the tracked `objects`, a device's can follow them to another."""
    return {name: node_of(handler, generator) for name, handler, generator in global_generators((), objects)}


def restore_globals(saved: dict[str, Node], objects: Mapping[str, Any] | None = None) -> list[str]:
    """The reverse of `encode_globals`. Returns a warning for each of the job's devices that gets no state."""
    restored, needed = set(), []
    for name, handler, generator in global_generators(saved, objects):  # a role comes last, and so wins over an index
        if name in saved:
            handler.restore(generator, saved[name])
            restored.add(str(generator))
        elif "#" in name:
            needed.append(str(generator))
    return [
        f"the checkpoint has no random state for {device}, so its stream starts from the script's seed"
        for device in needed
        if device not in restored
    ]


def reseed_globals(source: Any, rank: int) -> None:
    """Give a rank that the checkpoint did not have streams of its own."""
    for name, handler, generator in global_generators():
        handler.reseed(generator, [source, name], rank)
