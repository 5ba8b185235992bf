"""Saves and restores on simulated GPUs, whose work completes late and out of order."""

import contextlib
import itertools
import sys
import threading
import warnings
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

import relume
import relume.torch
from relume._drill.checksums import Checksums
from relume._engine import save as saving
from relume._engine.options import DEFAULTS, Options
from relume._engine.runtime import Runtime
from relume._engine.save.staging import Staging
from relume._state.capture import Capture
from relume._state.handlers.torch import devices, transfers
from relume._state.handlers.torch.gradients import watch_optimizers
from tests.support.alone import heard, resume, run, save
from tests.support.overlaps import delay_copies
from tests.support.sizes import scaled

SIZE = 8192
seeded = pytest.mark.parametrize("gpus", range(4), indirect=True)


def add_one(tensor):
    tensor += 1


def values(*tensors):
    return {value for each in tensors for value in each.detach().unique().tolist()}


def layers(gpus, index=0):
    return gpus.place(torch.nn.ParameterList(torch.zeros(SIZE) for _ in range(4)), index)


class AddOne(torch.optim.Optimizer):
    """After n steps, every weight is n."""

    def __init__(self, gpus, model, **settings):
        super().__init__(model.parameters(), settings)
        self.update = partial(gpus.launch, add_one, *model.parameters())

    def step(self):
        self.update()


@seeded
@pytest.mark.parametrize("options", [{}, {"background": False}, {"overlap": True}, {"staging": 40_000}], ids=str)
def test_a_save_waits_for_every_stream_of_every_gpu(tmp_path, gpus, options):
    state = [gpus.place(torch.zeros(SIZE)), gpus.place(torch.zeros(SIZE), 1), gpus.place(torch.zeros(64, 64).T)]
    with relume.Checkpointer(tmp_path, **options) as ckpt:
        ckpt.track(state=state)
        for tensor in state:
            side = gpus.Stream(tensor.device)
            for _ in range(5):
                gpus.launch(add_one, tensor, stream=side)
        ckpt.save(1)
        gpus.launch(add_one, *state)
        gpus.drain()
    assert values(*relume.open(tmp_path)["state"]) == {5}
    assert not gpus.pinned


@pytest.mark.parametrize("background", [True, False])
def test_a_save_waits_for_a_gpu_that_writes_to_the_host(tmp_path, gpus, background):
    offloaded = torch.zeros(SIZE)
    gpus.launch(add_one, offloaded, stream=gpus.Stream())
    save(tmp_path, background, offloaded=offloaded)
    assert values(relume.open(tmp_path)["offloaded"]) == {1}


def test_a_gradient_that_is_still_being_computed_is_not_taken_for_zeros(tmp_path, gpus):
    model, fresh = layers(gpus), layers(gpus)
    model[0].grad = torch.zeros_like(model[0])
    gpus.launch(add_one, model[0].grad, stream=gpus.Stream())
    save(tmp_path, model=model)
    resume(tmp_path, model=fresh)
    assert values(fresh[0].grad) == {1}


class Cloning:
    """Its state is a copy, made and loaded by kernels."""

    def __init__(self, tensor):
        self.tensor = tensor

    def state_dict(self):
        return {"tensor": torch.empty_like(self.tensor).copy_(self.tensor)}

    def load_state_dict(self, state):
        self.tensor.copy_(state["tensor"])


@seeded
def test_kernels_that_state_dict_and_load_state_dict_queue_are_waited_for(tmp_path, gpus):
    save(tmp_path, state=Cloning(gpus.place(torch.full([SIZE], 7.0))))
    assert values(relume.open(tmp_path)["state"]["tensor"]) == {7}
    fresh = Cloning(gpus.place(torch.zeros(SIZE)))
    resume(tmp_path, state=fresh)
    assert values(fresh.tensor) == {7}


@seeded
@pytest.mark.parametrize("is_on_host", [False, True])
def test_a_restore_comes_after_all_queued_work(tmp_path, gpus, is_on_host):
    tensor, side = torch.zeros(SIZE) if is_on_host else gpus.place(torch.zeros(SIZE)), gpus.Stream()
    save(tmp_path, tensor=torch.full([SIZE], 7.0))
    for _ in range(5):
        gpus.launch(add_one, tensor, stream=side)
    resume(tmp_path, tensor=tensor)
    gpus.drain()
    assert values(tensor) == {7}


def test_a_write_to_strided_memory_is_whole_when_it_returns(gpus):
    tensor = gpus.place(torch.zeros(8, 8).T)
    devices.DeviceMemory.of_tensor(tensor).write(0, np.ones(64, np.float32).view(np.uint8))
    assert values(tensor) == {1}


@pytest.fixture
def overlapping(tmp_path, monkeypatch, gpus):
    """Saves with overlap, lets `step` race the late copies, and returns the saved weights' values."""
    events = delay_copies(monkeypatch)

    def race(step):
        ckpt.save(next(numbers))
        race.was_late = not gpus.is_idle()
        step()
        gpus.run_until(lambda: not gpus.current_stream(torch.device("cuda:0")).waiting)
        for event in events:
            event.set()
        ckpt.wait()
        return values(*relume.open(tmp_path)["model"].values())

    numbers = itertools.count(1)
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        race.track = ckpt.track
        yield race


@contextlib.contextmanager
def said(*reasons):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        yield
    texts = [str(each.message) for each in found if each.category is relume.CheckpointWarning]
    assert len(texts) == len(reasons) and all(map(str.__contains__, texts, reasons)), texts


@seeded
def test_an_ordinary_step_is_held_for_the_late_copies(gpus, overlapping):
    optimizer = AddOne(gpus, model := layers(gpus))
    overlapping.track(model=model, optimizer=optimizer)
    optimizer.step()
    with said():
        for count in (1, 2, 3):
            assert overlapping(optimizer.step) == {count}
            assert overlapping.was_late


@seeded
@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("graph", "CUDA graph"),
        ("capturable, captured before track()", "capturable"),
        ("hookless", "not been seen to step"),
        ("untracked optimizer", "no tracked optimizer"),
    ],
)
def test_a_step_that_cannot_be_held_is_not_overlapped(gpus, overlapping, kind, reason):
    optimizer = AddOne(gpus, model := layers(gpus), capturable=kind.startswith("capturable"))
    overlapping.track(model=model, **({} if kind == "untracked optimizer" else {"optimizer": optimizer}))
    step = gpus.capture(optimizer.step if kind == "graph" else optimizer.update)
    step() if kind == "hookless" else optimizer.step()
    with said(reason):
        assert [overlapping(step) for _ in range(3)] == [{1}, {2}, {3}]


@seeded
def test_trust_ends_when_steps_stop_running_the_hook_and_returns_with_it(gpus, overlapping):
    optimizer = AddOne(gpus, model := layers(gpus))
    overlapping.track(model=model, optimizer=optimizer)
    optimizer.step()
    assert overlapping(lambda: None) == {1} and overlapping.was_late
    optimizer.update()
    with said("not been seen to step"):
        assert overlapping(optimizer.update) == {2}
    optimizer.step()
    assert overlapping(optimizer.step) == {4} and overlapping.was_late


@pytest.mark.parametrize("is_before_step", [False, True])
def test_a_loop_that_writes_between_steps_is_not_overlapped(gpus, overlapping, is_before_step):
    optimizer = AddOne(gpus, model := layers(gpus))
    overlapping.track(model=model, optimizer=optimizer)

    def step():
        for part in (model[2].detach().abs_, optimizer.step)[:: 1 if is_before_step else -1]:
            part()

    step(), step()
    with said("model/2: it has changed outside"):
        assert [overlapping(step) for _ in range(2)] == [{2}, {3}]


@seeded
def test_a_hookless_step_with_no_warning_sign_fails_one_save(tmp_path, gpus, overlapping):
    optimizer = AddOne(gpus, model := layers(gpus))
    overlapping.track(model=model, optimizer=optimizer)
    optimizer.step()
    with pytest.raises(relume.SaveError, match="was changed outside"):
        overlapping(optimizer.update)
    assert relume.checkpoints(tmp_path) == []
    optimizer.step()
    with said("has changed during a save"):
        assert overlapping(optimizer.update) == {3}


def interrupted(function, line_count):
    """Raise KeyboardInterrupt at that line of the staging code. Returns whether it got so far."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith((*saving.__path__, devices.__file__)):
            return None
        if event == "line" and next(lines) == line_count:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.fixture
def staged(gpus, tmp_path, request):
    """A stage, and a job to fill it from."""
    model = gpus.place(torch.nn.ParameterList([torch.zeros(SIZE), torch.zeros(4)]))
    options = Options.of(DEFAULTS | {"directory": tmp_path} | getattr(request, "param", {"overlap": True}))
    optimizer, stage = AddOne(gpus, model), Staging(Runtime(), options, 0)

    def snapshot():
        optimizer.step()
        return Capture({"model": model, "optimizer": optimizer}, 0, {}).run()

    with ExitStack() as end:
        watch_optimizers([optimizer], end)
        yield stage, snapshot, model
    stage.release()


@pytest.mark.parametrize("staged", [{"overlap": True}, {"device_staging": "auto"}], indirect=True, ids=str)
@pytest.mark.parametrize("afterwards", ["fill", "release"])
def test_an_interrupt_at_any_line_of_fill_leaves_the_stage_usable(gpus, staged, afterwards):
    stage, snapshot, model = staged
    job_stream = gpus.current_stream(model[0].device)
    for line in itertools.count():
        was_interrupted = interrupted(partial(stage.fill, snapshot()), line)
        assert gpus.current_stream(model[0].device) is job_stream
        stage.abandon()
        stage.hold()
        if afterwards == "fill":
            stage.fill(second := snapshot()).copy()
            gpus.drain()
            found = [memory.flat.view(np.float32) for array in second.arrays for _, memory in array.blocks]
            assert set(np.concatenate(found).tolist()) == values(*model)
        stage.release()
        assert gpus.is_idle() and not gpus.pinned and not gpus.spare_bytes
        if not was_interrupted:
            break
    assert line > 100


def test_an_interrupt_at_any_line_of_release_is_made_good_by_another(gpus, staged):
    stage, snapshot, _ = staged
    for line in itertools.count():
        stage.fill(snapshot())
        was_interrupted = interrupted(stage.release, line)
        stage.release()
        assert gpus.is_idle() and not gpus.pinned
        if not was_interrupted:
            break
    assert line > 10


def test_an_interrupted_hold_still_holds_the_next_step(gpus, staged):
    stage, snapshot, _ = staged
    for line in itertools.count():
        overlap, waits = stage.fill(snapshot()).pending[0], []

        class Wake:
            """The copy ends during the third wait."""

            def wait(self, timeout, overlap=overlap, waits=waits):
                waits.append(timeout)
                if len(waits) == 3:
                    before = sys.gettrace()
                    sys.settrace(None)  # it stands for another thread
                    overlap.copy()
                    sys.settrace(before)

            def ring(self):
                pass

        overlap._wake = Wake()
        was_interrupted = interrupted(stage.hold, line)
        snapshot()
        assert len(waits) == 3
        overlap.confirm()
        if not was_interrupted:
            break
    assert line > 10


def test_an_abandoned_overlap_cannot_be_committed(staged):
    stage, snapshot, _ = staged
    overlap = stage.fill(snapshot()).pending[0]
    stage.abandon()
    overlap.copy()
    with pytest.raises(relume.SaveError, match="given up"):
        overlap.confirm()


def trained(model, kind, **settings):
    optimizer = kind(model.parameters(), **settings)
    for each in model.parameters():
        each.grad = torch.zeros_like(each)
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def placement(optimizer):
    (group,) = optimizer.param_groups
    where = [{key: str(value.device) for key, value in optimizer.state[each].items()} for each in group["params"]]
    return where, {key: group.get(key) for key in ("fused", "foreach", "capturable")}


@pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
@pytest.mark.parametrize("is_reversed", [False, True], ids=["to a GPU", "to the host"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (torch.optim.Adam, {"fused": True}),
        (torch.optim.Adam, {"capturable": True}),
        (torch.optim.Adam, {"foreach": True}),
        (torch.optim.NAdam, {"capturable": True}),
        (torch.optim.NAdam, {}),
        (torch.optim.ASGD, {}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_restored_state_lies_where_the_live_optimizer_would_put_it(tmp_path, gpus, kind, settings, is_reversed):
    def on_host():
        return torch.nn.ParameterList(torch.zeros(SIZE) for _ in range(4))

    sides = [(on_host, {}), (partial(layers, gpus, 1), settings)]
    (old_model, old_settings), (model, settings) = sides[::-1] if is_reversed else sides
    save(tmp_path, **trained(old_model(), kind, **old_settings))
    optimizer = kind((fresh := model()).parameters(), **settings)
    resume(tmp_path, model=fresh, optimizer=optimizer)
    assert placement(optimizer) == placement(trained(model(), kind, **settings)["optimizer"])


def test_a_resume_names_the_settings_that_it_leaves(tmp_path, gpus):
    save(tmp_path, **trained(layers(gpus), torch.optim.Adam, fused=True, lr=0.5))
    optimizer = torch.optim.Adam((model := layers(gpus)).parameters())
    with said("optimizer keeps fused=None, where the checkpoint has fused=True"):
        resume(tmp_path, model=model, optimizer=optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_new_tensors_go_to_the_jobs_gpu_and_host_tensors_stay(tmp_path, gpus):
    save(tmp_path, model=layers(gpus), made=[gpus.place(torch.ones(3)), torch.ones(3), torch.ones(3)])
    made = [None, None, gpus.place(torch.ones(0), 1)]
    resume(tmp_path, model=layers(gpus, 1), made=made)
    assert [str(each.device) for each in made] == ["cuda:1", "cpu", "cuda:1"]


@pytest.mark.parametrize(("was_on_gpu", "expected"), [(False, "cuda:1"), (True, "cpu")])
def test_a_new_buffer_follows_its_module_if_it_was_with_it(tmp_path, gpus, was_on_gpu, expected):
    old, fresh = torch.nn.Linear(2, 2), gpus.place(torch.nn.Linear(2, 2), 1)
    if was_on_gpu:
        gpus.place(old)
    old.register_buffer("mean", torch.ones(2))
    old.register_buffer("cache", torch.ones(2), persistent=False)
    fresh.register_buffer("mean", None)
    save(tmp_path, model=old)
    resume(tmp_path, model=fresh)
    assert [str(each.device) for each in (fresh.mean, fresh.cache)] == [expected] * 2


@pytest.mark.parametrize("has_stray_context", [False, True])
@pytest.mark.parametrize(
    ("before", "after"), [([1], [0]), ([0], [1]), ([1], [1]), ([0, 1], [1, 0])], ids=lambda each: str(each)
)
def test_a_random_stream_follows_the_job_to_another_gpu(tmp_path, gpus, before, after, has_stray_context):
    def job(folder, indexes, total):
        gpus.contexts.intersection_update(())
        gpus.contexts.update([0] * has_stray_context)
        state, drawn = [gpus.place(torch.zeros(4), index) for index in indexes], []
        for generator in gpus.generators:
            generator.manual_seed(0)

        def step(number):
            drawn.append(
                [torch.rand(at + 1, generator=gpus.generators[index]).tolist() for at, index in enumerate(indexes)]
            )

        assert run(tmp_path / folder, {"state": state}, total, step) == []
        return drawn

    assert job("parts", before, 2) + job("parts", after, 4) == job("whole", before, 4)


@pytest.mark.parametrize("is_moved_first", [True, False])
def test_a_random_stream_follows_a_plain_load_too(tmp_path, gpus, is_moved_first):
    gpus.generators[1].manual_seed(5)
    path = relume.torch.save_checkpoint(tmp_path, layers(gpus, 1), None, None, 1, 0, 0.0)
    gpus.contexts.clear()
    model = torch.nn.ParameterList(torch.zeros(SIZE) for _ in range(4))
    relume.torch.load_checkpoint(path, gpus.place(model) if is_moved_first else model)
    assert gpus.generators[0].initial_seed() == 5


def test_a_gpu_that_gets_no_random_state_is_named(tmp_path, gpus):
    save(tmp_path, tensor=torch.zeros(4))
    with said("no random state for cuda:1"):
        resume(tmp_path, tensor=gpus.place(torch.zeros(4), 1))


def test_a_new_tensor_goes_to_the_one_gpu_in_use(tmp_path, gpus):
    save(tmp_path, made=[gpus.place(torch.ones(3), 1)])
    resume(tmp_path, made=(made := [None]))
    assert str(made[0].device) == "cuda:1"


@pytest.mark.parametrize("kind", ["mps", "privateuseone"])
def test_another_kind_of_device_is_left_asleep_until_it_is_used_and_then_has_its_generator_saved(tmp_path, gpus, kind):
    backend = gpus.others[kind]
    save(tmp_path / "host", tensor=torch.zeros(4))
    assert not backend.calls
    save(tmp_path / "device", tensor=(tensor := gpus.place(torch.zeros(4), 0, kind)))
    expected = torch.rand(4, generator=backend.generator)
    resume(tmp_path / "device", tensor=tensor)
    assert torch.equal(torch.rand(4, generator=backend.generator), expected)


def test_a_single_element_is_saved_whatever_its_strides(tmp_path, gpus):
    model = gpus.place(torch.nn.Conv2d(128, 128, 1).to(memory_format=torch.channels_last))
    optimizer, column = torch.optim.SGD(model.parameters()), gpus.place(torch.ones(1, 4))[:, 0]
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, column=column)
        optimizer.step()
        ckpt.save(1)
    found = relume.open(tmp_path)
    assert torch.equal(found["model"]["weight"], model.weight) and values(found["column"]) == {1}


def test_no_two_threads_meet_in_mps(tmp_path, gpus, monkeypatch):
    def copy(target, source, real=gpus.copy_on_other):
        turn = devices.DeviceMemory.of_tensor(model[0]).device._turn
        other = threading.Thread(target=lambda: could_enter.append(turn.acquire(False) and not turn.release()))
        other.start(), other.join()
        return real(target, source)

    model, could_enter = gpus.place(torch.nn.ParameterList([torch.ones(128, 128).T]), 0, "mps"), []
    optimizer = torch.optim.SGD(model.parameters())
    monkeypatch.setattr(gpus, "copy_on_other", copy)
    with scaled(block_bytes=16384), relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        optimizer.step()
        with said("can't be read beside the job's own work"):
            ckpt.save(1)
        ckpt.resume()
    assert len(could_enter) >= 8 and not any(could_enter)


def test_addresses_on_mps_are_compared_only_within_a_storage(tmp_path, gpus, monkeypatch):
    def state(first):
        whole, other = (gpus.place(torch.full([128], first + at), 0, "mps") for at in (0.0, 1.0))
        return [whole[:64], whole[64:], other[:64]]

    saved, fresh, untracked = state(1), state(7), gpus.place(torch.zeros(128), 0, "mps")
    assert saved[1].data_ptr() == saved[2].data_ptr()
    save(tmp_path, state=saved)
    monkeypatch.setattr("relume._engine.restore.loader.Comparison", None)  # nothing is read twice
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(state=fresh, long=(long := gpus.place(torch.zeros(SIZE), 0, "mps")))
        with heard():
            ckpt.resume(skip=["long"])
        checksums, later = Checksums([ckpt._job]), gpus.place(torch.zeros(4), 0, "mps")
    assert [values(each) for each in fresh] == [{1}, {1}, {2}]
    found = [checksums.path_of(each) for each in (untracked, later, long[5:9])]
    assert found == [None, None, "long"]


@pytest.mark.parametrize("options", [{}, {"background": False}, {"device_staging": "auto"}], ids=str)
def test_a_save_waits_for_the_jobs_streams_but_not_for_a_receive_that_is_posted_ahead(
    tmp_path, gpus, monkeypatch, options
):
    monkeypatch.setattr(transfers, "_PATIENCE_S", 0)
    tensor = gpus.place(torch.zeros(SIZE))
    with relume.Checkpointer(tmp_path, keep=None, **options) as ckpt:
        ckpt.track(tensor=tensor)
        for step in (1, 2, 3):
            send = gpus.receive()
            for stream in [gpus.Stream(), gpus.Stream(priority=-1), None] * 5:
                gpus.launch(add_one, tensor, stream=stream)
            ckpt.save(step)
            send()
    assert [values(relume.open(tmp_path, step=step)["tensor"]) for step in (1, 2, 3)] == [{15}, {30}, {45}]


def test_a_graph_still_reaches_the_gradients_after_a_resume(tmp_path, gpus):
    def job(total):
        model = layers(gpus)
        for each in model:
            each.grad = torch.zeros_like(each)
        batch = torch.zeros(())
        replay = gpus.capture(lambda: gpus.launch(lambda half: half.fill_(batch), *(each.grad for each in model)))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)

        def step(number):
            batch.fill_(-number)
            replay()
            gpus.drain()
            optimizer.step()

        run(tmp_path, {"model": model, "optimizer": optimizer}, total, step)
        return values(*model)

    assert [job(total) for total in (1, 4, 6)] == [{1}, {10}, {21}]


def test_the_blocks_of_lasting_threads_are_unpinned_only_at_the_end(gpus, staged):
    """Beside the job's steps, that might wait for its kernels."""
    stage, snapshot, model = staged
    handover, before = stage.fill(snapshot()), len(gpus.pinned)
    with handover.pinning([devices.DeviceMemory.of_tensor(model[0]).device]):
        worker = threading.Thread(target=lambda: stage._runtime.scratch)
        worker.start(), worker.join()
        assert stage._runtime.scratch.ctypes.data not in gpus.pinned
    assert len(gpus.pinned) == before + 1
    stage.release()
    assert not gpus.pinned
