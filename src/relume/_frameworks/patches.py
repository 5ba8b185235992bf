"""Standing in for a method of one framework object, for the length of one training run."""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from relume.errors import CheckpointError

Original = Callable[..., Any]
"""The method that a wrapper stands in for."""


class StandIn(partial[Any]):
    """A wrapper, bound to the original method as its first argument. A copy or a pickle of it is that method."""

    def __reduce__(self) -> Any:
        return operator.getitem, (self.args, 0)


class Patches(ExitStack):
    """A set of changes to instances or a module, never to classes. Closing it undoes them."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Give an attribute or a property another value, without keeping `owner` alive."""
        self.callback(_put_back, weakref.ref(owner), name, getattr(owner, name))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `owner.name` to `wrapper`, with the original method as the first argument."""
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, StandIn(wrapper, getattr(owner, name)))


def _put_back(reference: Callable[[], Any], name: str, value: Any) -> None:
    if (owner := reference()) is not None:
        setattr(owner, name, value)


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
