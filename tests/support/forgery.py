"""Checkpoints as a stranger might write them: any content, under valid checksums.

`python -m tests.support.forgery FOLDER TRIALS [SEED]` fuzzes the readers, under caps on memory and CPU time.
"""

import collections
import copy
import dataclasses
import datetime
import enum
import fractions
import json
import logging
import os
import random
import resource
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import psutil
import xxhash

import relume
from relume._format.sizes import sizes
from relume._storage import Folder
from relume._storage.system import System
from tests.support.ranks import run_ranks


class _Unsynced(System):
    def sync_file(self, descriptor):
        pass


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Point:
    x: float = 0.0


def state(rank=0, size=1):
    count = 60 // size
    return {
        "rows": relume.Shard(np.ones((count, 2), np.float32), offset=(rank * count, 0), shape=(60, 2)),
        "stats": {
            "array": np.arange(6).reshape(2, 3).T,
            "buffer": bytearray(b"abc"),
            "plain": (1 << 70, float("nan"), b"x", 1j, np.float16(1), fractions.Fraction(1, 3), range(3)),
            "rare": [datetime.date(2020, 1, 1), Phase.WARM, Point(), np.dtype("i2"), Path("a")],
            "containers": [{1, 2}, collections.deque([1], 3), collections.Counter("a")],
            "numpy": [np.ma.array([1, 2], mask=[0, 1]), np.array([None, 1]), np.random.SeedSequence(1)],
            "generator": np.random.default_rng(1),
        },
    }


def checkpointer(folder, **options):
    return relume.Checkpointer(Folder(folder, _Unsynced()), background=False, **options)


def make_run(folder, size=1):
    """One checkpoint, of step 1. Three ranks give it parity and a guard."""

    def body(group):
        redundancy = "xor:3" if size == 3 else "none"
        with checkpointer(folder, group=group, node=f"node{group.rank}", redundancy=redundancy) as ckpt:
            ckpt.track(**state(group.rank, size))
            ckpt.save(1, metrics={"loss": 0.5}, tag="first")

    run_ranks(size, body)


def write_document(path, fields):
    text = fields if isinstance(fields, str) else json.dumps({k: v for k, v in fields.items() if k != "checksum"})
    rest = text[1:].encode()
    path.write_bytes(b'{"checksum":"%s",%s' % (xxhash.xxh3_128_hexdigest(rest).encode(), rest))


def forge_document(folder, pattern, change):
    """`change` alters the fields of the last file that matches, or returns text for its place."""
    path = max(folder.glob(pattern))
    fields = json.loads(path.read_bytes())
    text = change(fields)
    write_document(path, text if isinstance(text, str) else fields)
    return path


def forge_manifest(folder, change, rank=0, more_data=b""):
    """The same for a rank's manifest. `more_data` goes after the pieces that there are."""

    def rewrite(record):
        entry = record["ranks"][rank][0]
        name, header_bytes, body_bytes, manifest_bytes, _ = entry
        body = (folder / name).read_bytes()[:body_bytes]
        fields = json.loads(body[-manifest_bytes:])
        text = change(fields)
        manifest = (text if isinstance(text, str) else json.dumps(fields)).encode()
        body = body[:-manifest_bytes] + more_data + manifest
        index = b"".join(
            xxhash.xxh3_128_digest(body[at : at + sizes.block_bytes]) for at in range(0, len(body), sizes.block_bytes)
        )
        (folder / name).write_bytes(body + index)
        entry[:] = name, header_bytes, len(body), len(manifest), xxhash.xxh3_128_hexdigest(index)

    forge_document(folder, "commits/*.json", rewrite)


def resume(folder):
    with checkpointer(folder) as ckpt:
        ckpt.track(**state())
        return ckpt.resume()


def read_all(folder):
    checkpoint = relume.open(folder)
    return {name: checkpoint[name] for name in checkpoint}


READERS = (
    lambda folder: [repr(each) for each in relume.checkpoints(folder)],
    lambda folder: relume.open(folder).describe(),
    read_all,
    resume,
)
_NUMBERS = (0, 1, -1, 2, 7, 64, 1 << 20, 1 << 31, 1 << 33, 1 << 42, 1 << 56, 1 << 63, 10**30, 0.5, float("inf"), True)
_WORDS = (
    *("", "../outside", "/outside", "data/../../outside", "\0", "\ud800", "x" * 5000, "antigravity", "__class__"),
    *("array", "dict", "tuple", "fields", "each", "enum", "generator", "long bytes", "stateful", "range", "scalar"),
    *("object", "V2000000000", "U500000000", "(99999,99999)f8", '[["a","O"]]', "buffer", "array:d", "shard"),
)


def _slots(node, found):
    """Every place in a tree, but only the ends of a long list."""
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)) if len(node) < 20 else (0, -1):
            found.append((node, key))
            _slots(node[key], found)
    return found


def mutate(tree, chance):
    for _ in range(chance.choice((1, 1, 1, 2, 4))):
        slots = _slots(tree, [])
        node, key = chance.choice(slots)
        value, move = node[key], chance.random()
        if move < 0.1:
            del node[key]
        elif move < 0.25:
            other, other_key = chance.choice(slots)
            node[key] = copy.deepcopy(other[other_key])
        elif move < 0.35:
            node[key] = chance.choice((None, [], {}, [value], "1", 1, json.loads("[" * 150 + "]" * 150)))
        elif isinstance(value, (int, float)):
            node[key] = chance.choice((*_NUMBERS, value + 1, value - 1, value + 8, value * 2))
        elif isinstance(value, list):
            node[key] = chance.choice((value[::-1], value[1:], copy.deepcopy(value) + value))
        elif isinstance(value, str):
            node[key] = chance.choice((*_WORDS, value.replace("0", "9"), value.replace("1", "0"), f"../{value}"))
        elif isinstance(value, dict):
            value[chance.choice(_WORDS)] = value.pop(chance.choice(list(value))) if value else 1


def _forge(folder, size, chance):
    def change(fields):
        mutate(fields, chance)

    target = chance.choice(["manifest"] * 4 + ["commits/*", "notes/*"] + ["data/*/guard-*"] * 2 * (size == 3))
    if target == "manifest":
        forge_manifest(folder, change, chance.randrange(size))
    else:
        forge_document(folder, target, change)
    if size == 3 and "guard" in target:  # so that the guard is used
        chance.choice(sorted(folder.glob("data/*/*.safetensors"))).unlink()
    return target


def _watch(run, offences):
    """Note each path outside `run` that is opened or changed, and each import that is not Relume's own."""
    ours = ("relume", "numpy", "ml_dtypes", "encodings", "pyeclib")
    code = (sys.prefix, sys.base_prefix, os.path.dirname(relume.__file__), "/proc/sys/kernel/random/boot_id/")

    def hook(event, arguments):
        if event == "import" and not arguments[0].startswith(ours):
            offences.append(f"import {arguments[0]}")
        elif event in ("open", "os.scandir", "os.remove", "os.rename", "os.mkdir", "os.rmdir"):
            path = os.path.abspath(arguments[0]) if isinstance(arguments[0], str) else run
            is_parent = event == "open" and run.startswith(path)  # synced, so that the run's name lasts
            if not (f"{path}/".startswith((f"{run}/", *code)) or is_parent):
                offences.append(f"{event} {path}")

    sys.addaudithook(hook)


def fuzz(folder, trials, seed):
    warnings.simplefilter("ignore")
    for size in (1, 3):
        make_run(folder / f"base{size}", size)
        shutil.copytree(folder / f"base{size}", folder / "run")
        for reader in READERS:  # sound runs are read, and whatever that imports is loaded
            reader(folder / "run")
        shutil.rmtree(folder / "run")
    logging.getLogger("relume").setLevel(logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (512 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30 + trials // 5,) * 2)
    counts, faults, offences = collections.Counter(), [], []
    _watch(str(folder / "run"), offences)
    for trial in range(trials):
        chance = random.Random(f"{seed} {trial}")
        size = chance.choice((1, 3))
        shutil.copytree(folder / f"base{size}", folder / "run")
        target = _forge(folder / "run", size, chance)
        offences.clear()
        for reader in READERS:
            try:
                reader(folder / "run")
                counts[f"{target} read"] += 1
            except relume.CheckpointError as error:
                counts[f"{target} refused"] += 1
                offences += [str(error)[:300]] if "MemoryError" in str(error) else []
            except Exception as error:
                offences.append(repr(error)[:300])
        faults += [f"trial {trial}, {target}: {each}" for each in dict.fromkeys(offences)]
        shutil.rmtree(folder / "run")
    return {"counts": counts, "faults": faults}


if __name__ == "__main__":
    report = fuzz(Path(sys.argv[1]).resolve(), int(sys.argv[2]), sys.argv[3:])
    print(json.dumps(report, indent=1))
    sys.exit(bool(report["faults"]))
