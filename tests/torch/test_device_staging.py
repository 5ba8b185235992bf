"""Snapshots in spare device memory and pinned blocks, on simulated GPUs."""

import threading

import pytest
import torch

import relume
from relume._engine.save import copies
from relume._engine.save.staged import Handover
from relume._state.handlers.torch import devices
from tests.support.alone import resume, save
from tests.support.sizes import scaled

seeded = pytest.mark.parametrize("gpus", range(3), indirect=True)
KIB = 1024


def add_one(tensor):
    tensor += 1


def state_on(gpus):
    """About 200 KiB on two GPUs and the host, of several widths, one of them strided."""
    tensors = [torch.arange(16 * KIB).float(), torch.arange(8 * KIB), torch.arange(999).to(torch.uint8)]
    tensors += [torch.arange(4096.0).view(64, 64).T.clone(), torch.arange(20_001).bfloat16()]
    return [*(gpus.place(each, at % 2) for at, each in enumerate(tensors)), torch.zeros(5 * KIB)]


def bits(tensors):
    return [each.contiguous().view(torch.uint8).tolist() for each in tensors]


@pytest.fixture
def racing(monkeypatch, gpus):
    """Saves, has the job overwrite its state before the writer may begin, and checks the checkpoint."""
    may_begin, real = threading.Event(), Handover.copy
    monkeypatch.setattr(Handover, "copy", lambda self: (self.gate or may_begin.wait(60)) and real(self))

    def race(ckpt, folder, state, step):
        may_begin.clear()
        gpus.launch(add_one, *state[:5], stream=gpus.Stream())
        ckpt.save(step)
        held_bytes, expected = gpus.spare_bytes, bits(state)
        gpus.launch(add_one, *state[:5])
        gpus.drain()
        may_begin.set()
        ckpt.wait()
        assert bits(relume.open(folder)["state"]) == expected
        assert not gpus.spare_bytes
        return held_bytes

    return race


@seeded
@pytest.mark.parametrize("staging", [None, 0, 60 * KIB])
@pytest.mark.parametrize(("room", "least", "most"), [("auto", 180 * KIB, 190 * KIB), ("40KiB", 50 * KIB, 80 * KIB)])
def test_the_values_of_the_call_are_saved_however_the_room_is_split(tmp_path, gpus, racing, staging, room, least, most):
    state = state_on(gpus)
    with relume.Checkpointer(tmp_path, device_staging=room, staging=staging) as ckpt:
        ckpt.track(state=state)
        assert racing(ckpt, tmp_path, state, 1) == 0, "before any step, free memory says nothing"
        for step in (2, 3):
            assert least <= racing(ckpt, tmp_path, state, step) <= most or staging is not None
        state[1] = gpus.place(torch.arange(77))
        racing(ckpt, tmp_path, state, 4)
    assert not gpus.pinned


@pytest.mark.parametrize(
    ("job_kib", "peak_kib", "is_taken"), [(500, 500, True), (850, 850, False), (100, 850, False), (990, 990, False)]
)
def test_the_job_keeps_what_it_has_ever_needed_and_a_tenth_more(tmp_path, gpus, racing, job_kib, peak_kib, is_taken):
    gpus.total_bytes, gpus.job_bytes, gpus.job_peak_bytes = 1000 * KIB, job_kib * KIB, peak_kib * KIB
    state = [gpus.place(torch.zeros(16 * KIB))]
    with relume.Checkpointer(tmp_path, device_staging="auto") as ckpt:
        ckpt.track(state=state)
        held = [racing(ckpt, tmp_path, state, step) for step in (1, 2, 3)]
        assert held == [0, *[64 * KIB * is_taken] * 2]
        gpus.job_bytes = 880 * KIB
        assert racing(ckpt, tmp_path, state, 4) == 0


def test_a_failed_allocation_takes_the_ordinary_path(tmp_path, gpus, racing, monkeypatch):
    def fail(*arguments, real=torch.empty, **options):
        if options.get("dtype") is torch.uint8:
            raise torch.OutOfMemoryError
        return real(*arguments, **options)

    state = state_on(gpus)
    with relume.Checkpointer(tmp_path, device_staging="auto") as ckpt:
        ckpt.track(state=state)
        monkeypatch.setattr(torch, "empty", fail)
        assert [racing(ckpt, tmp_path, state, step) for step in (1, 2)] == [0, 0]


def test_the_drain_queues_one_short_copy_at_a_time(tmp_path, gpus, racing, monkeypatch):
    monkeypatch.setattr(copies, "_PACED_BYTES", 4 * KIB)
    state = state_on(gpus)
    with relume.Checkpointer(tmp_path, device_staging="auto") as ckpt:
        ckpt.track(state=state)
        racing(ckpt, tmp_path, state, 1)
        gpus.most_queued_bytes = 0
        racing(ckpt, tmp_path, state, 2)
    assert gpus.most_queued_bytes == 4 * KIB


@seeded
def test_restores_and_blocking_saves_go_through_pinned_blocks(tmp_path, gpus):
    state, fresh = state_on(gpus), [each.zero_() for each in state_on(gpus)]
    with scaled(block_bytes=16 * KIB):
        save(tmp_path, False, state=state)
        resume(tmp_path, state=fresh)
    assert bits(fresh) == bits(state)
    assert not gpus.pageable_bytes and not gpus.pinned


@pytest.mark.parametrize("background", [True, False])
def test_where_pinning_fails_there_is_one_warning_and_the_same_bits(tmp_path, gpus, background):
    gpus.refuses_pinning = True
    state, fresh = state_on(gpus), [each.zero_() for each in state_on(gpus)]
    for action in (lambda: save(tmp_path, background, state=state), lambda: resume(tmp_path, state=fresh)):
        with pytest.warns(relume.CheckpointWarning, match="could not be pinned") as said:
            action()
        assert len(said) == 1
        gpus.launch(add_one, gpus.place(torch.zeros(2)))  # the error is not left for the job's next kernel
    assert bits(fresh) == bits(state)


def test_the_buffer_is_pinned_before_the_first_save(tmp_path, gpus):
    with relume.Checkpointer(tmp_path, every=5) as ckpt:
        ckpt.track(state=[gpus.place(torch.zeros(2 << 20))])
        ckpt.step(1)
        ckpt._job._saver.staging._host._preparing.wait()
        ckpt.step(2)
        before = dict(gpus.pinned)
        assert ckpt.step(5)
        assert gpus.pinned == before and sum(before.values()) >= 8 << 20
    assert not gpus.side_calls, "with default options, only the job's thread calls CUDA"


@pytest.mark.parametrize(
    "options", [{"overlap": True}, {"device_staging": "auto"}, {"device_staging": "auto", "staging": 0}], ids=str
)
@pytest.mark.parametrize("index", [0, 1])
def test_the_job_captures_a_graph_while_a_save_reads_its_gpu(tmp_path, monkeypatch, gpus, options, index):
    may_begin, real = threading.Event(), Handover.copy
    monkeypatch.setattr(Handover, "copy", lambda self: (self.gate or may_begin.wait(60)) and real(self))
    model = gpus.place(torch.nn.ParameterList([torch.ones(64 * KIB), torch.ones(128, 128).T]), index)
    optimizer = torch.optim.SGD(model.parameters())
    with scaled(block_bytes=16 * KIB), relume.Checkpointer(tmp_path, every=2, **options) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        for step in (1, 2):
            optimizer.step()
            ckpt.step(step)
        gpus.capture(lambda: may_begin.set() or ckpt._job._saver._saving.wait())
    assert "synchronize" in gpus.side_calls
    assert gpus.contexts == {index} and not gpus.pinned
    with scaled(block_bytes=16 * KIB):
        assert bits(relume.open(tmp_path)["model"].values()) == bits(each.detach() for each in model)


def test_an_emptied_cache_is_not_taken_for_a_surge_of_the_jobs(tmp_path, gpus, racing):
    gpus.total_bytes, gpus.job_bytes = 200 * KIB, 108 * KIB
    state = [gpus.place(torch.zeros(12 * KIB))]
    with relume.Checkpointer(tmp_path, device_staging="auto") as ckpt:
        ckpt.track(state=state)
        racing(ckpt, tmp_path, state, 1)
        for step in (2, 3, 4, 5):
            assert racing(ckpt, tmp_path, state, step) == 48 * KIB
            if step % 2:
                gpus.empty_cache()


def test_the_job_never_gets_the_stream_of_a_save(gpus):
    stream = devices.DeviceMemory.of_tensor(gpus.place(torch.zeros(1))).device.stream
    assert stream not in [gpus.Stream() for _ in range(64)]
