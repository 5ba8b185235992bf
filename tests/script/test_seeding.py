"""A seed that the loop sets only once, and that a restart would set again over the restored generator."""

import pytest

from tests.support.scripts import launch

HELPER = """
import numpy as np, torch
is_seeded = is_done = is_prepared = is_set_up = is_used = has_shown = False
table = None
state = {"done": False}
def by_flag():
    global is_seeded
    if not is_seeded:
        np.random.seed(1)
        is_seeded = True
def by_return():
    global is_done
    if is_done:
        return
    is_done = True
    np.random.seed(1)
def fix(): np.random.seed(1)
def prepare(): fix()
def by_call():
    global is_prepared
    if not is_prepared: prepare(); is_prepared = True
def set_up():
    global is_set_up
    is_set_up = True
    np.random.seed(1)
def by_callee():
    if not is_set_up: set_up()
def by_value():
    global is_used
    if not is_used: used = fix(); is_used = True
def by_table():
    global table
    if table is None: np.random.seed(1); table = np.random.rand(3)
class Env:
    def reset(self, seed=None): vars(np.random)["seed"](seed)
def by_item():
    if not state["done"]: np.random.seed(1); state["done"] = True
def by_function():
    if not hasattr(by_function, "done"): np.random.seed(1); by_function.done = True
class Noise:
    is_ready = False
    def __init__(self): self.is_new = True
    def start(self):
        if self.is_new: np.random.seed(1); self.is_new = False
    @classmethod
    def share(cls):
        if not cls.is_ready: np.random.seed(1); cls.is_ready = True
noise = Noise()
def only_reads():
    global has_shown
    if not has_shown: print(torch.initial_seed()); has_shown = True
"""
GUARDED = {  # the statement in the loop, and the name in the warning
    "a flag": ("helper.by_flag()", "helper.is_seeded"),
    "an early return": ("helper.by_return()", "helper.is_done"),
    "another function": ("helper.by_call()", "helper.is_prepared"),
    "a flag that the callee sets": ("helper.by_callee()", "helper.is_set_up"),
    "a call whose value is kept": ("helper.by_value()", "helper.is_used"),
    "a table in place of a flag": ("helper.by_table()", "helper.table"),
    "an environment": ("if is_first: seen = helper.Env().reset(seed=1); is_first = False", "is_first"),
    "an item": ("helper.by_item()", "helper.state"),
    "a function's attribute": ("helper.by_function()", "helper.by_function.done"),
    "an object": ("helper.noise.start()", "helper.noise.is_new"),
    "a class": ("helper.Noise.share()", "helper.Noise.is_ready"),
    "the script": ("if is_first: np.random.seed(1); is_first = False", "is_first"),
}
LOOPS = {
    "steps": "for step in ckpt.steps(14):\n    {}\n    check(step); totals[0] += np.random.rand()",
    "its own": "done = ckpt.resume()\nfor step in range(done + 1, 15):\n"
    "    {}\n    check(step); totals[0] += np.random.rand(); ckpt.step(step)",
}
RUNS = [*((each, "steps") for each in GUARDED), ("a flag", "its own")]


def run(folder, inside, before="", loop="steps", call="track(totals=totals)", **more):
    folder.mkdir(exist_ok=True)
    (folder / "helper.py").write_text(HELPER)
    start = f"import helper\nresult = totals = [0]\nis_first = True\n{before}\nckpt.{call}\n"
    return launch(folder, start + LOOPS[loop].format(inside), **more)


@pytest.mark.parametrize(("case", "loop"), RUNS)
def test_it_is_named_before_the_first_save(tmp_path, case, loop):
    inside, name = GUARDED[case]
    [warning] = run(tmp_path, inside, loop=loop, kill_at=4).warnings
    assert f"`{name}`" in warning and "seed again" in warning


@pytest.mark.parametrize(("case", "loop"), RUNS)
def test_the_way_out_works_and_ends_the_warning(tmp_path, case, loop):
    inside = GUARDED[case][0]
    first, second = (run(tmp_path, inside, inside, loop, kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == (run(tmp_path / "whole", inside).result, [])


@pytest.mark.parametrize("case", GUARDED)
def test_track_all_restores_it_or_names_it(tmp_path, case):
    inside, name = GUARDED[case]
    first, second = (run(tmp_path, inside, call="track_all()", kill_at=step) for step in (11, None))
    is_right = second.result == run(tmp_path / "whole", inside).result
    assert [name in each for each in first.warnings] == ([] if is_right else [True])


@pytest.mark.parametrize("inside", ["helper.only_reads()", "np.random.seed(step)", "if step == 1: helper.fix()"])
def test_what_a_restart_gets_right_is_not_named(tmp_path, inside):
    first, second = (run(tmp_path, inside, kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == (run(tmp_path / "whole", inside).result, [])


def test_a_flag_that_a_restart_has_no_need_of_is_no_divergence(tmp_path):
    _, second = (run(tmp_path, "if step == 1: helper.by_flag()", kill_at=step) for step in (11, None))
    assert second.named("verified") and not second.warnings
