"""Other libraries' wrappers around modules and optimizers. They are known by name, so that none is imported."""

from __future__ import annotations

import sys
from typing import Any

_AROUND_OPTIMIZERS = ("AcceleratedOptimizer", "DeepSpeedOptimizerWrapper")
_FABRIC_MODULES = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class of a module that the program may not have imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_fabric_module(value: Any) -> bool:
    """Whether it is what `Fabric.setup` gives for a module."""
    return any(is_instance(value, each, "_FabricModule") for each in _FABRIC_MODULES)


def is_engine(value: Any) -> bool:
    """Whether it is what `deepspeed.initialize` gives for a module."""
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def is_engine_optimizer(value: Any) -> bool:
    """Whether it is one of DeepSpeed's wrappers around an optimizer."""
    return is_instance(value, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def unwrapped(optimizer: Any) -> Any:
    """The optimizer inside the wrappers of Accelerate and Fabric."""
    while type(optimizer).__name__ in _AROUND_OPTIMIZERS or type(optimizer).__mro__[1].__name__ == "_FabricOptimizer":
        optimizer = optimizer.optimizer
    return optimizer
