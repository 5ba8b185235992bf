"""A Checkpointer's arguments, checked and in the engine's terms."""

from __future__ import annotations

import math
import os
import re
import socket
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

from relume._engine.catalog.history import Choice
from relume._format.document import dumps
from relume._format.redundancy import Scheme
from relume._policy import amounts, retention
from relume._redundancy.schemes import parse_scheme
from relume._state import classes
from relume._state.paths import Patterns
from relume._state.reducers import Reducers
from relume._state.surgery import Surgery
from relume._storage import Folder, Storage, is_url, open_storage
from relume._text import is_secret, without_secrets
from relume.errors import _OptionError

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("every", "keep_every", "best", "archive", "archive_every", "group", "node")),
    **dict.fromkeys(("deadline", "stop_file", "on_event", "staging", "device_staging", "watchdog", "guard", "info")),
    **{"keep": 2, "redundancy": "auto", "archive_keep": "same", "background": True, "overlap": False},
    **{"skip_spikes": False, "archive_deltas": False},
    **{"timeout": "10min", "mtbf": "24h", "grace": "2min"},
}
"""For callers that give only some arguments. The Checkpointer's signature has the same."""
_MAX_INFO_BYTES, _MAX_INFO_DEPTH = 1 << 20, 16


@dataclass(frozen=True)
class Options:
    """A Checkpointer's checked arguments, which stay the same for as long as it lives."""

    folder: Folder
    node: str
    keep: int | None
    keep_every: int | None
    best: str | None
    scheme: Scheme | None
    """None for "auto"."""
    archive: Storage | None
    archive_every: tuple[int | None, float | None]
    archive_keep: int | None
    archive_deltas: bool
    background: bool
    overlap: bool
    staging_bytes: int | None
    device_staging_bytes: int
    """On each device. For "auto", more than any has."""
    timeout_s: float
    grace_s: float
    stop_file: str | None
    on_event: Callable[[dict[str, Any]], object] | None
    has_watchdog: bool
    watchdog_s: float | None
    """None for "auto"."""
    guard: str | None
    skip_spikes: bool
    info: dict[str, Any]

    @classmethod
    def of(cls, given: dict[str, Any]) -> Options:
        timeout_s = amounts.seconds(given["timeout"], "timeout")
        node = (os.environ.get("RELUME_NODE") or socket.gethostname()) if given["node"] is None else given["node"]
        for name in (node, os.environ.get("RELUME_NODE") or node):
            if not isinstance(name, str) or name in ("", ".", "..") or "/" in name:
                raise _OptionError(f"node, and $RELUME_NODE, must be a name with no slash in it, not {name!r}")
        for name in ("background", "overlap", "skip_spikes", "archive_deltas"):
            if not isinstance(given[name], bool):
                raise _OptionError(f"{name} must be True or False, not {given[name]!r}")
        for name in ("overlap", "device_staging"):
            if given[name] and not given["background"]:
                raise _OptionError(f"{name}={given[name]!r} needs background=True")
        if given["on_event"] is not None and not callable(given["on_event"]):
            raise _OptionError(f"on_event must be a function of one event, not {given['on_event']!r}")
        if not isinstance(given["stop_file"], (str, os.PathLike, type(None))):
            raise _OptionError(f"stop_file must be a path, not {given['stop_file']!r}")
        if given["guard"] is not None and not (isinstance(given["guard"], str) and given["guard"]):
            raise _OptionError(f'guard must be the name of a reported metric, such as "loss", not {given["guard"]!r}')
        if (given["guard"] or "").startswith(("min:", "max:")):
            raise _OptionError('guard takes only the name of a metric for which lower is better, such as "loss"')
        if given["skip_spikes"] and given["guard"] is None:
            raise _OptionError('skip_spikes=True needs a metric to watch, such as guard="loss"')
        retention.check_best(given["best"])
        folder = _folder(given["directory"], node)
        keep = _optional_count(given, "keep")
        return cls(
            folder=folder,
            node=node,
            keep=keep,
            keep_every=_optional_count(given, "keep_every"),
            scheme=parse_scheme(given["redundancy"]),
            archive=_archive(given, folder, timeout_s),
            archive_every=amounts.cadence(given["archive_every"], "archive_every"),
            archive_keep=keep if given["archive_keep"] == "same" else _optional_count(given, "archive_keep"),
            archive_deltas=given["archive_deltas"],
            staging_bytes=None if given["staging"] is None else amounts.size_bytes(given["staging"], "staging"),
            device_staging_bytes=_device_staging_bytes(given["device_staging"]),
            timeout_s=timeout_s,
            info=_info(given["info"]),
            grace_s=amounts.seconds(given["grace"], "grace"),
            stop_file=None if given["stop_file"] is None else os.path.abspath(given["stop_file"]),
            has_watchdog=given["watchdog"] is not None,
            watchdog_s=None
            if given["watchdog"] is None or amounts.is_auto(given["watchdog"])
            else amounts.seconds(given["watchdog"], 'watchdog, unless it is "auto",'),
            **{name: given[name] for name in ("best", "background", "overlap", "on_event", "guard", "skip_spikes")},
        )

    def shared(self) -> dict[str, Any]:
        """What all ranks must have alike."""
        alike = ("keep", "keep_every", "best", "archive_every", "archive_keep", "background", "overlap", "guard")
        watchdog = self.has_watchdog and (self.watchdog_s or "auto")
        return {"redundancy": str(self.scheme), "archive": self.archive is not None, "watchdog": watchdog} | {
            name: getattr(self, name) for name in (*alike, "skip_spikes", "archive_deltas")
        }


class ResumeOptions(NamedTuple):
    """The arguments of one `resume`."""

    choice: Choice
    init_from: str | os.PathLike[str] | None
    is_required: bool
    may_reshard: bool
    takes_new_settings: bool | Patterns
    rules: Reducers
    surgery: Surgery

    @classmethod
    def of(
        cls,
        *,
        init_from: Any = None,
        required: bool = False,
        reshard: bool = True,
        settings: Any = "saved",
        **given: Any,
    ) -> ResumeOptions:
        choice = Choice.of(given.get("step"), given.get("tag"))
        surgery = Surgery.of(*map(given.get, ("skip", "rename", "grow", "init_only")))
        if settings not in ("saved", "new") and not isinstance(settings, (list, tuple, set, frozenset)):
            raise _OptionError(
                f'settings must be "saved", "new" or a list of paths, as in ["config/lr"], not {settings!r}'
            )
        new = settings == "new" if isinstance(settings, str) else Patterns(settings, "settings")
        if surgery.only and init_from is None:
            raise _OptionError("init_only says what to take from another run, so it needs init_from=")
        rules = Reducers(given.get("reduce"))
        return cls(choice, init_from, bool(required), bool(reshard), new, rules, surgery)

    def shared(self) -> dict[str, Any]:
        """What all ranks must have alike."""
        surgery = self.surgery
        return vars(self.choice) | {
            **{"init_from": self.init_from is not None, "required": self.is_required, "reshard": self.may_reshard},
            **{
                "settings": getattr(self.takes_new_settings, "texts", "new" if self.takes_new_settings else "saved"),
                "rename": list(surgery.rename.items()),
            },
            **{"init_only": surgery.only.texts, "grow": surgery.grow.texts},
        }


def _info(given: Any) -> dict[str, Any]:
    """The script's own, as JSON and with no secrets."""
    info = {} if given is None else _as_json(given, 0)
    if not isinstance(info, dict):
        raise _OptionError(f'info must be a dict, as in info={{"lr": 0.001}}, not a {type(given).__name__}')
    if len(dumps(info)) > _MAX_INFO_BYTES:
        raise _OptionError("info takes at most 1 MiB, since every record has it. Track what is larger.")
    return info


def _as_json(value: Any, depth: int) -> Any:
    if isinstance(value, classes.NAMESPACES) or (is_dataclass(value) and not isinstance(value, type)):
        value = classes.attributes(value)
    elif hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping) and depth < _MAX_INFO_DEPTH:
        return {
            str(key): "***" if is_secret(str(key), each) else _as_json(each, depth + 1) for key, each in value.items()
        }
    if isinstance(value, (Sequence, Set)) and not isinstance(value, (str, bytes)) and depth < _MAX_INFO_DEPTH:
        return [_as_json(each, depth + 1) for each in (sorted(value, key=str) if isinstance(value, Set) else value)]
    return without_secrets(re.sub(r" at 0x\w+", "", str(value)))  # an address would differ at each start


def _optional_count(given: dict[str, Any], name: str) -> int | None:
    return None if given[name] is None else amounts.count(given[name], f"{name} (or None)")


def _device_staging_bytes(given: Any) -> int:
    if amounts.is_auto(given):
        return sys.maxsize
    return 0 if given is None else amounts.size_bytes(given, 'device_staging, unless it is "auto",')


def _folder(directory: Any, node: str) -> Folder:
    if isinstance(directory, Folder):
        return directory
    if is_url(directory):
        raise _OptionError(f"directory must be a folder. For a bucket, give a folder and archive={directory!r}")
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise _OptionError(f"directory must be a path, not {directory!r}")
    return Folder(os.fsdecode(directory).replace("{node}", node))


def _archive(given: dict[str, Any], folder: Folder, timeout_s: float) -> Storage | None:
    if given["archive"] is None:
        if given["archive_every"] is not None or given["archive_keep"] != "same" or given["archive_deltas"]:
            raise _OptionError("archive_every, archive_keep and archive_deltas need archive=")
        return None
    archive = open_storage(given["archive"], timeout_s)
    if "{node}" in archive.location:
        raise _OptionError('the archive is one place for all nodes, so it can\'t have "{node}" in it')
    if os.path.realpath(archive.location) == os.path.realpath(folder.location):
        raise _OptionError("archive and directory are the same folder; give two, or no archive")
    return archive
