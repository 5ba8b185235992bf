"""What test_simulated_gpus.py shows, on CUDA itself."""

import copy

import pytest
import torch

import relume
from tests.support.alone import heard, resume, save

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

WIDTH = 2048


def add_one_late(tensor):
    """On a stream that nothing waits for, behind enough work to outlast a save."""
    busy = torch.ones(8192, 8192, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(30):
            busy @ busy
        tensor += 1
    return busy


def network(device="cuda"):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(6))).to(device)


def train(model, step):
    model.zero_grad()
    model(torch.ones(4, WIDTH, device=model[0].weight.device)).square().mean().backward()
    step()


def check_saves(folder, ckpt, model, step):
    for number in (1, 2, 3):
        expected = copy.deepcopy(model.state_dict())
        ckpt.save(number)
        step(), step()
        ckpt.wait()
        torch.testing.assert_close(relume.open(folder)["model"], expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("background", [True, False])
def test_a_save_waits_for_a_side_stream(tmp_path, background):
    tensor = torch.zeros(1 << 20, device="cuda")
    _in_use = add_one_late(tensor)
    save(tmp_path, background, tensor=tensor)
    assert (relume.open(tmp_path)["tensor"] == 1).all()


def test_a_restore_waits_for_a_side_stream(tmp_path):
    tensor = torch.zeros(1024, 1024, device="cuda").T
    save(tmp_path, tensor=tensor)
    _in_use = add_one_late(tensor)
    resume(tmp_path, tensor=tensor)
    torch.cuda.synchronize()
    assert not tensor.any()


@pytest.mark.parametrize(("kind", "settings"), [(torch.optim.Adam, {"capturable": True}), (torch.optim.SGD, {})])
def test_a_replayed_step_is_not_overlapped(tmp_path, kind, settings):
    model, graph = network(), torch.cuda.CUDAGraph()
    optimizer = kind(model.parameters(), lr=0.01, **settings)
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        train(model, optimizer.step)
        with torch.cuda.graph(graph):
            optimizer.step()
        with pytest.warns(relume.CheckpointWarning, match="CUDA graph"):
            check_saves(tmp_path, ckpt, model, graph.replay)


@pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_eager_or_compiled_step_leaves_overlapped_saves_whole(tmp_path, is_compiled):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    step = torch.compile(lambda: optimizer.step()) if is_compiled else optimizer.step
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        train(model, step)
        check_saves(tmp_path, ckpt, model, lambda: train(model, step))


@pytest.mark.parametrize("flag", ["fused", "capturable"])
@pytest.mark.parametrize("order", [1, -1], ids=["to the GPU", "to the host"])
def test_an_optimizer_goes_on_from_the_other_device(tmp_path, flag, order):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    (old_device, old_settings), (device, settings) = [("cpu", {}), (last, {flag: True})][::order]
    old, model = network(old_device), network(device)
    optimizer = torch.optim.Adam(old.parameters(), **old_settings)
    train(old, optimizer.step)
    save(tmp_path, model=old, optimizer=optimizer)
    optimizer = torch.optim.Adam(model.parameters(), **settings)
    with heard() as texts:
        resume(tmp_path, model=model, optimizer=optimizer)
    assert any(f"keeps {flag}=" in each for each in texts)
    train(model, optimizer.step)
    assert {(str(each["step"].device), each["step"].item()) for each in optimizer.state.values()} == {(device, 2)}
