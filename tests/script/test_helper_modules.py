"""State in the variables of the script's other modules."""

import pytest

import relume
from tests.support.scripts import launch

HELPER = """
import functools, itertools, threading, numpy as np, torch, relume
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
    thread = threading.Thread()
def by_default(rng=np.random.default_rng(1)): return rng.random()
made = is_made = mean = spare = None
def lazy_noise():
    global made, is_made
    if not is_made:
        made, is_made = np.random.default_rng(2), True
    return made.random()
def smooth(x):
    global mean
    if mean is None:
        mean = x
    mean = 0.9 * mean + 0.1 * x
    return mean
def in_pairs(x):
    global spare
    if spare is not None:
        x, spare = spare, None
        return x
    spare = x
    return 0
def noise(): return rng.random()
cached_noise = functools.cache(lambda step: rng.random())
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
    "behind a decorator": ("from helper import cached_noise", "x = cached_noise(step)", "helper.rng"),
    "a list": ("from helper import remember", "x = remember(step)", "helper.seen"),
    "a counter": ("import helper", "x = next(helper.ids)", "helper.ids"),
    "in a helper's helper": ("from helper import noisy", "x = noisy()", "deeper.source"),
    "made by the run": ("from helper import make_late", "x = make_late()", None),
    "a default argument": ("from helper import by_default", "x = by_default()", None),
    "a generator that is made at its first use": ("from helper import lazy_noise", "x = lazy_noise()", "helper.made"),
    "set at its first use, and then moved": ("from helper import smooth", "x = smooth(step)", "helper.mean"),
    "set and reset in turn": ("from helper import in_pairs", "x = step > 1 and in_pairs(step)", None),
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
def test_what_cannot_be_saved_is_named_and_can_be_ignored(tmp_path, inside, name):
    [warning] = run(tmp_path / "named", "import helper", inside := f"{inside}; x = helper.tick()").warnings
    assert "helper/" in warning and name in warning
    before = f"import helper; ckpt.ignore('helper.{name}')"
    first, second = (run(tmp_path, before, inside, kill_at=step) for step in (11, None))
    assert first.warnings + second.warnings == []
    assert relume.open(tmp_path / "run")["totals"] == [sum(each**2 for each in range(15))]


def test_a_flag_does_not_come_back_without_what_it_speaks_of(tmp_path):
    (tmp_path / "factors.py").write_text(
        "dt = solve = None\ndef step(new):\n    global dt, solve\n"
        "    if new != dt: dt, solve = new, lambda: new\n    return solve()\n"
        "dt, solve = 5, lambda: 5"
    )
    results = [run(tmp_path, "import factors", "x = factors.step(1)", kill_at=step).result for step in (11, None)]
    assert results[1] == [f"[{sum(range(15))}]"]


def test_an_ignored_module_starts_afresh(tmp_path):
    run(tmp_path, "import helper", "x = helper.tick()", kill_at=11)
    last = run(tmp_path, "import helper; ckpt.ignore('helper')", "x = helper.tick()")
    expected = sum(each**2 for each in range(9)) + sum(each * (each - 8) for each in range(9, 15))
    assert last.warnings == [] and relume.open(tmp_path / "run")["totals"] == [expected]


LAZY = """
import os, concurrent.futures
pid = log = pool = first = early = None
is_open = False
def process():
    global pid
    if pid is None:
        pid = os.getpid()
    return pid
def process_early():
    global early
    if early:
        return early
    early = os.getpid()
    return early
def write(path):
    global log, is_open
    if not is_open:
        log, is_open = open(path, "a", buffering=1), True
        print("opened", file=log)
    return log.write("")
def close():
    global log, is_open
    log.close()
    is_open = False
def submit():
    global pool
    pool = pool or concurrent.futures.ThreadPoolExecutor(1)
    return pool.submit(int).result()
def relative(x):
    global first
    if first is None:
        first = x
    return x / first
"""
SETS_UP = "x = lazy.process() + lazy.process_early() - 2 * os.getpid() + lazy.write('log') + lazy.submit() + 1"


@pytest.mark.parametrize("call", ["track_all()", "track(totals=totals)"])
def test_a_restart_does_its_own_lazy_set_up(tmp_path, call):
    (tmp_path / "lazy.py").write_text(LAZY)
    first, second = (run(tmp_path, "import lazy", SETS_UP, call, kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == ([f"[{sum(range(15))}]"], [])
    assert (tmp_path / "log").read_text().split() == ["opened", "opened"]


def test_a_rollback_leaves_lazy_set_up_alone(tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY)
    inside = f"{SETS_UP}\n    ckpt.report(loss=np.nan if step == 3 and not os.path.exists('once') else 1)"
    inside += "\n    step == 3 and os.makedirs('once', exist_ok=True)"
    assert run(tmp_path, "import lazy", inside, options={"guard": "loss"}).named("rollback")
    assert (tmp_path / "log").read_text().split() == ["opened"]


def test_lazy_set_up_from_the_state_is_named(tmp_path):
    (tmp_path / "lazy.py").write_text(LAZY)
    [warning] = run(tmp_path, "from lazy import relative", "x = relative(totals[0] + 1)").warnings
    assert "`lazy.first`" in warning


KILLER = """
import signal
class Killer:
    def __init__(self): self.now = False; signal.signal(signal.SIGUSR2, self.handle)
    def handle(self, *_): self.now = True
"""
FLAG = "import signal\nflag = {}\ndef handle(*_):\n    {}\nsignal.signal(signal.SIGUSR2, handle)\n"


@pytest.mark.parametrize("prefix", ["", "stopping."])
@pytest.mark.parametrize(
    ("code", "flag"),
    [
        (FLAG.format("False", "global flag; flag = True"), "flag"),
        (FLAG.format("{'stop': False}", "flag['stop'] = True"), "flag['stop']"),
        (KILLER + "killer = Killer()", "killer.now"),
    ],
)
def test_the_flag_of_a_signal_does_not_stop_the_next_job(tmp_path, code, flag, prefix):
    (tmp_path / "stopping.py").write_text(code)
    before = "import signal, stopping" if prefix else code
    inside = f"x = 1; step == 6 and signal.raise_signal(signal.SIGUSR2)\n    if {prefix}{flag}: ckpt.stop()"
    first, second = run(tmp_path, before, inside), run(tmp_path, before, inside)
    assert (first.result, second.result) == ([f"[{sum(range(7))}]"], [f"[{sum(range(15))}]"])
    assert first.warnings + second.warnings == []


TOUCHY = """
class Config(dict): __getattr__ = dict.__getitem__
class Settings:
    def __getattr__(self, name): raise RuntimeError("not configured")
class Missing(type):
    def __getattribute__(cls, name):
        if name.startswith("_"): return super().__getattribute__(name)
        raise ImportError("install it first")
class Backend(metaclass=Missing): pass
class Registry(dict):
    def __len__(self): return 100
    def values(self): raise ImportError("install them all first")
config, settings, registry = Config(rate=1), Settings(), Registry()
"""


@pytest.mark.parametrize("before", [TOUCHY, "import touchy as config"], ids=["in the script", "in a helper"])
def test_a_variable_that_raises_when_it_is_asked_for_an_attribute(tmp_path, before):
    (tmp_path / "touchy.py").write_text(TOUCHY + "rate = 1")
    first, second = (run(tmp_path, before, "x = config.rate", kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == ([f"[{sum(range(15))}]"], [])
