"""Ctrl-C, and any other exception that can come at any line, on any thread."""

import dis
import gc
import linecache
import os
import random
import re
import shutil
import signal
import sys
import threading
import warnings
from contextlib import suppress

import pytest

import relume
from relume._engine.runtime import without_collection
from relume._engine.tasks import Task, Threads
from tests.support.counting import checked_steps, run_steps, start
from tests.support.faults import Faulty
from tests.support.ranks import outcomes

SOURCE = os.path.dirname(relume.__file__)


@pytest.fixture(autouse=True)
def _ctrl_c_interrupts():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    yield
    signal.signal(signal.SIGINT, previous)


def _is_only_for_tracers(frame):
    """Python handles no signal at a bare `try:`, or just before a lock's release, and guards neither."""
    name = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    entered = re.match(r"\s*with self\.(\w+)[:,]", linecache.getline(frame.f_code.co_filename, frame.f_lineno))
    is_lock = entered and type(getattr(frame.f_locals["self"], entered[1], None)).__module__ == "_thread"
    return name == "NOP" or (is_lock and not name.startswith(("LOAD_FAST", "LOAD_DEREF")))


class Tripwire:
    """Raises KeyboardInterrupt at one line of Relume's, on the calling thread or on the others."""

    def __init__(self, is_main, place=None):
        self.passed, self.has_tripped, self.is_armed = {}, False, False
        self._is_main, self._place = is_main, place

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if event == "line" and self.is_armed and not self.has_tripped and not _is_only_for_tracers(frame):
            line = frame.f_code.co_filename, frame.f_lineno
            self.passed[line] = self.passed.get(line, 0) + 1
            if (*line, self.passed[line]) == self._place:
                self.has_tripped = True
                raise KeyboardInterrupt
        return self

    def __enter__(self):
        (sys if self._is_main else threading).settrace(self)
        return self

    def __exit__(self, *error):
        (sys if self._is_main else threading).settrace(None)


def interrupted_job(folder, wire):
    """A script that saves on Ctrl-C. Returns the step that it has saved last, and whether closing went well."""
    with wire:
        ckpt, state = start(folder / "run", frozen_items=530_000, archive=folder / "far", keep=1)
        ckpt.save(state.at(1), tag="kept", wait=True)
        try:
            wire.is_armed = True
            ckpt.save(state.at(2), tag="kept")
            ckpt.save(state.at(3), wait=True)
            ckpt.close()
            return 3, True
        except (KeyboardInterrupt, relume.SaveError):
            assert wire.has_tripped
        try:
            ckpt.save(state.at(4), wait=True)
        except relume.CheckpointError as error:
            assert "closed" in str(error)
            ckpt.close()
            return 3, False
        try:
            ckpt.close()
        except relume.SaveError as error:
            assert "archive" in str(error)
            return 4, False
        return 4, True


def check_interrupts(folder, is_main, count):
    interrupted_job(folder / "dry", wire := Tripwire(is_main))
    places = sorted({(*line, turn) for line, turns in wire.passed.items() for turn in (1, turns)})
    tripped = 0
    for number, place in enumerate(random.Random(1).sample(places, min(count, len(places)))):
        trial = folder / str(number)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            last, is_closed = interrupted_job(trial, wire := Tripwire(is_main, place))
        tripped += wire.has_tripped
        assert checked_steps(trial / "run")[-1] == last, place
        assert checked_steps(trial / "far")[-1:] == [last] or not is_closed, place
        assert relume.open(trial / "run", tag="kept").step in (1, 2), place
        assert run_steps(trial / "run", [], frozen_items=530_000, timeout=1) == last, place
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler or "signals.py" in place[0], place
        signal.signal(signal.SIGINT, signal.default_int_handler)
        assert gc.isenabled() or "gc.enable()" in linecache.getline(*place[:2]), place  # where only a tracer gets in
        gc.enable()
        shutil.rmtree(trial)
    assert tripped > min(count, len(places)) / 2


@pytest.mark.parametrize("is_main", [True, False], ids=["the caller", "the workers"])
@pytest.mark.parametrize(
    "count", [pytest.param(20, marks=pytest.mark.slow), pytest.param(10**6, marks=pytest.mark.soak)]
)
@pytest.mark.timeout(7200)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_an_interrupt_at_any_line_leaves_right_checkpoints_and_a_working_checkpointer(tmp_path, is_main, count):
    check_interrupts(tmp_path, is_main, count)


def test_two_calls_that_cross_leave_the_garbage_collector_on(monkeypatch):
    first, is_enabled = without_collection(), gc.isenabled

    def as_the_first_ends():
        answer = is_enabled()
        first.__exit__(None, None, None)
        return answer

    first.__enter__()
    monkeypatch.setattr(gc, "isenabled", as_the_first_ends)
    with without_collection():
        monkeypatch.undo()
    is_on = gc.isenabled()
    gc.enable()
    assert is_on


def interrupt_at(disk, call, part, times=1):
    """Send real SIGINTs to the main thread from within one system call."""

    def before(name, path):
        if name == call and part in path:
            disk.heal()
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)

    disk.before = before


def test_a_first_ctrl_c_lets_the_save_finish(tmp_path, capfd):
    disk = Faulty()
    ckpt, state = start(disk.folder(tmp_path), background=False)
    interrupt_at(disk, "create", "safetensors")
    with ckpt, pytest.raises(KeyboardInterrupt):
        ckpt.save(state.at(1))
    assert checked_steps(tmp_path) == [1] and "Ctrl-C again" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("call, part, steps", [("create", "safetensors", [1, 3]), ("scan", "notes", [2, 3])])
def test_a_second_ctrl_c_breaks_the_save_off(tmp_path, call, part, steps):
    disk = Faulty()
    ckpt, state = start(disk.folder(tmp_path), background=False, keep=1)
    with ckpt:
        ckpt.save(state.at(1), tag="kept")
        interrupt_at(disk, call, part, times=2)
        with pytest.raises(KeyboardInterrupt):
            ckpt.save(state.at(2), tag="kept")
        ckpt.save(state.at(3))
    assert checked_steps(tmp_path) == steps and len(os.listdir(tmp_path / "data")) == 2


def test_the_programs_own_handler_gets_the_signal_once_the_call_has_ended(tmp_path):
    disk, seen = Faulty(), []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(checked_steps(tmp_path)))
    interrupt_at(disk, "create", "safetensors")
    run_steps(disk.folder(tmp_path), [1], background=False)
    assert seen == [[1]]


def test_the_buffer_is_not_reused_after_an_interrupted_wait(tmp_path):
    disk, main = Faulty(), threading.get_ident()
    ckpt, state = start(disk.folder(tmp_path), keep=None)
    arrived, released = disk.hold("create", "safetensors")
    ckpt.save(state.at(1))
    assert arrived.wait(60)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT)).start()
            ckpt.save(state.at(2))
    released.set()
    ckpt.save(state.at(2))
    ckpt.close()
    assert checked_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_a_callback_that_exits_on_a_worker_stops_nothing(tmp_path, size, kind):
    def leave(event):
        raise kind

    def body(group):
        return run_steps(tmp_path / "run", [1, 2, 3], group=group, archive=tmp_path / "far", on_event=leave, keep=1)

    with pytest.warns(relume.CheckpointWarning, match="on_event raised"):
        assert outcomes(size, body) == [0] * size
    assert checked_steps(tmp_path / "run") == checked_steps(tmp_path / "far") == [3]


@pytest.mark.parametrize("kind", ["save", "archive"])
def test_a_callback_that_waits_for_its_own_thread_gets_an_error(tmp_path, kind):
    errors, called = [], threading.Event()

    def close(event):
        if event["event"] == kind:
            try:
                ckpt.close()
            except relume.CheckpointError as error:
                errors.append(error)
            called.set()

    ckpt, state = start(tmp_path / "run", archive=tmp_path / "far", on_event=close)
    ckpt.save(state.at(1))
    assert called.wait(60)
    with suppress(relume.CheckpointError):
        ckpt.close()
    assert "on_event" in str(errors[0]) and checked_steps(tmp_path / "run") == [1]


@pytest.mark.parametrize("call, part", [("create", "commits"), ("write", "safetensors"), ("create", "notes/0+2")])
def test_an_archive_call_that_wakes_after_its_timeout_changes_nothing(tmp_path, call, part):
    disk, archived = Faulty(), threading.Event()
    arrived, released = disk.hold(call, part)

    def on_event(event):
        if (event["event"], event["step"]) == ("archive", 2):
            archived.set()

    ckpt, state = start(tmp_path / "run", archive=disk.folder(tmp_path / "far"), timeout=0.3, on_event=on_event, keep=1)
    with warnings.catch_warnings(), ckpt:
        warnings.simplefilter("ignore")
        ckpt.save(state.at(1))
        assert arrived.wait(60)
        (stalled,) = (thread for thread in threading.enumerate() if thread.name == "relume-upload")
        disk.heal()
        ckpt.save(state.at(2))
        assert archived.wait(60)
        released.set()
        stalled.join()
        assert checked_steps(tmp_path / "far")[-1] == 2
        ckpt.save(state.at(3))
    assert checked_steps(tmp_path / "far") == [3] and len(os.listdir(tmp_path / "far/data")) == 1


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="a thread has no such lock any more")
def test_no_wait_hangs_after_a_ctrl_c_in_pythons_own_wait_at_exit():
    """That takes each thread's lock and lets go of it, and may be interrupted in between."""
    task = Task(Threads(), lambda: None)
    task.start("saving", is_daemon=False)
    with task._thread._tstate_lock:
        waiter = threading.Thread(target=task.wait, daemon=True)
        waiter.start()
        waiter.join(30)
        assert not waiter.is_alive()
