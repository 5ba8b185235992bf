"""What a job holds at each step, and whether a checkpoint's files hold that. They are read with no engine code."""

import json
from functools import lru_cache

import numpy as np
import xxhash

import relume

BLOCK_BYTES = 1024


@lru_cache(maxsize=256)
def _numbers(seed, count):
    return (np.arange(count, dtype=np.uint32) + np.uint32(seed * 7919)) * np.uint32(2654435761)


@lru_cache(maxsize=256)
def _slowly(step, count):
    return _numbers(2, count) + (np.arange(count, dtype=np.uint32) // 4 + np.uint32(step)) // 50


def _arrays(setup, step):
    arrays = {"rows": _numbers(step, 90 * setup.ranks)}
    if setup.has_replica:
        arrays["stats/replica"] = _numbers(step + 1, 260)
    if setup.has_frozen:
        arrays["frozen"] = _numbers(1 if step else 0, 800 * setup.ranks)
    if setup.has_deltas:
        # One row in fifty changes. The frozen part moves now and then, so that it is shared as a delta too.
        arrays["table"] = _slowly(step, 500 * setup.ranks)
        arrays |= {"frozen": _slowly(step and 1 + step // 3, 800 * setup.ranks)} if setup.has_frozen else {}
    return arrays


def state_at(setup, step, rank, size):
    """What a rank holds after `step`. No two saves in a world have the same step."""
    state = {"stats": {"step": step}}
    if setup.has_deltas:  # so that a file may be longer or shorter than its base
        state["stats"]["text"] = "x" * (step * 137 % 401)
    for name, whole in _arrays(setup, step).items():
        if name == "stats/replica":
            state["stats"]["replica"] = whole.copy()
        else:
            first, last = (len(whole) * each * (each + 9) // (size * (size + 9)) for each in (rank, rank + 1))
            state[name] = relume.Shard(whole[first:last].copy(), offset=(first,), shape=whole.shape)
    return state


def overwrite(state, new):
    """In place, so that a save which still reads the arrays gets the wrong values."""
    for name, value in new.items():
        if name != "stats":
            state[name].local[:] = value.local
    state["stats"] |= {name: value for name, value in new["stats"].items() if name != "replica"}
    if "replica" in new["stats"]:
        state["stats"]["replica"][:] = new["stats"]["replica"]


def bits(state):
    shards = [each.local.tobytes() for name, each in state.items() if name != "stats"]
    return shards, {name: np.asarray(each).tobytes() for name, each in state["stats"].items()}


def flaw(setup, record, contents):
    """What is wrong with a checkpoint, given what was written under each name."""
    arrays = _arrays(setup, record["step"])
    unseen = {name: np.ones(len(whole), bool) for name, whole in arrays.items()}
    for name, _, body_bytes, *_ in (file for files in record["ranks"] for file in files):
        if name not in contents:
            return None  # whether a checkpoint is whole is another rule
        body, index = contents[name][:body_bytes], contents[name][body_bytes:]
        blocks = (body[at : at + BLOCK_BYTES] for at in range(0, body_bytes, BLOCK_BYTES))
        if b"".join(map(xxhash.xxh3_128_digest, blocks)) != index:
            return f"{name} fails its own checksums"
        start = 8 + int.from_bytes(body[:8], "little")
        for title, tensor in json.loads(body[8:start]).items():
            key, _, offset = title.partition("@")
            if key in arrays:
                rows = slice(int(offset or 0), int(offset or 0) + tensor["shape"][0])
                if body[start:][slice(*tensor["data_offsets"])] != arrays[key][rows].tobytes():
                    return f"{name} holds other values of {key}"
                unseen[key][rows] = False
    return next((f"no file holds all of {key}" for key, rows in unseen.items() if rows.any()), None)
