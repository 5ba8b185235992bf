"""A loader that Accelerate has prepared, in a form that can go on from any batch.

Accelerate's own `__iter__` still runs. It moves the batches to the device, dispatches them, and reads one step ahead to
tell the last. Only what it reads from is replaced. Nothing says which loader is for training, so all are treated alike.
"""

from __future__ import annotations

import enum
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from types import GeneratorType
from typing import Any, Protocol

from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import recursively_apply

from relume._engine import frames
from relume._format.notes import Cursor
from relume._frameworks.loaders import ResumableLoader
from relume._frameworks.patches import Original, Patches
from relume.accelerate._iterators import Iterators
from relume.accelerate._script_loops import Site, Statement, is_first_item_unused, running_loops
from relume.accelerate._sources import source_of
from relume.errors import MismatchError
from relume.torch._loader import START_OVER
from relume.torch._position import Position

_set_class = vars(object)["__class__"].__set__  # Accelerate's loaders hide it behind a property


class Point(enum.Enum):
    """Where the script stood when it saved."""

    END = "end"
    """At the end of its loop's body, or outside any loop."""
    REQUEST = "request"
    """Asking for its next batch."""
    INSIDE = "inside"
    """With more of the body to come."""
    BREAK = "break"
    BREAK_BEFORE_MORE = "break before more"
    """The loop around that has more to do in its round."""
    CLOSE = "close"
    """At the job's end, with no loop over the loader since the step's."""


class Run(Protocol):
    """What a loader needs of its Checkpointer."""

    outer_loops: list[Statement]

    @property
    def saves(self) -> Listener: ...
    def warn(self, text: str) -> None: ...
    def doubt(self, text: str) -> None: ...
    def undo_repeats(self, site: Site) -> None: ...
    def pass_over(self, epoch: int, *, is_last: bool) -> None: ...
    def arrive(self) -> None: ...
    def has_left(self, index: int | None = None, *, is_inside: bool) -> bool: ...
    def rewind(self) -> None: ...


class Listener(Protocol):
    """What hears of each pass."""

    def begin(self, site: Site) -> None: ...
    def go_on(self, current: Pass) -> None: ...
    def leave(self, current: Pass, way_out: Callable[[], frames.WayOut]) -> None: ...


@dataclass(eq=False)
class Pass:
    """One pass over the loader."""

    site: Site
    number: int
    positions: deque[Position]
    """After the last batch that the script has been given, and after each that has been read ahead."""
    batches: int = 0
    is_spent: bool = False
    has_trained: bool = False
    is_resumed: bool = False
    padding: list[Any] = field(default_factory=list)
    """The tensors of its first samples, with which a dispatcher fills its last batch."""
    iterator: Callable[[], object] = object
    """Gives what the script's `for` statement asks, without keeping that alive."""


class PreparedLoader:
    """The tracked state of one prepared loader, and its `__iter__`."""

    def __init__(self, prepared: Any, seed: int, accelerator: Any, run: Run, patches: Patches) -> None:
        self._prepared, self._run, self._ranks = prepared, run, accelerator.num_processes
        self._loader, self._is_own_share = source_of(prepared, seed, self._ranks)
        self._is_dispatched = issubclass(type(prepared), DataLoaderDispatcher)
        self._reads_per_step = self._ranks if self._is_dispatched and not prepared.split_batches else 1
        self._loops: list[Pass] = []
        """Those under way. The last counts."""
        self._reader: Pass | None = None
        """The one at whose position Relume's loader stands."""
        self._epochs = self._peeks = self._restores = 0
        """The passes in which the script has trained, and those that it has left since it last did."""
        self._last: dict[str, Any] | None = None
        """The `form` and `counters` of the last loop in which it has."""
        self._has_backward = False
        self._saved: Mapping[str, Any] = {}
        """What was restored, until training has gone on."""
        self._awaited: Mapping[str, Any] | None = None
        """Its `loop`, while no loop has taken that up."""
        self._passed: set[Any] = set()
        self.saved_point = Point.END
        self.override: dict[str, Any] = {}
        """During a save: what takes the place of its state."""
        members = {
            "__iter__": lambda _: self._new_iterator(),
            "epoch": property(lambda _: self.epoch),
            "_update_state_dict": lambda _: None,  # a StatefulDataLoader would start workers of its own
        }
        kind = type(prepared)
        self._iterate_as_before = kind.__iter__
        patches.callback(_set_class, prepared, kind)
        _set_class(prepared, type(kind.__name__, (kind,), members | {"__module__": kind.__module__}))

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next. A pass that only evaluates is none."""
        return self._epochs if self._last else int(self._prepared.iteration)

    @property
    def passes(self) -> list[Pass]:
        return self._loops

    @property
    def is_awaited(self) -> bool:
        """Whether the checkpoint was saved inside a pass that has yet to be taken up."""
        return bool(self._awaited)

    def note_training(self, *, is_backward: bool) -> None:
        if not self._loops:
            self._prepared.iteration, self._peeks = self._prepared.iteration + self._peeks, 0
            return
        loop = self._loops[-1]
        if self._awaited and self._awaited["batches"] and not self._awaited["is_spent"]:
            self._run.warn(
                f"the script trains in another kind of loop than the one that saved, so epoch {self.epoch} starts over."
            )
        self._loops, self._peeks, self._saved, self._awaited, loop.has_trained = [loop], 0, {}, None, True
        self._last = {"form": loop.site.form, "counters": loop.site.counters}
        self._has_backward |= is_backward

    def _position(self) -> Position:
        return self._loops[-1].positions[0] if self._loops else Position(self._prepared.iteration)

    def state_dict(self) -> dict[str, Any]:
        if self._awaited and not self._loops:
            return {**self._saved, **self.override}
        loader, loop = self._loader, self._loops[-1] if self._loops else None
        ahead, loader._position = loader._position, self._position()
        try:
            position = loader.state_dict()
        finally:
            loader._position = ahead
        return {
            "passes": loop.number if loop else self._prepared.iteration + self._peeks,
            "epochs": self._epochs,
            "has_backward": self._has_backward,
            "layout": self._layout(),
            "site": {"form": loop.site.form, "counters": loop.site.counters} if loop else self._last,
            "loop": loop and {"batches": loop.batches, "is_spent": loop.is_spent, "padding": loop.padding},
            "position": position,
            "point": Point.END.value,
        } | self.override

    def _layout(self) -> list[int] | None:
        return [self._ranks, self._loader._batch_size] if self._is_own_share else None

    def _relume_settings(self) -> dict[str, Any]:
        return self._loader._relume_settings()

    def _relume_check(self, state: Any) -> None:
        if not isinstance(state, Mapping) or not state.keys() >= {"passes", "site", "loop", "position"}:
            raise MismatchError(f"The saved state is not that of a loader that Accelerate has prepared. {START_OVER}")
        if state["site"] and state["layout"] == self._layout():
            self._loader._relume_check(state["position"])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["layout"] != self._layout():
            loop = state["loop"]
            if loop and loop["batches"] and not loop["is_spent"]:
                self._run.warn(
                    "each rank had its own share of the data, and what is left of those can't be dealt out anew, so "
                    f"epoch {state['epochs']} starts over."
                )
                loop = {"batches": 0, "is_spent": False, "padding": []}
            state = {**state, "position": None, "loop": loop, "layout": self._layout()}
        self._saved, self._awaited, self._last = state, state["loop"], state["site"]
        self.saved_point = Point(state.get("point", Point.END))
        self._epochs, self._has_backward = state["epochs"], state["has_backward"]
        self._loops, self._passed, self._restores = [], set(), self._restores + 1
        self.rewind()
        with suppress(*[MismatchError] * (not state["site"])):  # the data for evaluation may change
            self._seek()

    def go_on_after(self, steps: int, batches_per_step: int) -> None:
        """For a checkpoint that has only the number of steps, as an import does."""
        loader = ResumableLoader(self._loader)
        with suppress(TypeError):  # a stream with no length starts over
            epoch, steps = divmod(steps, max(-(-len(self._prepared) // batches_per_step), 1))
            loader.begin(epoch)
            batches = steps * batches_per_step
            position = loader.position_after(batches * self._reads_per_step)
            loop = {"batches": batches * ("offset" in position), "is_spent": False, "padding": []}
            state = {"passes": epoch, "epochs": epoch, "has_backward": False, "layout": self._layout(), "loop": loop}
            site = {"form": None, "counters": [epoch]}
            self.load_state_dict(state | {"site": site, "position": position if "offset" in position else None})
            self._run.warn(
                f"going by its step, the first prepared loader goes on at batch {loop['batches']} of epoch {epoch}."
                + " That epoch may repeat some samples and miss others." * bool(batches)
            )

    def rewind(self) -> None:
        """Forget the passes since the restore."""
        if self._saved and not self._loops:
            self._prepared.iteration, self._peeks = self._saved["passes"], 0

    def _seek(self) -> None:
        self._reader = None
        self._loader._move(Position(self._saved["passes"]))
        if self._saved["position"] is not None:
            self._loader.load_state_dict(self._saved["position"])

    def _begin(self, site: Site) -> Pass | None:
        """None for a loop that the checkpoint has behind it."""
        saved = self._saved.get("site")
        if self._loops or not saved or (saved["form"] or [1, min(len(site.counters), 1)]) != site.form:
            return self._new_loop(site)
        now, then = site.counters, saved["counters"][: len(site.counters)]
        place = site.statement, *now
        if now and (now < then or (now == then and not self._awaited)) and place not in self._passed:
            self._passed.add(place)  # a `while` around it must not spin
            if not site.is_generator:  # which runs inside a step, where nothing may be restored
                self._run.pass_over(self.epoch, is_last=now == then)
            return None
        self._run.arrive()
        if (awaited := self._awaited) is None:
            if site.statement and not site.is_generator and self._run.has_left(is_inside=False):
                return None
            self._prepared.iteration, self._peeks = max(self._prepared.iteration, self._saved["passes"]), 0
            return self._new_loop(site)
        if now > then:
            outcome = "what follows its last batch is left out" if awaited["is_spent"] else "the rest of it comes first"
            tell = self._run.warn if awaited["is_spent"] else self._run.doubt
            tell(
                f"the script's loop begins after the epoch in which the checkpoint was saved, so {outcome}. Begin the "
                "loop at the prepared loader's `epoch`."
            )
            if awaited["is_spent"]:
                self._end_saved_epoch()
                return self._new_loop(site)
        self._seek()
        self._awaited, self._prepared.iteration = None, self._saved["passes"]
        self._reader = Pass(site, self._saved["passes"], deque([self._loader._position]), **awaited, is_resumed=True)
        return self._reader

    def _end_saved_epoch(self) -> None:
        if self._awaited:
            self._prepared.iteration, self._epochs = self._saved["passes"] + 1, self._epochs + 1
            self._saved, self._awaited = {}, None

    def _new_loop(self, site: Site) -> Pass:
        # A look at the first batch leaves the epoch's number as it is, and yet the next look must see another batch.
        number = self._prepared.iteration + (0 if site.statement else self._peeks)
        return Pass(site, number, deque([Position(number)]))

    def _end(self, loop: Pass, batches_before: int, *, has_run_out: bool) -> None:
        if loop in self._loops:
            self._loops.remove(loop)
        if self._reader is loop:
            self._reader = None
        if self._loops:  # it lay inside another
            self._prepared.iteration = self._loops[-1].number
            return
        has_read = loop.batches > batches_before
        if loop.is_resumed and not loop.has_trained and self._saved:
            if has_read and (self._has_backward or not has_run_out):  # the training loop is yet to come
                self._awaited, self._prepared.iteration = self._saved["loop"], loop.number
                return
            self._saved, loop.has_trained = {}, True
        self._epochs += loop.has_trained
        if has_run_out or loop.has_trained:
            self._prepared.iteration, self._peeks = loop.number + 1, 0
        else:
            self._peeks += 1

    def _new_iterator(self) -> Iterator[Any]:
        iterator = self._iterate(running_loops(), lambda: reference())
        reference: Callable[[], object] = weakref.ref(iterator)
        return iterator

    def _iterate(self, made_in: list[Statement], itself: Callable[[], object]) -> Iterator[Any]:
        site, is_new = Site.here(made_in, self._run.outer_loops), True
        statements = frames.loops_around(frames.stack_of(sys._getframe()))
        self._run.undo_repeats(site)
        while (loop := self._begin(site)) is not None:
            restores, before, has_run_out = self._restores, loop.batches, False
            loop.iterator = itself
            self._loops.append(loop)
            try:
                self._run.saves.begin(site)
                with closing(self._batches(loop, is_new=is_new)) as batches:
                    for batch in batches:
                        try:
                            yield batch
                        except GeneratorExit:
                            self._run.saves.leave(
                                loop, lambda: frames.way_out(statements, frames.stack_of(sys._getframe()))
                            )
                            raise
                        if restores != self._restores:
                            break
                        if loop not in self._loops:
                            self._loops.append(loop)
                        self._run.saves.go_on(loop)
                    else:
                        has_run_out = True
                        return
            finally:
                if restores == self._restores:
                    self._end(loop, before, has_run_out=has_run_out)
            site = site._replace(counters=(self._last or {}).get("counters", []))  # it follows a rollback
            is_new = False

    def _reenter(self, loop: Pass) -> float:
        """Bring the script's `for` statement to where it was. Returns how many batches it takes in the whole epoch."""
        iterators = Iterators(loop.batches)
        limit = iterators.count_on()
        after = [each.gi_frame for each in iterators.after if type(each) is GeneratorType]
        zipped = [each.f_locals["self"] for each in after if each and each.f_code is PreparedLoader._iterate.__code__]
        is_spent = loop.is_spent or any(each._awaited and each._awaited["is_spent"] for each in zipped)
        if is_spent or loop.batches >= limit or self._run.has_left(iterators.index, is_inside=True):
            for each in zipped:  # which won't be asked
                each._end_saved_epoch()
            return loop.batches
        is_misnumbered = iterators.is_misnumbered and not is_first_item_unused()
        if is_misnumbered or (iterators.is_behind and self.saved_point == Point.REQUEST):
            self._run.warn(
                "zip() has paired the batch after the checkpoint with another item than before. For an exact resume, "
                "give zip() the prepared loader first."
            )
        return limit

    def _batches(self, loop: Pass, *, is_new: bool) -> Generator[Any, None, None]:
        """The script's iterator `is_new` unless it has had batches from before a rollback."""
        prepared, done = self._prepared, loop.batches
        is_reentered = loop.is_resumed and loop.site.statement and not loop.site.is_generator
        if is_reentered:
            self._run.rewind()
        limit = self._reenter(loop) if is_reentered and is_new and done else math.inf
        if loop.is_spent or done >= limit:
            return
        iterator = self._iterate_as_before(prepared)
        with closing(iterator), Patches() as patches:
            patches.wrap(prepared.base_dataloader, "__iter__", lambda _: self._read(loop))
            if self._is_dispatched and not prepared._drop_last:
                patches.wrap(prepared, "slice_fn", partial(_with_padding, loop, []))
            try:
                for batch in iterator:
                    patches.close()
                    if done and loop.batches == done and is_reentered:
                        self._run.rewind()  # Accelerate may have given all ranks the first one's generators
                    loop.batches, loop.is_spent = loop.batches + 1, prepared.end_of_dataloader
                    for _ in range(min(self._reads_per_step, len(loop.positions) - 1)):
                        loop.positions.popleft()
                    yield batch
                    if loop.batches >= limit:
                        return
                    if prepared not in prepared.gradient_state.dataloader_references:  # a loop inside this has ended
                        prepared.begin()
            finally:
                prepared.end()

    def _read(self, loop: Pass) -> Iterator[Any]:
        loader, batches = self._loader, None
        while True:
            if self._reader is not loop:
                loader._move(loop.positions[-1])
                self._reader, batches = loop, None
            try:
                batch = next(batches := batches or iter(loader))
            except StopIteration:
                return
            loop.positions.append(loader._position)
            yield batch

    # For the journal and the guard.

    def _length(self) -> int | None:
        return self._loader._length()

    def _relume_place(self) -> Cursor:
        position = self._position() if self._last else Position()
        return position.epoch, position.offset

    def _relume_skip(self, stretches: Sequence[tuple[Cursor, Cursor]], substitutes: bool) -> None:
        self._loader._relume_skip(stretches, self._loader._stream is None)  # the script counts on its length

    def _relume_samples(self, start: Cursor, end: Cursor) -> list[Any]:
        return self._loader._relume_samples(start, end)


def _with_padding(loop: Pass, calls: list[None], cut: Original, *others: Any, **named: Any) -> Any:
    """A dispatcher's first cut is of the samples to fill its last batch with. A resumed loop has those it had."""
    samples = cut(*others, **named)
    calls.append(None)
    if len(calls) > 1:
        return samples
    if not loop.padding:
        recursively_apply(lambda each: loop.padding.append(each.to("cpu", copy=True)), samples)
    kept = iter(loop.padding)

    def as_saved(tensor: Any) -> Any:
        saved = next(kept, tensor)
        return saved.to(tensor.device) if saved.shape == tensor.shape else tensor

    return recursively_apply(as_saved, samples)
