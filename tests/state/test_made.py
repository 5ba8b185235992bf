"""What a run makes or changes in places that no `state_dict` shows. Each program must end as it does with no resume."""

import copy
import functools
import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import relume
from tests.support.alone import heard, run


class Walker:
    def __init__(self, pace):
        self.pace, self.x = pace, np.zeros(1)

    def go(self):
        self.x += self.pace

    def state_dict(self):
        return {"x": self.x.copy()}

    def load_state_dict(self, state):
        self.x = state["x"].copy()


class Runner(Walker):
    def go(self):
        self.x += 10 * self.pace


class Squares:
    def __init__(self):
        self.side, self.area, self.table = 1, None, [0.5]

    def __getstate__(self):
        return vars(self) | {"area": None, "table": None}

    def measure(self):
        self.area = self.area or self.side**2 * self.table[0]
        return self.area


def network():
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Dropout(0.1), nn.Linear(3, 1))
    model.heat = 1.0
    return model


def train(model, optimizer):
    optimizer.zero_grad()
    (model(torch.randn(4, 2)) * model.heat - 1).square().mean().backward()
    optimizer.step()
    model.heat *= 0.9


def seen(model):
    return repr(model), model.heat, [each.tolist() for each in model.parameters()]


def stateful_objects(steps):
    state = {"lead": Walker(1), "crowd": []}
    for step in steps(state=state):
        state["lead"] = Runner(2) if step == 1 else state["lead"]
        state["crowd"].append(Walker(step))
        for each in (state["lead"], *state["crowd"]):
            each.go()
    return [(type(each), each.x.tolist()) for each in (state["lead"], *state["crowd"])]


def an_array_that_loading_replaces(steps):
    walker = Walker(1)
    x = walker.x
    for _ in steps(walker=walker):
        x += 1
    return walker.x.tolist()


def copies_of_a_model(steps):
    model = network()
    optimizer, state = torch.optim.Adam(model.parameters()), {"target": copy.deepcopy(model), "best": None}
    for step in steps(model=model, optimizer=optimizer, state=state):
        train(model, optimizer)
        if step in (1, 3):
            state["target" if step == 1 else "best"] = copy.deepcopy(model).eval()
    return [(seen(each), each.training) for each in (model, *state.values()) if each]


def another_optimizer_and_scheduler(steps):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    state = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "optimizer": optimizer}
    for step in steps(model=model, state=state):
        if step == 2:
            optimizer = state["optimizer"] = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            state["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(model, optimizer)
        state["scheduler"].step()
    return seen(model)


def other_submodules(steps):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for step in steps(model=model, optimizer=optimizer):
        train(model, optimizer)
        if step in (1, 4):
            model[1 + step // 4] = nn.Tanh() if step == 1 else nn.Dropout(0.5)
    return seen(model)


def state_that_code_carries(steps):
    def make():
        count, sums = 0, np.zeros(1)

        def tick():
            nonlocal count
            count += 1
            sums[0] += count
            return count, sums[0]

        return tick

    state = {"tick": make(), "total": functools.partial(lambda all, new: all.append(new) or sum(all), []), "log": []}
    for step in steps(state=state):
        state["log"].append((state["tick"](), state["total"](step)))
    return state["log"]


def counters_of_a_class(steps):
    class Agent:
        made, names = 0, itertools.count(100)

        def __init__(self):
            self.ids = Agent.made, next(Agent.names)
            Agent.made += 1

    agents = [Agent()]
    for _ in steps(agents=agents):
        agents.append(Agent())
    return [each.ids for each in agents]


def a_blanked_cache(steps):
    squares, log = Squares(), []
    squares.measure()
    for step in steps(squares=squares, log=log):
        log.append(squares.measure())
        squares.side, squares.area = step + 1, None
        if step > 3:
            squares.measure()
    return log


def an_iterator_in_a_variable_too(steps):
    letters = itertools.cycle("abcd")
    state = {"letters": letters, "word": ""}
    for _ in steps(state=state):
        state["word"] += next(letters)
    return state["word"]


make_table = [lambda: defaultdict(lambda: defaultdict(lambda: 0.5))]


def factories_with_no_name(steps):
    table = make_table[0]()
    for step in steps(table=table):
        table[step % 2][step] += 1
    return {key: dict(each) for key, each in table.items()}


PROGRAMS = [
    *(stateful_objects, an_array_that_loading_replaces, copies_of_a_model, another_optimizer_and_scheduler),
    *(other_submodules, state_that_code_carries, counters_of_a_class, a_blanked_cache),
    *(an_iterator_in_a_variable_too, factories_with_no_name),
]


def job(program, folder, total, rollback=None):
    def steps(**objects):
        with relume.Checkpointer(folder, keep=None) as ckpt:
            ckpt.track(**objects)
            back = rollback
            for step in ckpt.steps(total):
                yield step
                if back and step == total - 1:
                    ckpt.resume(step=back)
                    back = None

    torch.manual_seed(0)
    return program(steps)


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_ends_alike_after_two_restarts(tmp_path, program):
    with heard() as warnings:
        found = [job(program, tmp_path / "cut", total) for total in (2, 4, 7)][-1]
    assert (found, warnings) == (job(program, tmp_path / "whole", 7), [])


@pytest.mark.parametrize(
    "program", [stateful_objects, copies_of_a_model, another_optimizer_and_scheduler, other_submodules]
)
def test_it_ends_alike_after_a_rollback(tmp_path, program):
    job(program, tmp_path / "cut", 3)
    assert job(program, tmp_path / "cut", 7, rollback=3) == job(program, tmp_path / "whole", 7)


def test_a_made_object_that_cannot_be_rebuilt_is_not_loaded_into_another_class(tmp_path):
    def replace(step):
        state["lead"] = Runner(1)
        state["lead"].source = (each for each in "ab")

    run(tmp_path, {"state": (state := {"lead": Walker(1)})}, 1, replace)
    with pytest.raises(relume.MismatchError, match="is a Walker here, and a Runner that the run had made"):
        run(tmp_path, {"state": {"lead": Walker(1)}}, 2)


def test_an_item_that_the_script_adds_to_a_list_stays_and_is_named(tmp_path):
    run(tmp_path, {"state": {"layers": [{"width": 1}]}}, 1)
    [warning] = run(tmp_path, {"state": (state := {"layers": [{"width": 1}, {"width": 2}]})}, 1)
    assert state["layers"] == [{"width": 1}, {"width": 2}] and "state/layers/[1]" in warning


def test_an_array_that_is_named_as_a_setting_is_reported(tmp_path):
    run(tmp_path, {"state": {"dt": np.ones(2)}}, 1)
    [warning] = run(tmp_path, {"state": {"dt": np.zeros(2)}}, 1, settings=["state/dt"])
    assert "'state/dt' in settings= matches no plain value" in warning


def test_a_rollback_leaves_a_variable_on_the_module_inside_a_wrapper(tmp_path):
    inner = network()
    wrapper, first = nn.DataParallel(inner), id(inner)
    with relume.Checkpointer(tmp_path) as ckpt:
        ckpt.track(model=wrapper)
        ckpt.resume()
        ckpt.save(1, wait=True)
        ckpt.resume(step=1)
    assert id(inner) == first
