"""What the generated programs do not reach: long chains, code, a class's own word, and what the run changes."""

import collections
import dataclasses
import logging
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import relume
import relume.torch
from tests.support.alone import heard, run


class Link:
    def __init__(self, *others):
        self.others = others


def stored(folder):
    return b"".join(each.read_bytes() for each in folder.rglob("*") if each.is_file())


def twice(folder, build, cut=3, total=6):
    """What `build` gives the second of two jobs. It returns the objects to track, and the step."""
    for last in (cut, total):
        objects, step = build()
        assert run(folder, objects, last, step) == []
    return objects


@pytest.mark.parametrize(
    ("link", "follow", "length"),
    [
        pytest.param(Link, lambda each: each.others[0], 100_000, marks=pytest.mark.slow),
        (lambda last: [last], lambda each: each[0], 3000),
        (lambda last: (1, last), lambda each: each[1], 3000),
        (lambda last: {"next": last}, lambda each: each["next"], 3000),
    ],
    ids=["objects", "lists", "tuples", "dicts"],
)
def test_a_long_chain_comes_back_and_can_be_read(tmp_path, link, follow, length):
    def grow(step):
        for _ in range(length):
            state["head"] = link(state["head"])

    def count(head):
        links = 0
        while head is not None:
            head, links = follow(head), links + 1
        return links

    run(tmp_path, {"state": (state := {"head": None})}, 1, grow)
    run(tmp_path, {"state": (state := {"head": None})}, 1)
    assert count(state["head"]) == count(relume.open(tmp_path)["state"]["head"]) == length


def test_an_object_is_written_once_however_many_refer_to_it(tmp_path):
    def breed(step):
        pair[:] = Link(*pair), Link(*pair)

    run(tmp_path, {"pair": (pair := [])}, 200, breed)
    assert len(stored(tmp_path / "data")) < 200 * 2000
    left, right = relume.open(tmp_path)["pair"]
    assert left.others[0] is right.others[0] is not right.others[1]


def test_a_view_of_a_tensor_still_writes_through(tmp_path):
    def build():
        state = {"grid": torch.zeros(3, 4), "window": None}

        def step(number):
            state["window"] = state["grid"][1:, ::2].T if state["window"] is None else state["window"]
            state["window"] += 1

        return {"state": state}, step

    assert twice(tmp_path, build)["state"]["grid"].tolist() == [[0] * 4, [6, 0, 6, 0], [6, 0, 6, 0]]


def test_an_array_that_the_run_has_let_go_of_is_filled_in_place(tmp_path):
    def advance(step):
        state["u"] = state["u"] + 1

    run(tmp_path, {"state": (state := {"u": np.zeros(1000)})}, 2, advance)
    address = (state := {"u": np.zeros(1000)})["u"].ctypes.data
    run(tmp_path, {"state": state}, 2)
    assert state["u"].ctypes.data == address and state["u"][0] == 2


def test_code_and_handles_stay_the_fresh_scripts(tmp_path):
    def make(pool):
        solver = Link()
        handles = {"slope": lambda: pool, "lock": threading.Lock(), "log": logging.getLogger("solver"), "pool": pool}
        vars(solver).update(handles | {"kind": np.float32, "module": np, "method": [].append, "count": 0})
        return solver

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        run(tmp_path, {"solver": (solver := make(first))}, 2, lambda step: setattr(solver, "count", step))
        before = dict(vars(solver := make(second)))
        assert run(tmp_path, {"solver": solver}, 2) == []
    assert [name for name, each in vars(solver).items() if each is not before[name]] == ["count"]


def test_a_function_that_the_run_has_exchanged_is_found_by_name_or_refused(tmp_path):
    run(tmp_path, {"state": (state := {"f": math.sin})}, 1, lambda step: state.update(f=math.cos, g=stored))
    run(tmp_path, {"state": (state := {"f": math.sin})}, 1)
    assert state == {"f": math.cos, "g": stored}
    with pytest.raises(relume.SaveError, match=r"state/f: it is .*lambda.*which the run has made"):
        run(tmp_path, {"state": state}, 2, lambda step: state.update(f=lambda: state))


def scaled(factor):
    return lambda value, offset=1: factor * value + offset


def test_a_closure_that_the_run_has_made_comes_back_with_its_values(tmp_path):
    def step(number):
        state.update(f=scaled(state["u"]), table=collections.defaultdict(scaled(number)))

    run(tmp_path, {"state": (state := {"u": np.ones(1)})}, 3, step)
    assert run(tmp_path, {"state": (state := {"u": np.zeros(1)})}, 3) == []
    state["u"] += 1
    assert (state["f"](5), state["table"].default_factory(5)) == (11, 16)


class Client:
    loads = 0

    def __init__(self, key):
        self.key, self.calls = key, 0

    def __getstate__(self):
        return {"calls": self.calls}


class Indexed(Client):
    def __setstate__(self, state):
        Client.loads += 1
        self.calls, self.index = state["calls"], [*range(state["calls"])]


@pytest.mark.parametrize("kind", [Client, Indexed])
def test_what_a_class_hides_is_not_written_and_stays(tmp_path, kind):
    run(tmp_path, {"client": (client := kind("dummy-key"))}, 2, lambda step: setattr(client, "calls", step))
    assert b"dummy-key" not in stored(tmp_path)
    assert run(tmp_path, {"client": (client := kind("another"))}, 2) == []
    assert vars(client) == {"key": "another", "calls": 2} | ({"index": [0, 1]} if kind is Indexed else {})


def test_a_file_alone_does_not_make_a_setstate_run(tmp_path):
    run(tmp_path, {"clients": (clients := [Indexed("")])}, 1, lambda step: clients.append(Indexed("")))
    loads = Client.loads
    assert relume.open(tmp_path)["clients"] == [{"calls": 0}] * 2
    with pytest.raises(relume.MismatchError, match="Indexed, whose own code runs only if the script tracks"):
        run(tmp_path, {"clients": []}, 1)
    assert Client.loads == loads
    run(tmp_path, {"clients": (clients := [Indexed("")])}, 1)
    assert [each.index for each in clients] == [[], []]


class Field(np.ndarray):
    pass


@dataclasses.dataclass
class Titled(dict):
    title: str = "loss"


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (Titled, lambda it: it.update({len(it): 1}), len),
        (collections.OrderedDict, lambda it: it.update({len(it): 1}), len),
        (type("Queue", (collections.deque,), {}), lambda it: it.append(1), len),
        (type("Bag", (set,), {}), lambda it: it.add(len(it)), len),
        (partial(type("Drift", (random.Random,), {}), 1), lambda it: it.random(), lambda it: it.random()),
        (lambda: np.zeros(2).view(Field), lambda it: it.__iadd__(1), np.sum),
        (partial(type("Count", (int,), {}), 3), id, int),
    ],
)
def test_a_subclass_comes_back_whole(tmp_path, make, change, read):
    def build():
        state = {"it": make()}

        def step(number):
            change(state["it"])
            state["it"].level = getattr(state["it"], "level", 0) + 1

        return {"state": state}, step

    whole, step = build()
    for number in range(6):
        step(number)
    found = twice(tmp_path, build)["state"]["it"]
    assert (type(found), found.level, read(found)) == (type(make()), 6, read(whole["state"]["it"]))


class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rng, self.samples = np.random.default_rng(0), np.ones((20, 100_000))

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.samples[index, 0] * self.rng.random()


def test_what_a_state_dict_leaves_out_is_saved_if_the_run_changes_it(tmp_path):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        model[0].temperature, model.seen = 1.0, []
        loader = relume.torch.DataLoader(Noisy(), batch_size=2)
        batches = loader.cycle()

        def step(number):
            model[0].temperature /= 2
            model.seen.append(next(batches).tolist())

        return {"model": model, "data": loader}, step

    model = twice(tmp_path, build)["model"]
    assert model[0].temperature == 2**-6 and model.seen == np.random.default_rng(0).random((6, 2)).tolist()
    assert len(stored(tmp_path)) < 200_000


def test_a_rollback_takes_back_what_was_first_changed_after_its_checkpoint(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.temperature, model.counts = 1.0, np.zeros(2)
    with heard() as warnings, relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(model=model)
        ckpt.save(ckpt.resume() + 1)
        model.temperature, model.extra = 0.5, 1
        model.counts += 1
        ckpt.resume()
    assert (model.temperature, model.counts.tolist(), hasattr(model, "extra"), warnings) == (1.0, [0, 0], False, [])


def test_what_can_not_be_saved_is_refused_before_the_first_step(tmp_path):
    steps = []
    with pytest.raises(relume.SaveError, match=r"state/batches: it is a builtins.generator"):
        run(tmp_path, {"state": {"batches": (each for each in [1])}}, 5, steps.append)
    assert steps == []


def test_a_resume_does_not_leave_the_loop_on_an_array_that_is_not_saved(tmp_path):
    u = np.zeros(4)
    run(tmp_path, {"state": {"u": u}}, 1)
    u = np.zeros(8)
    with pytest.raises(relume.MismatchError, match=r"state/u is float64\[8\] here.*holds it outside"):
        run(tmp_path, {"state": {"u": u}}, 1)


OLD = {"seq_len": 128, "data": "corpus-1", "viscosity": 1.2345e-3, "amp": False, "started": 1e9, "count": 0}
NEW = {"seq_len": 256, "data": "corpus-2", "viscosity": 2.3456e-3, "amp": True, "started": 2e9, "count": 7, "added": 1}


@pytest.mark.parametrize(
    ("settings", "taken"),
    [("saved", ()), ("new", ("seq_len", "data", "viscosity", "amp", "started")), (["config/data"], ("data",))],
)
def test_settings_are_compared_three_ways(tmp_path, settings, taken):
    run(tmp_path, {"config": (config := dict(OLD))}, 2, lambda step: config.update(count=step))
    for total in (3, 4):
        warnings = run(tmp_path, {"config": (config := dict(NEW))}, total, settings=settings)
        assert config == OLD | {name: NEW[name] for name in taken} | {"count": 2, "added": 1}
        assert len(warnings) == (settings == "saved")
        for text in warnings:
            assert all(f"config/{name}" in text for name in ("seq_len", "data", "viscosity", "amp"))
            assert "config/count" not in text and "corpus" not in text


def test_a_cycle_through_a_tuple_that_has_left_the_state_stays_whole(tmp_path):
    for total in (1, 2):
        cells = np.empty(1, object)
        cells[0] = pair = (cells, "name")
        state = {"cells": cells}
        run(tmp_path, {"state": state}, total, lambda step, state=state: state.clear())
    assert state == {} and cells[0] is pair


@pytest.mark.parametrize(
    ("make", "read"),
    [(Link, lambda each: each.others), (torch.tensor, int), (np.array, int)],
    ids=["objects", "tensors", "arrays"],
)
def test_the_entries_of_a_long_table_keep_their_identity(tmp_path, make, read):
    def step(number):
        table.reverse()
        table[0] = make(-1)
        if type(last := table[-1]) is Link:
            last.others += 7
        else:
            last += 7

    for _ in range(2):  # the second only resumes
        table = [make(at) for at in range(2000)]
        for at, each in enumerate(table if make is Link else ()):
            each.others = at
        first, state = table.copy(), {"table": table, "again": table}
        assert run(tmp_path, {"state": state}, 1, step) == []
        assert state["table"] is state["again"] is table
        assert all(each is other for each, other in zip(table[:0:-1], first, strict=False))
        assert table[0] is not first[-1]
        assert [*map(read, first)] == [7, *range(1, 2000)]
