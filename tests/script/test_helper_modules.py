"""State in the variables of the script's other modules."""

import pytest

import relume
from tests.support.scripts import launch

HELPER = """
import itertools, threading, numpy as np, torch, relume
from deeper import draw
t, u, rng, seen, ids, thread = 0.0, np.ones(3), np.random.default_rng(0), [], itertools.count(), None
table = np.arange(100_000)
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters(), 0.1)
data = relume.torch.DataLoader(range(9), 2, True)
batches, letters = data.cycle(), (each for each in "ab" * 9)
def tick():
    global t
    t += table[1]
    return t
def advance():
    global u
    u = u * 1.1
    return u.sum()
def make_late():
    global late
    late = globals().get("late", 0) + 1
    return late
def start():
    global thread
    thread = thread or threading.Thread()
def noise(): return rng.random()
def remember(step): seen.append(step); return len(seen)
def noisy(): return draw()
def train():
    loss = model(torch.randn(2)).square().sum()
    loss.backward(), optimizer.step(), optimizer.zero_grad()
    return loss.item()
"""
DEEPER = "import random\nsource = random.Random(0)\ndef draw(): return source.random()\n"
AROUND = """{}
totals = [0]
ckpt.{}
for step in ckpt.steps(14):
    check(step)
    {}
    totals[0] += x * step
result = totals
"""
CARRIED = {  # the import, the loop's body, and the variable
    "rebound by its function": ("import helper", "x = helper.tick()", "helper.t"),
    "under another name": ("import helper as h", "x = h.advance()", "h.u"),
    "rebound by the script": ("import helper", "helper.t += 1; x = helper.t", "helper.t"),
    "changed in place": ("import helper", "helper.u[0] += 1; x = helper.u[0]", "helper.u"),
    "with only the function imported": ("from helper import tick", "x = tick()", "helper.t"),
    "whose name a variable has": ("from helper import tick; helper = 1", "x = tick()", "helper.py.t"),
    "a generator": ("from helper import noise", "x = noise()", "helper.rng"),
    "a list": ("from helper import remember", "x = remember(step)", "helper.seen"),
    "a counter": ("import helper", "x = next(helper.ids)", "helper.ids"),
    "in a helper's helper": ("from helper import noisy", "x = noisy()", "deeper.source"),
    "made by the run": ("from helper import make_late", "x = make_late()", None),
    "a model and its optimizer": ("from helper import train", "x = train()", "helper.optimizer"),
    "a loader": ("import helper", "x = next(helper.batches).sum().item()", "helper.data"),
}


def run(folder, before, inside, call="track_all()", **more):
    folder.mkdir(exist_ok=True)
    (folder / "helper.py").write_text(HELPER)
    (folder / "deeper.py").write_text(DEEPER)
    return launch(folder, AROUND.format(before, call, inside), **more)


@pytest.mark.parametrize("case", CARRIED)
def test_track_all_brings_it_back(tmp_path, case):
    whole = run(tmp_path / "whole", *CARRIED[case][:2])
    launches = [run(tmp_path, *CARRIED[case][:2], kill_at=step) for step in (6, 11, None)]
    assert (launches[-1].result, [each.warnings for each in launches]) == (whole.result, [[], [], []])
    assert sum(each.stat().st_size for each in tmp_path.rglob("*.safetensors")) < 400_000  # so `table` is in none


@pytest.mark.parametrize("case", [name for name, (*_, variable) in CARRIED.items() if variable])
def test_without_that_it_is_named(tmp_path, case):
    *script, variable = CARRIED[case]
    [warning] = run(tmp_path, *script, "track(totals=totals)").warnings
    assert f"`{variable}`" in warning


def test_a_rollback_takes_it_back(tmp_path):
    inside = "x = tick() + make_late()\n    if step == {} and not os.path.exists('once'): os.mkdir('once'); x *= np.nan"
    inside += "\n    ckpt.report(loss=0 * x + 1)"
    whole, healed = (
        run(tmp_path / str(step), "from helper import make_late, tick", inside.format(step), options={"guard": "loss"})
        for step in (0, 3)
    )
    assert healed.named("rollback") and healed.result == whole.result


@pytest.mark.parametrize(("inside", "name"), [("helper.start()", "thread"), ("next(helper.letters)", "letters")])
def test_what_cannot_be_saved_is_named_and_the_rest_comes_back(tmp_path, inside, name):
    script = "import helper", f"{inside}; x = helper.tick()"
    [warning] = run(tmp_path, *script, kill_at=11).warnings
    assert f"helper/{name}" in warning
    assert run(tmp_path, *script).result == run(tmp_path / "whole", *script).result
    assert run(tmp_path / "ignored", f"import helper; ckpt.ignore('helper.{name}')", script[1]).warnings == []


def test_an_ignored_module_starts_afresh(tmp_path):
    run(tmp_path, "import helper", "x = helper.tick()", kill_at=11)
    last = run(tmp_path, "import helper; ckpt.ignore('helper')", "x = helper.tick()")
    expected = sum(each**2 for each in range(9)) + sum(each * (each - 8) for each in range(9, 15))
    assert last.warnings == [] and relume.open(tmp_path / "run")["totals"] == [expected]
