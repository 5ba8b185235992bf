"""Copied to the scratch folder as `sitecustomize`, so that every Python process of the job runs it.

It does nothing to a process until that imports the Checkpointer.
"""

from __future__ import annotations

import importlib
import os
import sys

TYPE_CHECKING = False  # every process pays for what is imported here
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_WATCHED = "relume._engine.job.job"


class _Finder:
    """An import hook that installs the drill's hooks once the engine is loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _WATCHED:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a zip file's loader serves all of its modules
                importlib.import_module("relume._drill.probe").install()

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_shadowed_sitecustomize()
