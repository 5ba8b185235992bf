"""The objects that a job tracks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

from relume._engine import events, frames
from relume._engine.restore.matching import RestoreRequest
from relume._engine.run.chosen import Chosen
from relume._engine.runtime import Runtime, without_collection
from relume._script.selection import LOCALS, Selection
from relume._state import registry
from relume._state.beside import capture_changes
from relume._state.capture import Capture, Refusal
from relume._state.generators import encode_globals
from relume._state.given import Given
from relume._state.nodes import GIVEN, GLOBALS, UnsupportedError
from relume._state.origins import MODULES, Origins
from relume._state.paths import Patterns
from relume._state.reducers import Reducers
from relume._state.rehearsal import rehearse
from relume._state.snapshot import Snapshot
from relume._state.tracked import Tracked, check_trackable, dropped
from relume._state.watching import CLASSES
from relume.errors import SaveError


class Belongings:
    """What a program has given to a Checkpointer. It may refer back to that, as a trainer that tracks itself does."""

    def __init__(self, on_event: Callable[[dict[str, Any]], object] | None = None) -> None:
        self.objects: dict[str, Any] = {}
        self.given = Given()
        self.on_event = on_event
        self.on_drop: Callable[[Belongings], None] | None = None

    def __del__(self) -> None:
        if self.on_drop:
            self.on_drop(self)


class Tracking:
    """A job's tracked objects, and what it knows of them between saves. None of it is collective."""

    def __init__(
        self,
        runtime: Runtime,
        rank: int,
        ranks_by_torch_rank: Mapping[int, int],
        notes_start: bool,
        belongings: Belongings,
    ) -> None:
        """`notes_start` says that objects are tracked as a script has set them up, and not just in order to save."""
        self._belongings: Callable[[], Belongings | None] = lambda: belongings
        self.shares_loop: Callable[[], bool] = bool
        """Whether another Checkpointer steps in this one's loop, whose objects a rollback would not take along."""
        self.refusal: str | None = None
        """Why they must not be saved. It is set before a restore changes anything, and cleared once that has ended."""
        self.rules = Reducers(None)
        """Those of the last resume, which hold for its rollbacks too."""
        self.ignored = Patterns()
        """What is meant to start afresh."""
        self.is_rehearsed = False
        self._chosen = Chosen(lambda value: self._hook([value]))
        self._runtime, self._rank, self._ranks, self._notes_start = runtime, rank, ranks_by_torch_rank, notes_start
        self._optional: set[str] = set()
        self._dropped: set[str] = set()
        self._warned: set[str] = set()
        self._undo = ExitStack()

    @property
    def objects(self) -> dict[str, Any]:
        return (self._belongings() or Belongings()).objects

    @property
    def _given(self) -> Given:
        return (self._belongings() or Belongings()).given

    @_given.setter
    def _given(self, given: Given) -> None:
        (self._belongings() or Belongings()).given = given

    def on_event(self, event: dict[str, Any]) -> None:
        if (belongings := self._belongings()) and belongings.on_event:
            belongings.on_event(event)

    def hand_over(self, on_drop: Callable[[], None]) -> Belongings | None:
        """Refer to the belongings only weakly, until the caller lets go of them."""

        def take_back(belongings: Belongings) -> None:
            self._belongings, belongings.on_drop = lambda: belongings, None
            on_drop()

        if belongings := self._belongings():
            self._belongings, belongings.on_drop = weakref.ref(belongings), take_back
        return belongings

    def add(self, objects: Mapping[str, Any], is_optional: bool) -> None:
        objects = {name: value for name, value in objects.items() if not self.ignored.match(name)}
        for name, value in objects.items():
            check_trackable(name, value)
        self._hook(objects.values())
        self.objects.update(objects)
        self._optional.update(objects if is_optional else ())
        if self._notes_start:
            with without_collection():
                self._given.take(objects, self.ignored, self._chosen.namespaces)

    def _hook(self, values: Collection[Any]) -> None:
        for library in registry.libraries():
            library.on_track(values, self._undo)

    def add_all(self, selection: Selection) -> None:
        """A later resume only warns if its checkpoint lacks one of them."""
        self.ignore(selection.left_out)
        self.add(self._chosen.add(selection, self.objects), is_optional=True)
        # The script has not named them, and so may well let go of them.
        self._dropped.update(selection.objects, [LOCALS])

    def ignore(self, paths: Iterable[str]) -> None:
        new = Patterns(paths, "ignore").texts
        homes = (f"{MODULES}/", f"{CLASSES}/", f"{CLASSES}/__main__.")
        self.ignored = Patterns([*self.ignored.texts, *new, *(home + each for home in homes for each in new)])
        for name in list(filter(self.ignored.match, self.objects)):
            del self.objects[name]
        self._chosen.drop(self.ignored, self.objects)

    @property
    def _left_alone(self) -> Patterns:
        """What no save takes, and no rollback undoes."""
        return Patterns([*self.ignored.texts, *lazy]) if (lazy := self._chosen.lazy_paths) else self.ignored

    @property
    def accounted_for(self) -> Patterns:
        """The variables and paths that the script need not be warned of. What `on_event` fills is a log."""
        code = getattr((self._belongings() or Belongings()).on_event, "__code__", None)
        logs = (*code.co_freevars, *code.co_names) if code else ()
        return Patterns([*self.ignored.texts, *logs, *self._chosen.saved_variables, *self._chosen.saved_attributes])

    @property
    def origins(self) -> Origins:
        return self._given.origins

    def read_variables(self) -> None:
        self._chosen.read(self.objects, is_whole=False)

    def release(self) -> None:
        """Take off whatever has been put on the objects and their libraries, and let go of them."""
        self._undo.close()
        self.objects.clear()
        self._given = Given()

    def request(self, *, is_first: bool = False) -> RestoreRequest:
        """A first restore finds the objects as the script has set them up."""
        self._chosen.read(self.objects, is_whole=True)
        if not is_first:
            self._given.is_first_restore = False
        elif self._notes_start and self.refusal is None:
            self._given = Given(is_settled=True)  # and the one before lets go of the objects
            with without_collection():
                self._given.take(self.objects, self.ignored, self._chosen.namespaces)
        return RestoreRequest(
            self.objects,
            self.rules,
            call="resume(",
            optional=self._optional,
            ignored=self.ignored if is_first else self._left_alone,
            dispensable=self._chosen.dispensable,
            around_shards=self._chosen.around_shards,
            torch_ranks=frozenset(self._ranks),
            on_touch=self._refuse_saves,
            given=self._given if self._notes_start else None,
        )

    def _refuse_saves(self) -> None:
        self.refusal = (
            "a restore failed part-way, so the tracked objects hold a mix of old and new values, which "
            "must not be saved. Restart the job, or resume from another checkpoint."
        )

    def end_restore(self) -> None:
        self._given.is_first_restore, self.refusal = False, None
        self._chosen.write(self.objects)

    def gradient_state(self, may_wait: bool = False) -> tuple[bool, bool]:
        """Whether gradients are out of reach, and whether waiting would give a checkpoint that can be resharded."""
        tracked = cache(partial(Tracked, self.objects, finds_arrays=False))
        is_hidden, is_mid_step = zip(*(each.readiness(tracked, may_wait) for each in registry.libraries()), strict=True)
        return any(is_hidden), any(is_mid_step)

    def _new_capture(self, *, with_origins: bool = True) -> Capture:
        origins = self._given.origins if self._notes_start and with_origins else None
        self._chosen.read(self.objects, is_whole=True)
        capture = Capture(self.objects, self._rank, self._ranks, cache(frames.is_last_in_loop), origins)
        capture.ignored = self._left_alone or None
        return capture

    def let_go(self) -> None:
        """Of the script's first objects that the run has dropped."""
        self._given.origins.sweep()

    def check_start(self) -> None:
        """Before a first step: refuse what no save could take."""
        origins = self._given.origins
        for entry in origins.doubtful:
            try:
                Capture({}, 0, {}, origins=origins).encode(entry.get(), entry.label)
            except Refusal:
                self._new_capture().run()  # which knows whom to blame

    def snapshot(self, *, is_ending: bool = False) -> Snapshot:
        """All that this rank has to save. A program that `is_ending` may well have dropped its objects."""
        if self.refusal:
            raise SaveError(self.refusal)
        for name in set() if is_ending else set(dropped(self.objects, self._given.origins)) - self._dropped:
            self._dropped.add(name)
            events.warn(
                f"the program no longer refers to the tracked object {name!r}, so an old value is being saved. "
                "If the loop rebinds it, keep it in a dict that the loop updates, and track that."
            )
        try:
            warnings = self._chosen.mixed_set_up(self.ignored)
            self.let_go()
            capture, snapshot = self.capture(warnings, partial(capture_changes, self._given.origins, warnings))
            if self._given.is_reliable:
                snapshot.trees[GIVEN] = self._given.record(capture)
            if not self.is_rehearsed:
                warnings += filter(None, [rehearse(capture.tracked, snapshot.trees, self._given, self.ignored)])
            self.is_rehearsed = True
            for warning in [each for each in warnings if each not in self._warned]:
                self._warned.add(warning)
                events.warn(warning)
            self._mark_constants(capture)
            if self._runtime.has_generators:
                snapshot.trees[GLOBALS] = encode_globals(self.objects)
        except UnsupportedError as error:
            raise SaveError(f"cannot save: a tracked module {error}") from None
        self.read_variables()
        return snapshot

    def capture(
        self, warnings: list[str], beside: Callable[[Capture], object] | None = None
    ) -> tuple[Capture, Snapshot]:
        """A handle that has got into what `track_all` chose is left out, as it would have been at the start.

        Only with `beside` does it know the objects' origins.
        """
        while True:
            capture = self._new_capture(with_origins=beside is not None)
            try:
                return capture, capture.run(beside or id)
            except SaveError:
                refusal = capture.refusal
                if not refusal or self.ignored.match(refusal.path) or not (path := self._chosen.part_around(refusal)):
                    raise
            self.ignored = Patterns([*self.ignored.texts, path])
            warnings.append(
                f"{refusal}. So {path} is left out, and a restart has it as the script sets it up. If that is meant, "
                f'add: ckpt.ignore("{path}")'
            )

    def _mark_constants(self, capture: Capture) -> None:
        """An array that seems not to have changed goes with the frozen ones, whose file checkpoints can share."""
        for array, value in capture.arrays.values() if self._chosen.names else ():
            if array.name in self._chosen.names and (entry := self.origins.of(value)) and entry.first:
                array.is_frozen |= not entry.first.has_changed(value)
