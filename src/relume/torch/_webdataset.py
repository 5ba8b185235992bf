"""WebDataset's pipelines, which by default shuffle by the clock."""

from __future__ import annotations

import copy
from typing import Any

from relume.torch._seeding import derive_seed


def seeded(dataset: Any, key: int) -> Any:
    """A copy whose order follows from `key` alone. If it does not split by rank, the loader does."""
    dataset, seed = copy.copy(dataset), key >> 97
    if hasattr(dataset, "pipeline"):
        stages = (each for each in dataset.pipeline if getattr(each, "__name__", "") != "single_node_only")
        dataset.pipeline = [seeded(each, derive_seed(key, at)) for at, each in enumerate(stages)]
    elif isinstance(getattr(dataset, "datasets", None), list):
        dataset.datasets = [seeded(each, derive_seed(key, at)) for at, each in enumerate(dataset.datasets)]
    elif getattr(getattr(dataset, "f", None), "__name__", "") == "_shuffle":
        dataset.args, dataset.kw = dataset.args[:2], dataset.kw | {"rng": None, "seed": seed}
    elif type(dataset).__module__.startswith("webdataset.") and hasattr(dataset, "epoch"):
        vars(dataset).update(epoch=-1, seed=seed, deterministic=True)
    return dataset
