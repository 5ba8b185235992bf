"""The tracked state as one short text for each path, equal in two processes only if the bits are."""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from relume._drill.trace import as_path
from relume._engine.job.job import Job
from relume._format.container import read_blocks
from relume._script import forgotten
from relume._state import tree
from relume._state.generators import encode_globals
from relume._state.memory import Memory
from relume._state.nodes import ABSENT, GLOBALS, join, type_of
from relume._state.registry import describe
from relume._storage import Bytes

_MAX_ITEMS = 16
_MAX_LETTERS = 60


def _json_checksum(value: Any) -> str:
    return f"#{xxhash.xxh3_64_hexdigest(json.dumps(value).encode())}"


def _array_text(dtype: str, shape: Sequence[int], pieces: Iterable[Memory]) -> str:
    checksum = xxhash.xxh3_64()
    data: Bytes = np.empty(0, np.uint8)
    for memory in pieces:
        for data in read_blocks(memory.view, memory.size_bytes):
            checksum.update(data.data)
    if len(data) and all(length == 1 for length in shape) and dtype in ("float32", "float64", "int32", "int64"):
        return f"{dtype}{list(shape) or ''} {data.view(dtype)[0]}"
    return f"{dtype}{list(shape)} #{checksum.hexdigest()}"


class Checksums:
    """The tracked state of this process's Checkpointers at one instant, by path."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.state: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        self.saved: dict[int, Any] = {}
        """By `id`, the objects that a save would meet."""
        self._ignored = [(job.tracking.ignored, job.tracking.accounted_for) for job in jobs]
        self._arrays: dict[str, str] = {}
        spans: list[tuple[str, int, int, str]] = []
        for number, job in enumerate(jobs):
            prefix = f"(checkpointer {number + 1})/" if number else ""
            # Not the job's snapshot, which keeps only this rank's share of a replicated array.
            capture, snapshot = job.tracking.capture([])
            for array, value in capture.arrays.values():
                node, live = array.nodes[0], describe(value)
                self._arrays[array.key] = _array_text(node["dtype"], node["shape"], (each for _, each in array.blocks))
                if live is not None and live.span is not None:
                    spans.append((str(live.span[0]), *live.span[1:], prefix + array.key))
            for name, node in snapshot.trees.items():
                self._flatten(node, prefix + name)
            self.state |= {f"{GLOBALS}/{name}": _json_checksum(each) for name, each in encode_globals().items()}
            self.objects |= {prefix + name: value for name, value in job.tracking.objects.items()}
            self.saved |= capture.met
        self.names = {id(value): name for name, value in self.objects.items()}
        self._spans = sorted(spans)
        # For each span, the one up to it that reaches furthest.
        self._furthest = list(itertools.accumulate(self._spans, lambda *two: max(two, key=lambda span: span[::2])))

    def ignores(self, key: str, kind: str) -> bool:
        """Whether the script has answered for a variable, under any name that it may have given."""
        where, _, name = key.partition(":")
        paths = (as_path(name), forgotten.as_path(name), f"{where[:-3]}/{as_path(name)}")
        # That `on_event` mentions an object does not make it a log.
        return any(each[kind == "value"].match(path) for each in self._ignored for path in paths)

    def path_of(self, array: Any) -> str | None:
        """The path of a tracked array that shares memory with that one."""
        if (live := describe(np.asarray(array) if isinstance(array, np.ndarray) else array)) is None or not live.span:
            return None
        device, start, end = str(live.span[0]), *live.span[1:]
        index = bisect.bisect_left(self._spans, (device, end)) - 1
        if index >= 0 and (found := self._furthest[index])[0] == device and found[2] > start:
            return str(found[3])
        return None

    def _flatten(self, node: Any, path: str) -> None:
        kind, inside = type_of(node), tree.children(node)
        most = {"dict": 1024, **dict.fromkeys(("list", "tuple", "deque"), _MAX_ITEMS)}.get(kind or "", len(inside))
        if (not inside and kind not in ("fields", "module")) or (len(inside) > most and not any(tree.arrays_in(node))):
            self.state[path] = self._leaf(node)
            return
        for part, key, child in inside:  # DDP's bucket order is no child: it shows in the parameters
            # Whether a used gradient is stored depends on how long this process has seen the loop.
            if part != "gradient" or (type(child) is dict and not node.get("spent")):
                name = f"{path}/{key}" if kind == "optimizer" else join(path, tree.describe(key))
                self._flatten(child, path if key is ABSENT else name)

    def _leaf(self, node: Any) -> str:
        kind = node["type"] if type(node) is dict else None
        if kind == "array":
            return self._arrays[node["key"]]
        if kind == "appended":  # each launch finds the rows of the one before
            return "a file"
        if kind == "generator":
            return f"generator {_json_checksum(node)}"
        if kind == "scalar" or kind == "float":
            return f"{tree.describe(node)} {_json_checksum(node)}"
        text = json.dumps(node) if kind or type(node) is list else repr(node)
        return text if len(text) <= _MAX_LETTERS else f"{text[: _MAX_LETTERS - 20]}… {_json_checksum(text)}"
