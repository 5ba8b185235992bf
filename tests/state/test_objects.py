"""Plain objects, registered types, and those that are neither."""

import threading
import uuid
from collections import deque, namedtuple

import numpy as np
import pytest

import relume
from tests.support.alone import resume, run, save
from tests.support.ranks import run_ranks

Pair = namedtuple("Pair", "left right")


class Solver:
    def __init__(self, value):
        self.field, self.__count = np.full(3, value), value

    @property
    def count(self):
        return self.__count


class Slotted:
    __slots__ = ("__hidden", "shown", "unset")

    def __init__(self, value):
        self.shown = self.__hidden = value

    def both(self):
        return self.shown, self.__hidden


class Handle:
    """It has a lock, and clears itself as it loads."""

    def __init__(self, value):
        self.values, self.lock = np.full(2, float(value)), threading.Lock()

    def load(self, state):
        self.values[:] = 0
        self.values += state["values"]
        return self


relume.register(
    Handle,
    to_state=lambda handle: {"values": handle.values},
    from_state=lambda state, current: (current or Handle(0)).load(state),
)
relume.register(uuid.UUID, to_state=lambda value: value.bytes, from_state=lambda state, _: uuid.UUID(bytes=state))


def test_plain_objects_are_refilled_or_made_without_running_their_code(tmp_path, monkeypatch):
    save(tmp_path, solver=Solver(7), more=[Solver(8), Slotted(9)])
    solver, more = Solver(0), []
    field = solver.field
    monkeypatch.setattr(Solver, "__init__", None)
    monkeypatch.setattr(Solver, "__setattr__", None)
    resume(tmp_path, solver=solver, more=more)
    assert solver.field is field and (field.tolist(), solver.count) == ([7] * 3, 7)
    assert (more[0].count, more[1].both(), hasattr(more[1], "unset")) == (8, (9, 9), False)


def test_an_attribute_that_is_new_in_the_script_stays_and_is_named(tmp_path):
    save(tmp_path, solver=Solver(7))
    solver = Solver(0)
    solver.limit = 5
    (warning,) = run(tmp_path, {"solver": solver}, 1)
    assert solver.limit == 5 and "solver keeps" in warning and "limit" in warning


def test_a_rollback_takes_a_later_attribute_away(tmp_path):
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(solver=(solver := Solver(7)))
        ckpt.save(ckpt.resume() + 1)
        solver.cache = 1
        ckpt.resume()
    assert not hasattr(solver, "cache")


class Finalized:
    def __del__(self):
        pass


class Loading:
    def __getstate__(self):
        return {"packed": 1}

    def __setstate__(self, state):
        pass


class Failure(Exception):
    pass


class Local(threading.local):
    pass


@pytest.mark.parametrize("kind", [Finalized, Loading, Failure, Local])
def test_an_object_that_the_run_makes_and_no_restore_could_is_refused_with_a_remedy(tmp_path, kind):
    state, register = [], rf"relume.register\({__name__}.{kind.__name__}, to_state"
    with pytest.raises(relume.SaveError, match=rf"state/\[0\]: .*import {__name__}; {register}"):
        run(tmp_path, {"state": state}, 1, lambda step: state.append(kind()) or setattr(state[0], "value", 1))


def test_a_registered_type_comes_back_wherever_it_lies(tmp_path):
    key, shared = uuid.uuid4(), Handle(2)
    deep = {"pair": Pair(shared, (Handle(3),)), "queue": deque([shared]), key: {key}, "object": Solver(1)}
    deep["object"].inner = [Handle(4)]
    save(tmp_path, direct=Handle(1), deep=deep)
    direct, present = Handle(0), Handle(0)
    live = {"pair": Pair(present, ())}
    resume(tmp_path, direct=direct, deep=live)
    found = [direct, live["pair"].left, live["pair"].right[0], live["object"].inner[0]]
    assert [each.values.tolist() for each in found] == [[value] * 2 for value in (1, 2, 3, 4)]
    assert live["pair"].left is present is live["queue"][0] and live[key] == {key}
    assert relume.open(tmp_path)["direct"].values.tolist() == [1, 1]


def test_nothing_is_handed_to_from_state_until_everything_matches(tmp_path):
    save(tmp_path, a=Handle(1), z=np.zeros(2))
    with pytest.raises(relume.MismatchError, match="nothing has been changed"):
        resume(tmp_path, a=(handle := Handle(5)), z=np.zeros(3))
    assert handle.values.tolist() == [5, 5]


def test_one_that_is_tracked_by_name_must_be_changed_in_place(tmp_path):
    save(tmp_path, key=uuid.uuid4())
    with pytest.raises(relume.MismatchError, match="key: from_state of UUID gave a new object"):
        resume(tmp_path, key=uuid.uuid4())


def test_subclasses_do_not_match_and_names_do_not_clash(tmp_path):
    save(tmp_path, state=[type("Sub", (Handle,), {})(1)])
    assert "lock" in relume.open(tmp_path).describe()["state"][0]
    with pytest.raises(ValueError, match="'Handle' is taken"):
        relume.register(type("Handle", (), {}), to_state=vars, from_state=max)


def test_an_unknown_name_is_a_mismatch_and_a_reader_gets_the_state(tmp_path, monkeypatch):
    save(tmp_path, state=[Handle(1)])
    monkeypatch.setattr("relume._state.handlers.registered._by_name", {})
    with pytest.raises(relume.MismatchError, match="registered type 'Handle'"):
        resume(tmp_path, state=[])
    assert relume.open(tmp_path)["state"][0]["values"].tolist() == [1, 1]


class Rows:
    __reduce__ = None

    def __init__(self, group, fill):
        self.first, last = (6 * each // group.size for each in (group.rank, group.rank + 1))
        self.local = np.arange(self.first, last) * fill


def _take_rows(state, current):
    current.local[:] = state.local
    return current


relume.register(
    Rows, to_state=lambda rows: relume.Shard(rows.local, offset=[rows.first], shape=[6]), from_state=_take_rows
)


def test_a_registered_type_reshards(tmp_path):
    def job(group, fill):
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track(rows=(rows := Rows(group, fill)))
            ckpt.save(ckpt.resume() + 1)
        return rows.local.tolist()

    run_ranks(2, lambda group: job(group, 10))
    assert run_ranks(3, lambda group: job(group, 0)) == [[0, 10], [20, 30], [40, 50]]
