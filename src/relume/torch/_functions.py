"""A save call and a load call, over the same engine."""

from __future__ import annotations

import itertools
import math
import os
from collections import UserDict
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch

from relume._checkpoint import Checkpoint
from relume._engine import events, hooks
from relume._engine.catalog.history import Choice
from relume._engine.cluster.topology import reading_topology
from relume._engine.job.job import Job
from relume._engine.restore.loader import decode, restore
from relume._engine.restore.matching import RestoreRequest
from relume._engine.restore.reader import CheckpointReader
from relume._engine.restore.run_reader import RunReader
from relume._engine.runtime import Runtime
from relume._group import Group, connect, torch_rank
from relume._group.job import job_rank
from relume._state.generators import GeneratorHandler, restore_globals
from relume._state.handlers.torch.gradients import watch_for_life
from relume._state.nodes import GLOBALS
from relume._state.reducers import Reducers
from relume._state.registry import handler_of
from relume._storage import Folder
from relume.errors import CheckpointError, MismatchError, SaveError, _OptionError

_TIMEOUT_S = 600.0
_SAVERS = "(ranks)"
"""In `progress`: which ranks of their job the saved ones were."""


def save_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Any,
    scheduler: Any,
    global_step: int,
    epoch: int,
    loss: float,
    load_balancer_states: Mapping[int, Any] | None = None,
    best_loss: float = math.inf,
    tag: str = "latest",
    *,
    group: Any = "self",
) -> Path:
    """Save to `checkpoint_dir/checkpoint_<tag>.pt`, and return that path once it is committed.

        path = save_checkpoint("ckpt", model, optimizer, scheduler, step, epoch, loss)

    `optimizer` and `scheduler` may be None. `load_balancer_states` are state dicts, by layer.

    The path is a folder: a run of one checkpoint, which appears at its first commit and is replaced
    safely by later ones. A file in its place is renamed to `<name>.old`. The call acts for this
    process alone unless `group` is given (None: the whole job), which sharded state needs.
    """
    hooks.installed.on_plain_call("save_checkpoint")
    if not str(tag) or "/" in str(tag) or "\0" in str(tag):
        raise _OptionError(
            f"tag becomes part of a file name, so it can't be {tag!r}. Use a plain name, such as 'best'."
        )
    path = Path(checkpoint_dir) / f"checkpoint_{tag}.pt"
    progress: dict[str, Any] = {"global_step": global_step, "epoch": epoch, "loss": loss, "best_loss": best_loss}
    progress = {name: value.item() if isinstance(value, torch.Tensor) else value for name, value in progress.items()}
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "progress": progress}
    objects["load_balancers"] = None if load_balancer_states is None else dict(load_balancer_states)
    folder = path if path.is_dir() else _unfinished(path)
    watch_for_life(optimizer)
    with Job(directory=folder, keep=1, group=group) as job:
        control = job.control
        progress[_SAVERS] = control.all_gather("savers", job_rank() or control.rank)
        job.track({name: value for name, value in objects.items() if value is not None})
        job.run.begin(may_adopt=True)
        metrics = {} if progress["loss"] is None else {"loss": progress["loss"]}
        job.save(progress["global_step"], metrics)
        with control.collective(SaveError, f"moving the checkpoint to {path}"):
            if job.run.topology.managed:
                _put_in_place(folder, path)
    return path


def _unfinished(path: Path) -> Path:
    return path.with_name(f".{path.name}.new")


def _put_in_place(folder: Path, path: Path) -> None:
    if folder == path:
        return
    if os.path.lexists(path):
        spare = (path.with_name(f"{path.name}.old{number or ''}") for number in itertools.count())
        aside = next(each for each in spare if not os.path.lexists(each))
        Folder(path).move(os.path.abspath(aside))
        events.warn(f"{path} was a file, not a Relume checkpoint. It is now {aside}.")
    Folder(folder).move(os.path.abspath(path))


class _Loaded(UserDict[str, Any]):
    """The result of `load_checkpoint`. It holds a cached function for each state, to read that only on demand."""

    def __getitem__(self, key: str) -> Any:
        return self.data[key]() if callable(self.data[key]) else self.data[key]


def load_checkpoint(
    checkpoint_path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    load_balancers: Mapping[int, Any] | None = None,
    map_location: Any = "cpu",
    *,
    group: Any = "self",
) -> Mapping[str, Any]:
    """Restore what `save_checkpoint` saved, in place and strictly.

        info = load_checkpoint("ckpt/checkpoint_latest.pt", model, optimizer, scheduler)
        start = info["global_step"]

    The result holds `global_step`, `epoch`, `loss` and `best_loss`. It reads `model_state_dict`,
    `optimizer_state_dict`, `scheduler_state_dict`, `load_balancer_states` (all on `map_location`)
    and `rng` only when asked, so ask before saving over the path.

    A rank gets back the random generators that it saved. One that saved none keeps those that it has.

    `load_balancers` are objects with a `load_state_dict`, by layer. `group` is as for `save_checkpoint`.
    """
    hooks.installed.on_plain_call("load_checkpoint")
    path = Path(checkpoint_path)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    runtime = Runtime()
    watch_for_life(optimizer)
    with closing(connect(group, _TIMEOUT_S)) as ranks, runtime.working():
        run_reader = _open(ranks, runtime, path)
        everyone = frozenset(rank for rank in ranks.all_gather("ranks", torch_rank()) if rank is not None)
        small: dict[str, Any] = {"progress": {}}
        given = {name: value for name, value in objects.items() if value is not None}

        def load(reader: Any) -> None:
            # Read first, so that a mismatch in them has changed nothing.
            saved: dict[str, Any] = {"progress": {}} | ({"load_balancers": {}} if load_balancers else {})
            rules = Reducers({"progress": "first"})
            restore(reader, RestoreRequest(saved, rules, is_training=False, ignores_others=True))
            if load_balancers and set(load_balancers) != set(saved["load_balancers"]):
                raise MismatchError(
                    f"the checkpoint has load balancers for layers {sorted(saved['load_balancers'])}, and "
                    f"load_balancers has {sorted(load_balancers)}. Nothing has been changed. Pass those of the same "
                    f"layers as were saved to {path}, or none."
                )
            request = RestoreRequest(given, ignores_others=True, torch_ranks=everyone, sets_global_generators=False)
            request.lone_rank = job_rank() if ranks.size == 1 else None
            restore(reader, request)
            saved["rng"] = _own_generators(reader, saved["progress"].pop(_SAVERS, None), job_rank() or ranks.rank)
            restore_globals(saved["rng"], given)
            small.update(saved)

        found = run_reader.first_whole(run_reader.candidates(Choice()), load, is_newest=True)
    for index, balancer in (load_balancers or {}).items():
        balancer.load_state_dict(small["load_balancers"][index])
    for doubt in run_reader.history.doubts:
        events.warn(doubt)
    if found.passed_over:
        events.warn(f"fell back to an older checkpoint in {path}: {'; '.join(found.passed_over.values())}")
    checkpoint = Checkpoint._restored_from(run_reader, found.reader.record, None)

    def state(name: str) -> Callable[[], Any]:
        return cache(lambda: _moved(checkpoint[name], map_location) if name in checkpoint else None)

    def generators() -> dict[str, Any]:
        with checkpoint._open() as reader:
            saved = small["rng"] or reader.manifests[0].trees.get(GLOBALS, {})
            return {name: decode(reader, saved, name, Reducers(None)) for name in saved}

    lazy = {f"{name}_state_dict": state(name) for name in objects}
    return _Loaded(small["progress"], **lazy, load_balancer_states=state("load_balancers"), rng=cache(generators))


def _own_generators(reader: CheckpointReader, savers: list[int] | None, rank: int) -> dict[str, Any]:
    """The global generators that this rank of the job has saved, if any. Another's would repeat its dropout masks."""
    states = {at: manifest.trees.get(GLOBALS, {}) for at, manifest in reader.manifests.items()}
    if savers is None:  # an earlier release did not note them, but a rank that saved alone can be told by its seed
        savers = list(range(len(reader.record.ranks)))
        if len(savers) == 1 and "torch" in states.get(0, ()):
            saved, handler = torch.Generator(), cast(GeneratorHandler, handler_of(torch.default_generator))
            handler.restore(saved, states[0]["torch"])
            savers = [rank if saved.initial_seed() == torch.initial_seed() else 0]
    if job_rank() is None and not rank:  # a process on its own goes on for whichever saved
        rank = savers[0]
    return next((each for at, each in states.items() if savers[at] == rank), {})


def _open(ranks: Group, runtime: Runtime, path: Path) -> RunReader:
    # A kill between the two renames of a first save leaves the checkpoint under its other name.
    is_between = not os.path.lexists(path) and os.path.lexists(f"{path}.old") and _unfinished(path).is_dir()
    folder = _unfinished(path) if is_between else path
    if not any(ranks.all_gather("exists", folder.exists())):
        raise FileNotFoundError(f"there is no checkpoint at {path}. Pass the path that save_checkpoint returned.")
    with ranks.collective(CheckpointError, f"opening {path}"):
        if folder.is_file():
            raise CheckpointError(
                f"{path} is a file, not a Relume checkpoint. If torch.save wrote it, read it with torch.load, "
                f"or convert it with `relume import`."
            )
        run_reader = RunReader(reading_topology(ranks, runtime, [Folder(folder)], ""))
        if not run_reader.history.has_trace:
            raise CheckpointError(
                f"{path} holds no checkpoint. Pass the path that save_checkpoint returned, checkpoint_<tag>.pt."
            )
    return run_reader


def _moved(value: Any, device: Any) -> Any:
    if device is None or device == "cpu":
        return value
    if not isinstance(device, (str, int, torch.device)):
        raise _OptionError(f"map_location must be a device, not {device!r}")
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)
