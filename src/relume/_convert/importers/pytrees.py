"""An Orbax folder or a Flax msgpack file, read by its own library, in the form of Flax's `to_state_dict`."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from relume._convert.importers.objects import number_of
from relume._convert.importers.source import NNX, PLAIN, PYTREE, ImportedObject, LazyTensor, Source, listed
from relume._format.document import FormatError
from relume._state.arrays import dtype_name
from relume._state.memory import Memory
from relume._storage import Folder
from relume.errors import CheckpointError, _missing_extra, _OptionError

MSGPACK = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)[\xa1-\xbf\xd9]", re.DOTALL)
"""The start of a map whose first key is a string."""
_TREE, _CHECKPOINT = "_METADATA", "_CHECKPOINT_METADATA"
_STEP = re.compile(r"(?:\w*_)?(\d+)")


@contextmanager
def _reading(format_name: str) -> Iterator[None]:
    """Turns whatever the library raises into one of Relume's errors."""
    try:
        yield
    except ImportError as error:
        raise _missing_extra("flax", f"Reading {format_name}") from error
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:
        why = " ".join(str(error.__cause__ or error).split())[:200]
        raise FormatError(f"it can't be read as {format_name} ({why})") from None


def read_msgpack(path: str) -> Source:
    """A file from `flax.serialization.to_bytes`, as one dict named `state`."""
    with _reading("Flax's msgpack"), open(path, "rb") as file:
        from flax.serialization import msgpack_restore

        tree = msgpack_restore(file.read())
    return _source({"state": _converted(tree, is_typed=False)}, {}, path)


def find_orbax(location: str, inner: Collection[str]) -> str | None:
    """Orbax's checkpoint: this folder, or the last step of a manager's."""
    steps = sorted((int(found[1]), found[0]) for found in map(_STEP.fullmatch, inner) if found)
    for each in (location, *(os.path.join(location, name) for _, name in reversed(steps))):
        if any(os.path.isfile(os.path.join(each, name)) for name in (_TREE, _CHECKPOINT, f"default/{_TREE}")):
            return each
    return None


def read_orbax(location: str) -> Source:
    """Each item under its name. One that has no name is `state`."""
    location = os.path.abspath(location)
    if ".orbax-checkpoint-tmp" in location:
        raise _OptionError(f"{location} is a save that Orbax did not finish. Import an earlier step.")
    inner: list[str] = []
    trees, plain, left = {}, {}, []
    for item in [""] if _TREE in Folder(location).list("", inner.append) else sorted(inner):
        path, name = os.path.join(location, item), "state" if item in ("", "default") else item
        files = Folder(path).list("")
        with _reading("Orbax's checkpoint"):
            if _TREE in files:
                trees[name] = _converted(_restore(path), is_typed=True)
            elif "manifest.ocdbt" in files:
                raise ValueError(f"{item} has no {_TREE}")
            elif "metadata" in files and type(
                value := json.loads(Folder(path).read("metadata", 0, 1 << 40).tobytes())
            ) in (dict, list):
                plain[name] = value
            else:
                left.append(f"{item}/")
    if not trees:
        raise _OptionError(f"{location} is Orbax's, but holds no pytree. Name the folder that has a {_TREE} file.")
    source = _source(trees, plain, location)
    if left:
        source.notes.append(f"These items are not imported, since they are neither pytrees nor JSON: {listed(left)}.")
    return source


def _restore(path: str) -> Any:
    import jax
    import orbax.checkpoint as ocp

    jax.config.update("jax_platforms", "cpu")  # a job may be using the accelerators
    logging.getLogger("absl").setLevel(logging.ERROR)
    here, checkpointer = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0]), ocp.PyTreeCheckpointer()

    def arguments(leaf: Any) -> Any:
        """By itself, Orbax would ask for the devices that saved."""
        is_jax = isinstance(leaf, ocp.metadata.ArrayMetadata) and leaf.sharding is not None
        return ocp.ArrayRestoreArgs(sharding=here) if is_jax else ocp.RestoreArgs()

    was_wide = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)  # or it would round
    try:
        leaves = checkpointer.metadata(path).item_metadata.tree
        return checkpointer.restore(path, restore_args=jax.tree.map(arguments, leaves))
    finally:
        jax.config.update("jax_enable_x64", was_wide)


def _converted(value: Any, *, is_typed: bool) -> Any:
    """`is_typed` says that the format tells JAX's arrays from NumPy's."""
    import jax

    if isinstance(value, (dict, list, tuple)):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return {str(key): _converted(each, is_typed=is_typed) for key, each in entries}
    if value is None and is_typed:  # Orbax has this for any empty node, such as Optax's EmptyState
        return {}
    if not isinstance(value, (np.ndarray, jax.Array)) or jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    is_jax = isinstance(value, jax.Array) if is_typed else value.dtype == jax.dtypes.canonicalize_dtype(value.dtype)
    tensor = LazyTensor.whole(dtype_name(value.dtype), value.itemsize, value.shape, Memory.of(np.asarray(value)).read)
    tensor.library = "jax" if is_jax else "numpy"
    return tensor


def _variables(tree: Any, path: str = "") -> dict[str, Any] | None:
    """The values by their names, if `tree` is an `nnx.State`, which has each in a dict of its own."""
    if not isinstance(tree, dict):
        return None
    if path and tree.keys() == {"value"} and not isinstance(tree["value"], dict):
        return {path[1:]: tree["value"]}
    found: dict[str, Any] = {}
    for key, each in tree.items():
        if (inside := _variables(each, f"{path}.{key}")) is None:
            return None
        found |= inside
    return found


def _part(tree: dict[str, Any], path: str, kind: str, may_be_nnx: bool = True) -> ImportedObject:
    may_be_nnx &= "params" not in tree  # Linen's boxed parameters look like NNX's variables
    # An optimizer is never inside another NNX object, so what holds one is a plain dict.
    is_holder = any(isinstance(each, dict) and "opt_state" in each for each in tree.values())
    if may_be_nnx and not is_holder and (variables := _variables(tree)):
        return ImportedObject(NNX, path, variables)
    dicts = {key: _part(each, path, PYTREE, may_be_nnx) for key, each in tree.items() if isinstance(each, dict)}
    return ImportedObject(kind, path, tree | dicts)


def _steps_in(tree: Any, depth: int) -> Iterator[Any]:
    if isinstance(tree, dict) and depth:
        step = tree.get("step")
        yield number_of(step.get("value") if isinstance(step, dict) else step)
        yield from (step for each in tree.values() for step in _steps_in(each, depth - 1))


def _source(trees: dict[str, Any], plain: dict[str, Any], path: str) -> Source:
    objects = {name: _part(tree, name, PLAIN) for name, tree in trees.items()}
    objects |= {name: ImportedObject(PLAIN, name, each) for name, each in plain.items()}
    source = Source({name: _part(tree, name, PYTREE) for name, tree in trees.items()} | plain, [], objects)
    folder, name = os.path.split(path)
    named = _STEP.fullmatch(name) or (name == "default" and _STEP.fullmatch(os.path.basename(folder)))
    steps = {each for each in _steps_in(trees | plain, 3) if type(each) is int}
    if len(steps) == 1:
        source.step = steps.pop()
        source.notes.append("The step is the source's 'step', unless --step is given.")
    elif named:
        source.step = int(named[1])
        source.notes.append("The step is the number in the source's name, unless --step is given.")
    return source
