"""Objects that are reached by two paths, views of other data, and objects that load in odd ways."""

import dataclasses

import numpy as np
import pytest
import torch

import relume
from relume._state import values
from tests.support.alone import resume, save


@dataclasses.dataclass
class Particle:
    x: float


def test_a_list_tracked_by_name_and_in_a_container_resumes(tmp_path):
    losses = [1.0]
    save(tmp_path, losses=losses, config={"losses": losses})
    losses = []
    resume(tmp_path, losses=losses, config=(config := {"losses": losses}))
    assert losses == [1.0]
    assert config["losses"] is losses


def test_a_pointer_to_an_item_of_a_list_is_still_that_item(tmp_path):
    swarm = [Particle(1.0), Particle(2.0)]
    save(tmp_path, state={"swarm": swarm, "leader": swarm[1]})
    swarm = [Particle(0.0), Particle(0.0)]
    resume(tmp_path, state=(state := {"swarm": swarm, "leader": swarm[0]}))
    assert [each.x for each in state["swarm"]] == [1.0, 2.0]
    assert state["leader"] is state["swarm"][1]


def test_a_pointer_to_another_generator_does_not_overwrite_the_first(tmp_path):
    def make(current):
        streams = [np.random.default_rng(seed) for seed in range(2)]
        return {"streams": streams, "current": streams[current]}

    save(tmp_path, state=make(1))
    resume(tmp_path, state=(state := make(0)))
    assert [each.random() for each in state["streams"]] == [each.random() for each in make(1)["streams"]]
    assert state["current"] is state["streams"][1]


def test_a_first_value_sliced_from_the_data_does_not_let_a_restore_overwrite_the_data(tmp_path):
    save(tmp_path, state={"centres": np.full((2, 2), -1.0)})  # the loop has rebound it
    data = np.arange(12.0).reshape(6, 2)
    resume(tmp_path, state=(state := {"centres": data[:2]}))
    assert (state["centres"] == -1).all()
    assert data.ravel().tolist() == list(range(12))


def test_a_first_value_that_is_a_row_of_a_tracked_array_resumes(tmp_path):
    save(tmp_path, path=np.arange(6.0).reshape(3, 2), state={"x": np.array([2.0, 3.0])})
    path = np.zeros((3, 2))
    resume(tmp_path, path=path, state=(state := {"x": path[0]}))
    assert path.ravel().tolist() == list(range(6))
    assert state["x"].tolist() == [2.0, 3.0]


class Grid:
    def __init__(self, value):
        self.cells = np.full((4, 4), value)

    def state_dict(self):
        return {"inner": self.cells[1:-1, 1:-1]}

    def load_state_dict(self, state):
        self.cells[:] = 0
        self.cells[1:-1, 1:-1] = state["inner"]


class Meter:
    def __init__(self, value):
        self.cells = np.full(4, value)

    def state_dict(self):
        return {"inner": self.cells}

    def load_state_dict(self, state):
        self.cells.fill(0)
        self.cells = state["inner"].copy()


@pytest.mark.parametrize("kind", [Grid, Meter])
def test_an_object_that_clears_itself_before_loading_is_refused(tmp_path, kind):
    save(tmp_path, thing=kind(7.0))
    with pytest.raises(relume.MismatchError, match="load_state_dict changed"):
        resume(tmp_path, thing=kind(1.0))


def test_a_class_is_searched_for_once_and_not_once_an_item(tmp_path, monkeypatch):
    save(tmp_path, replay=[Particle(float(at)) for at in range(200)])
    searches = []
    find = values.find_class
    monkeypatch.setattr(values, "find_class", lambda *arguments: searches.append(1) or find(*arguments))
    resume(tmp_path, replay=(replay := []))
    assert len(replay) == 200
    assert len(searches) < 5


def test_a_nested_shard_that_the_checkpoint_lacks_is_a_mismatch(tmp_path):
    save(tmp_path, state={"step": 1})
    state = {"step": 0, "tables": {"rows": relume.Shard(np.zeros(2), offset=(0,), shape=(2,))}}
    with pytest.raises(relume.MismatchError, match="state/tables"):
        resume(tmp_path, state=state)


def test_a_view_that_the_loop_moves_does_not_overwrite_where_it_began(tmp_path):
    data = np.arange(6.0).reshape(3, 2)
    save(tmp_path, state={"previous": data[2]})
    with pytest.warns(relume.CheckpointWarning, match="comes back as a copy"):
        resume(tmp_path, state=(state := {"previous": data[0]}))
    assert state["previous"].tolist() == [4.0, 5.0]
    assert data.ravel().tolist() == list(range(6))


def test_a_tensor_sliced_from_the_data_does_not_let_a_restore_overwrite_the_data(tmp_path):
    save(tmp_path, state={"centres": torch.full((2,), -1.0)})
    data = torch.arange(6.0)
    resume(tmp_path, state={"centres": data[:2]})
    assert data.tolist() == list(range(6))
