"""Overlapped staging, and memory that only torch can copy."""

import copy
import threading

import numpy as np
import pytest
import torch

import relume
from relume._engine.save.overlap import Overlap
from relume._state.handlers.torch.devices import DeviceMemory
from relume._state.memory import Memory

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]),
]


def build(device="cpu"):
    torch.manual_seed(0)
    layers = (
        torch.nn.Embedding(100, 128, max_norm=1.0),
        torch.nn.Linear(128, 128),
        torch.nn.BatchNorm1d(128),
        torch.nn.Dropout(),
    )
    model = torch.nn.Sequential(*layers).to(device)
    return model, torch.optim.AdamW(model.parameters())


def backward(model):
    model.zero_grad()
    model(torch.randperm(100)[:16].to(model[0].weight.device)).sin().sum().backward()


@pytest.fixture
def late(monkeypatch):
    """Holds the overlapped copy back until it is set."""
    released, real = threading.Event(), Overlap.copy
    monkeypatch.setattr(Overlap, "copy", lambda self: released.wait(60) and real(self))
    return released


@pytest.mark.parametrize("device", DEVICES)
def test_overlap_saves_the_state_at_the_call_and_holds_the_optimizer(tmp_path, late, monkeypatch, device):
    model, optimizer = build(device)
    real = Overlap.hold
    monkeypatch.setattr(Overlap, "hold", lambda self: late.set() or real(self))
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        backward(model)
        optimizer.step()
        expected = copy.deepcopy((model.state_dict(), optimizer.state[model[1].weight]))
        ckpt.save(1)
        backward(model)
        assert not late.is_set()
        optimizer.step()
        assert late.is_set()
    saved = relume.open(tmp_path)
    found = saved["model"], saved["optimizer"]["state"]["model/1.weight"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def test_a_change_outside_the_optimizer_fails_an_overlapped_save(tmp_path, late):
    model, optimizer = build()
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        backward(model)
        optimizer.step()
        ckpt.save(1)
        with torch.no_grad():
            model[1].weight.mul_(0.5)
        late.set()
        with pytest.raises(relume.SaveError, match=r"model/1.weight was changed"):
            ckpt.wait()
    assert relume.checkpoints(tmp_path) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex128, torch.float32])
def test_device_memory_moves_the_same_bytes_as_host_memory(device, dtype):
    source = (torch.rand(7, 5, 6) * 2).floor().to(dtype).to(device).permute(2, 0, 1)
    expected = source.contiguous().cpu().view(torch.uint8).numpy()
    box = [1, 2, 0], [4, 3, 5]
    out = np.empty(4 * 3 * 5 * dtype.itemsize, "u1")
    DeviceMemory.of_tensor(source).part(box).read(0, out)
    assert np.array_equal(out, expected[1:5, 2:5].reshape(-1))
    target = torch.zeros_like(source)
    for start in range(0, expected.size, 48):
        DeviceMemory.of_tensor(target).write(start, Memory.of(expected).flat[start : start + 48])
    assert torch.equal(target, source)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [{}, {"background": False}, {"overlap": True}, {"staging": 50_000}, {"device_staging": "auto"}], ids=str
)
def test_training_on_a_device_resumes_exactly(tmp_path, device, options):
    def train(folder, total):
        model, optimizer = build(device)
        ran = []
        with relume.Checkpointer(folder, every=1, **options) as ckpt:
            ckpt.track(model=model, optimizer=optimizer)
            for step in ckpt.steps(total):
                backward(model)
                optimizer.step()
                ran.append(step)
        return ran, model.state_dict()

    train(tmp_path / "b", 3)
    ran, state = train(tmp_path / "b", 6)
    assert ran == [4, 5, 6]
    torch.testing.assert_close(state, train(tmp_path / "a", 6)[1], rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_staging_waits_for_queued_kernels_and_restoring_takes_no_second_copy(tmp_path, device):
    tensor = torch.zeros(1 << 26, device=device)
    with relume.Checkpointer(tmp_path) as ckpt, torch.cuda.stream(torch.cuda.Stream()):
        ckpt.track(tensor=tensor)
        torch.cuda.synchronize()
        torch.cuda._sleep(1 << 30)
        tensor += 1
        ckpt.save(1)
        tensor += 1
        torch.cuda.reset_peak_memory_stats()
        ckpt.resume()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 64 << 20
        assert (tensor == 1).all()
