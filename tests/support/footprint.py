"""What a guest could leave behind in a process, or on a program's objects."""

import gc
import io
import os
import signal
import sys
import warnings

import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

_WATCHED = ("torch.optim", "torch.utils.data", "torch.nn", "torchdata", "multiprocessing", "transformers.trainer")


def of_process():
    """Hooks, signal handlers, settings, and whatever of Relume's stands in another library's modules and classes."""
    hooks = {
        name: list(table)
        for module in (modules, optimizers)
        for name, table in vars(module).items()
        if name.startswith("_global") and isinstance(table, dict)
    }
    wakeup = signal.set_wakeup_fd(-1)
    signal.set_wakeup_fd(wakeup)
    return {
        "hooks": hooks,
        "handlers": {int(each): signal.getsignal(each) for each in signal.valid_signals() - {signal.SIGCHLD}},
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        "wakeup": wakeup,
        "environment": dict(os.environ),
        "interpreter": (gc.isenabled(), sys.gettrace(), sys.getprofile(), sys.excepthook, warnings.showwarning),
        "patches": sorted(_patches()),
    }


def _patches():
    for name, module in list(sys.modules.items()):
        if name.startswith(_WATCHED):
            for owner in (module, *(each for each in vars(module).values() if issubclass(type(each), type))):
                yield from (f"{owner.__name__}.{key}" for key, each in vars(owner).items() if _is_relumes(each))


def _is_relumes(value):
    origin = value.__globals__.get("__name__") if type(value) is type(_is_relumes) else type(value).__module__
    return str(origin).partition(".")[0] == "relume"


def of_objects(objects):
    """Each one's attributes: the size of those that hold hooks, and of the others whether they are Relume's."""
    return {
        f"{at} {type(value).__name__}.{name}": len(each or ()) if name.endswith("hooks") else _is_relumes(each)
        for at, value in enumerate(objects)
        for name, each in vars(value).items()
        if not name.startswith("__pl_")  # Lightning's own notes
    }


def changes(before, after):
    """Where two results of the functions above differ."""
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    return [f"{name}: {old} to {new}" for name, (old, new) in pairs.items() if old != new]


def is_in_pickle(value):
    """Whether what `torch.save` writes of it mentions Relume."""
    torch.save(value, file := io.BytesIO())
    return any(word in file.getvalue() for word in (b"relume.", b"_relume"))
