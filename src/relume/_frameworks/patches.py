"""Standing in for a method of one framework object, for the length of one training run."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from relume.errors import CheckpointError

Original = Callable[..., Any]
"""The method that a wrapper stands in for."""


class Patches(ExitStack):
    """Changes instances or a module, never classes. Closing it undoes them."""

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `owner.name` to `wrapper`, with the original method as the first argument."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, partial(wrapper, getattr(owner, name)))


def missing_names(root: Any, attributes: Iterable[str], methods: Mapping[str, tuple[str, ...]]) -> list[str]:
    """Those of the dotted names that `root` lacks. A method must take the parameters listed for it."""
    found = []
    for path in (*attributes, *methods):
        try:
            value = operator.attrgetter(path)(root)
            if path in methods:
                inspect.signature(value).bind(**dict.fromkeys(methods[path]))
        except (AttributeError, TypeError):
            found.append(f"{path}({', '.join(methods[path])})" if path in methods else path)
    return found


def unsupported_version(
    package: str, version: str, tested: str, names: Iterable[str], way_in: str = ""
) -> CheckpointError:
    """The error for a release of `package` that lacks these `names`."""
    return CheckpointError(
        f"relume.{way_in or package} can't work with {package} {version}, which lacks or has changed "
        f"{', '.join(names)}. Install {package}=={tested}, or a later Relume."
    )
