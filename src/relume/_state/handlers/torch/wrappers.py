"""Other libraries' wrappers around modules and optimizers. They are known by name, so that none is imported."""

from __future__ import annotations

import sys
from typing import Any

_AROUND_OPTIMIZERS = ("AcceleratedOptimizer", "DeepSpeedOptimizerWrapper")


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_fabric_module(value: Any) -> bool:
    """Whether it is what `Fabric.setup` gives for a module."""
    return _is(value, "lightning.fabric.wrappers", "_FabricModule") or _is(
        value, "lightning_fabric.wrappers", "_FabricModule"
    )


def is_engine(value: Any) -> bool:
    """Whether it is what `deepspeed.initialize` gives for a module."""
    return _is(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_engine_optimizer(value: Any) -> bool:
    """Whether it is one of DeepSpeed's wrappers around an optimizer."""
    return _is(value, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Fabric."""
    while type(optimizer).__name__ in _AROUND_OPTIMIZERS or type(optimizer).__mro__[1].__name__ == "_FabricOptimizer":
        optimizer = optimizer.optimizer
    return optimizer
