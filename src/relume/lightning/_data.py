"""The training loaders of one `fit`, made resumable."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data

from relume._frameworks import loaders
from relume._frameworks.patches import Patches
from relume.errors import MismatchError, _OptionError
from relume.lightning._internals import Internals, cycles_shorter_loaders
from relume.torch import DataLoader
from relume.torch._seeding import derive_seed, forked_generators


class TrainingData:
    """The training loaders as Lightning sees them: resumable ones, in place of the program's."""

    def __init__(self, trainer: Any, internals: Internals, patches: Patches) -> None:
        self._trainer = trainer
        self._internals = internals
        self._patches = patches
        self._replaced: WeakKeyDictionary[CombinedLoader, list[Any]] = WeakKeyDictionary()
        """The loaders that the program has put into a CombinedLoader of its own."""
        patches.callback(self._put_back)
        self.loaders: list[loaders.ResumableLoader] = []
        self.batches = 0
        """How many of this epoch had been trained on at the last step boundary, or 0 if that ended the epoch."""
        self._seed: int = trainer.strategy.broadcast(torch.initial_seed())

    def load_training(self, request: Callable[[], Any]) -> Any:
        """The loaders that `request` gives, made resumable and combined."""
        trainer = self._trainer
        # A resumed run asks for a reloaded loader at another point, and must get the same one.
        is_reloaded = trainer.reload_dataloaders_every_n_epochs > 0
        seed = derive_seed("reload", self._seed, trainer.current_epoch, self._own_rank())
        with forked_generators(seed) if is_reloaded else nullcontext():
            given = request()
        is_combined = isinstance(given, CombinedLoader)
        combined = given if is_combined else CombinedLoader(given, "max_size_cycle")
        self.loaders = [self._resumable(loader, at) for at, loader in enumerate(combined.flattened)]
        if len(self.loaders) > 1:
            for loader in self.loaders:
                if loader.loader._is_iterable or not loader.has_length:
                    raise _OptionError(
                        "Several training loaders can be resumed only if all have map-style datasets and a length. "
                        "Join the streams in one IterableDataset, under one loader."
                    )
                if cycles_shorter_loaders(combined):
                    loader.passes = -(-max(map(len, self.loaders)) // max(len(loader), 1))
        self.begin()
        if is_combined:
            self._replaced.setdefault(combined, combined.flattened)
        combined.flattened = self.loaders
        return combined

    def _put_back(self) -> None:
        for combined, own in self._replaced.items():
            combined.flattened = own

    def load_validation(self, request: Callable[[], Any]) -> Any:
        """The loaders that `request` gives, kept from drawing on the global generator."""
        given = request()
        for loader in (given if isinstance(given, CombinedLoader) else CombinedLoader(given)).flattened:
            loaders.isolate_generator(loader, self._patches)
        return given

    def _own_rank(self) -> int:
        """For seeds: ranks that were left to find their own data must not all draw alike."""
        return 0 if self._internals.splits_data else self._split()[0]

    def _split(self) -> tuple[int, int]:
        split = self._trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        return split["rank"], split["num_replicas"]

    def _resumable(self, loader: Any, at: int) -> loaders.ResumableLoader:
        trainer = self._trainer
        if isinstance(loader, loaders.ResumableLoader):  # in a CombinedLoader that has been here before
            return loader
        if isinstance(loader, DataLoader) and not trainer.overfit_batches:
            return loaders.ResumableLoader(loader)
        is_map_style = loaders.is_map_style(loader)
        # Ranks whose sampler splits the data must shuffle alike, and end each epoch together.
        has_rank = is_map_style and self._split()[1] > 1 and loaders.has_sampler_with_rank(loader)
        is_split = has_rank or (self._internals.splits_data and self._split()[1] > 1)
        group: Any = None if is_split else "self"
        if is_split and isinstance(trainer.strategy, ModelParallelStrategy):
            group = trainer.strategy.device_mesh["data_parallel"].get_group()
        seed = derive_seed(self._seed, at, 0 if has_rank else self._own_rank()) >> 65
        if not is_map_style:
            stream = loaders.make_resumable(loader, seed, group)
            stream.measure()
            return stream
        sampler: Any = None
        if trainer.overfit_batches and not loaders.has_distributed_sampler(loader):
            sampler = data.SequentialSampler(loader.dataset)
        elif is_split and isinstance(loader.sampler, data.SequentialSampler):
            sampler = data.RandomSampler(loader.dataset)  # Lightning shuffles whatever it splits
        return loaders.make_resumable(loader, seed, group, sampler)

    def begin(self) -> None:
        """Put every loader at the start of the current epoch."""
        for loader in self.loaders:
            loader.begin(self._trainer.current_epoch)

    def gather(self) -> dict[str, Any]:
        """The state to save."""
        return {"seed": self._seed, "loaders": [loader.position(self.batches) for loader in self.loaders]}

    def state_after(self, counters: Mapping[str, Any], batches: int) -> dict[str, Any]:
        """What `gather` would give after `batches` batches of this epoch."""
        self._internals.restore_loader(counters)
        self.begin()
        positions = []
        for each in self.loaders:
            left = batches
            if each.passes > 1:
                passes, left = divmod(batches, len(each))
                each.loader.set_epoch(each.loader.epoch + passes)
            positions.append(each.position_after(left))
        return {"seed": self._seed, "loaders": positions}

    @property
    def is_in_fixed_order(self) -> bool:
        """Whether every loader reads its dataset from first to last."""
        return all(each.position(0)["order"] == "sequential" for each in self.loaders)

    def restore(self, state: Mapping[str, Any] | None, counters: Mapping[str, Any], batches: int) -> int:
        """Go on after `batches` batches of this epoch. Returns how many that is on this layout."""
        self._seed = self._seed if state is None else state["seed"]
        self._internals.restore_loader(counters)
        if state is None:
            self.begin()
            self._internals.restart_fetching()
            return 0
        if len(state["loaders"]) != len(self.loaders):
            raise MismatchError(
                f"There were {len(state['loaders'])} training loader(s), and there are {len(self.loaders)} now. "
                f"{loaders.START_OVER}"
            )
        for loader in self.loaders:
            loader.most_batches = self._trainer.num_training_batches
            loader.may_resize = len(self.loaders) == 1 or not batches  # several share one count of batches
        epoch = self._trainer.current_epoch
        done = [each.restore(saved, epoch, batches) for each, saved in zip(self.loaders, state["loaders"], strict=True)]
        return done[0] if len(done) == 1 else batches
