"""Relume's step hooks under torch.compile."""

import pytest
import torch

import relume
from relume._state.handlers.torch.gradients import is_accumulating
from tests.support.overlaps import delay_copies


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def backward(model):
    model.zero_grad()
    model(torch.ones(128)).square().sum().backward()


@pytest.mark.filterwarnings("error::relume.CheckpointWarning")
@pytest.mark.slow
def test_a_compiled_step_is_held_and_is_not_compiled_again(tmp_path, monkeypatch):
    events = delay_copies(monkeypatch)
    model = torch.nn.Linear(128, 128)
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-3))
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        for _ in range(2):
            backward(model), step()
        for number in (1, 2, 3):
            expected = model.weight.detach().clone()
            ckpt.save(number)
            backward(model)
            with torch.compiler.set_stance("fail_on_recompile"):
                step()
            assert len(events) == number and events[-1].is_set()
            ckpt.wait()
            assert torch.equal(relume.open(tmp_path)["model"]["weight"], expected)
    assert not is_accumulating([optimizer])


class Descent(torch.optim.SGD):
    """Its step has no graph break."""

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(each.grad, alpha=0.01)


def test_a_step_still_compiles_as_one_graph_and_is_then_not_overlapped(tmp_path):
    model = torch.nn.Linear(128, 128)
    optimizer = Descent(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager", fullgraph=True)
    with relume.Checkpointer(tmp_path, overlap=True) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        backward(model), step()
        expected = model.weight.detach().clone()
        with pytest.warns(relume.CheckpointWarning, match="not been seen to step"):
            ckpt.save(1)
        backward(model), step()
    assert torch.equal(relume.open(tmp_path)["model"]["weight"], expected)
