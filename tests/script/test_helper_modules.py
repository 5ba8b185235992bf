"""State in the variables of the script's other modules."""

import textwrap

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
def count_calls():
    count_calls.calls += 1
    return count_calls.calls
count_calls.calls = 0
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
    "a function's attribute": ("from helper import count_calls", "x = count_calls()", None),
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


SIZED = {  # how `data` is made for a size `n`, and a part of it
    "dict of arrays": ("{at: np.zeros(2) for at in range(n)}", "data[n - 7][1]"),
    "list of dicts": ("[{'wealth': 0} for _ in range(n)]", "data[n - 7]['wealth']"),
    "list of lists": ("[[0, 0] for _ in range(n)]", "data[n - 7][1]"),
    "tuple of lists": ("tuple([0] for _ in range(n))", "data[n - 7][0]"),
    "list of objects": ("[Agent() for _ in range(n)]", "data[n - 7].wealth"),
    "deque of tuples": ("collections.deque((at, [0]) for at in range(n))", "data[n - 7][1][0]"),
    "defaultdict": ("collections.defaultdict(list, {at: [0] for at in range(n)})", "data[n - 7][0]"),
    "three levels": ("[[[0] for _ in range(n // 20)] for _ in range(100)]", "data[-1][-1][0]"),
    "list of numbers": ("[0] * (n * 30)", "data[-7]"),
    "array": ("np.zeros(n * 500)", "data[-7]"),
    "array in a list": ("[np.zeros(n * 500), *([] for _ in range(n))]", "data[0][-7]"),
    "tensor's memory": ("torch.zeros(n * 1000)", "data.numpy()[-7]"),
    "bytearray": ("bytearray(n)", "data[-7]"),
    "array.array": ("array.array('d', [0] * n)", "data[-7]"),
    "array of objects": ("np.array([{'a': 0} for _ in range(n)])", "data[-7]['a']"),
    "subclass of dict": ("Table({at: [0] for at in range(n)})", "data[n - 7][0]"),
    "a library's graph": ("networkx.Graph([(at, 0, {'w': 0}) for at in range(n)])", "data.edges[n - 7, 0]['w']"),
    "in a class": ("None; Agent.all = [[0] for _ in range(n)]", "Agent.all[-7][0]"),
}
WORLD = """
import array, collections, networkx, numpy as np, torch
class Agent:
    def __init__(self): self.wealth = 0
class Table(dict): pass
n = {0}
data = {1}
constant = [[str(at), Agent()] for at in range(5000)]
def advance():
    {2} += 1
    return float({2})
"""


@pytest.mark.parametrize("size", [100, 5000])
@pytest.mark.parametrize("case", SIZED)
def test_one_change_is_found_at_any_size(tmp_path, case, size):
    (tmp_path / "world.py").write_text(WORLD.format(size, *SIZED[case]))
    first, second = (run(tmp_path, "import world", "x = world.advance()", kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == ([f"[{sum(each**2 for each in range(15))}.0]"], [])
    assert not any(b"world/constant" in each.read_bytes() for each in tmp_path.rglob("*.safetensors"))


def test_a_view_that_a_library_caches_in_the_run_does_not_fail_the_save(tmp_path):
    before = "import networkx; graph = networkx.Graph([(0, 1, {'w': 0})])"
    inside = "graph.edges[0, 1]['w'] += 1; x = graph.edges[0, 1]['w']"
    first, second = (run(tmp_path, before, inside, kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == ([f"[{sum(each**2 for each in range(15))}]"], [])


def test_a_constant_that_is_slow_to_check_is_named_and_can_be_ignored(tmp_path):
    for folder in (tmp_path, other := tmp_path / "ignored"):
        folder.mkdir(exist_ok=True)
        (folder / "samples.py").write_text("rows = [[at] for at in range(5000)]")
    before = "import samples, relume._state.beside; relume._state.beside._SLOW_S = -1"
    [advice] = (each for each in run(tmp_path, before, "x = 1").warnings if "samples" in each)
    again = run(other, f"{before}; {advice.rpartition(': ')[2]}", "x = 1")
    assert advice.endswith('("samples.rows")') and not any("samples" in each for each in again.warnings)


FAR = {
    "ops.py": "import random\nrng = random.Random(0)\ndef draw(): return rng.random()\nTABLE = {'draw': draw}",
    "factory.py": "import functools\ndef build():\n    from ops import draw\n    return [functools.partial(draw)]",
    "settings.py": "class Config:\n    rate = 1\n    @classmethod\n    def grow(cls): cls.rate += 1; return cls.rate",
    "plugins/__init__.py": "import importlib\nall_of = [importlib.import_module('plugins.' + 'on' + 'e')]",
    "plugins/one.py": "count = 0\ndef tick():\n    global count\n    count += 1\n    return count",
}


@pytest.mark.parametrize(
    ("before", "inside"),
    [
        ("from ops import TABLE", "x = TABLE['draw']()"),
        ("from factory import build; steps = build()", "x = steps[0]()"),
        ("def draw():\n    import ops\n    return ops.draw()\ndraw()", "x = draw()"),
        ("import plugins", "x = plugins.all_of[0].tick()"),
        ("import settings", "x = settings.Config.grow()"),
        ("from settings import Config", "Config.rate *= 2; x = Config.rate"),
        (FAR["settings.py"], "x = Config.grow()"),
    ],
)
def test_however_the_script_reaches_it(tmp_path, before, inside):
    for folder in (tmp_path / "whole", tmp_path):
        (folder / "plugins").mkdir(parents=True)
        for name, text in FAR.items():
            (folder / name).write_text(text)
    first, second = (run(tmp_path, before, inside, kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == (run(tmp_path / "whole", before, inside).result, [])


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
import os, concurrent.futures, sqlite3
pid = log = pool = first = early = database = share = None
is_open = is_announced = False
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
def query():
    global database
    if database is None:
        database = sqlite3.connect(":memory:")
    return database.execute("select 0").fetchone()[0]
def weight(ranks):
    global share
    if share is None:
        share = ranks / 2
    return int(2 * share) - ranks
def announce(threads):
    global is_announced
    if not is_announced:
        print("starting")
        if threads > 0: os.environ.setdefault("THREADS", "0")
        is_announced = True
    return int(os.environ["THREADS"])
def relative(x):
    global first
    if first is None:
        first = x
    return x / first
"""
SETS_UP = "x = lazy.process() + lazy.process_early() - 2 * os.getpid() + lazy.write('log') + lazy.submit() + 1"
SETS_UP += " + lazy.query() + lazy.weight(os.getpid()) + lazy.announce(1)"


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


IN_CLASS = """
import functools, os
class Process:
    pid, is_ready, start, cache, calls = None, False, 0, {}, 0
    @classmethod
    def set_up(cls):
        cls.pid = cls.pid or os.getpid()
        if not cls.is_ready: cls.is_ready, os.environ["READY"] = True, "0"
        if not cls.start: job = slice(os.getpid(), 0); cls.start = job.start
        cls.calls += 1
        return cls.calls + cls.pid + cls.start + cls.cache.setdefault(0, os.getpid()) - 3 * os.getpid()
def once():
    if not once.has_run: once.has_run, os.environ["ONCE"] = True, "0"
    return int(os.environ["ONCE"]) + int(os.environ["READY"])
once.has_run = False
"""


@pytest.mark.parametrize("before", [IN_CLASS, "from lazy import Process, once"], ids=["in the script", "in a helper"])
def test_a_class_keeps_its_count_and_does_its_own_set_up(tmp_path, before):
    (tmp_path / "lazy.py").write_text(IN_CLASS)
    first, second = (run(tmp_path, before, "x = Process.set_up() + once()", kill_at=step) for step in (11, None))
    assert second.result == [f"[{sum(each**2 for each in range(15))}]"]
    assert not any("calls" in each for each in first.warnings)


def test_what_a_class_is_merely_given_is_named(tmp_path):
    (tmp_path / "settings.py").write_text(
        "class Config: best = None\ndef note(x):\n    if Config.best is None or x > Config.best: Config.best = x\n"
        "    return Config.best"
    )
    [warning] = run(tmp_path, "from settings import note", "x = note(totals[0] % 7 + step)").warnings
    assert "Config.best" in warning


ONCE = {  # the first value of `once`, and the body of a function of `x`
    "a countdown": ("5", "if once: once -= 1\nreturn once"),
    "a countdown by assignment": ("5", "if once: once = max(once - 1, 0)\nreturn once"),
    "a seed": ("False", "if not once: np.random.seed(1); once = True\nreturn np.random.rand()"),
    "a seed with what goes with that": (
        "False",
        "import os\nif not once: np.random.seed(1); os.environ['PYTHONHASHSEED'] = '1'; os.mkdir('out'); once = True\n"
        "return np.random.rand()",
    ),
    "a decay": ("False", "if not once: rate *= 0.5; once = True\nglobals()['rate'] += 1; return rate"),
    "a threshold": ("False", "if once: return 1\nif 3 <= x < 5: once = True\nreturn 0"),
    "a header": ("False", "if not once: log.write('#'); once = True\nlog.write('.'); return log.tell()"),
    "a printed header": ("False", "if not once: print(file=log); once = True\nreturn log.tell()"),
}


@pytest.mark.parametrize("case", ONCE)
def test_what_happens_once_in_a_run_is_no_set_up(tmp_path, case):
    first, body = ONCE[case]
    text = f"import numpy as np\nonce, rate, log = {first}, 1, open('log', 'a')\ndef use(x):\n    global once, rate\n"
    for folder in (tmp_path / "whole", tmp_path):
        folder.mkdir(exist_ok=True)
        (folder / "events.py").write_text(text + textwrap.indent(body, "    "))
    script = "import events", "x = events.use(step)"
    first, second = (run(tmp_path, *script, kill_at=step) for step in (11, None))
    assert (second.result, first.warnings + second.warnings) == (run(tmp_path / "whole", *script).result, [])


@pytest.mark.parametrize("set_up", ["os.environ['SCALE'] = '2'", "os.environ.setdefault('SCALE', '2')"])
def test_set_up_that_also_seeds_is_named_and_the_way_out_works(tmp_path, set_up):
    text = "import os, numpy as np\nis_ready = False\ndef prepare():\n    global is_ready\n"
    text += f"    if not is_ready: np.random.seed(1); {set_up}; is_ready = True"
    for folder in (tmp_path / "lazy", tmp_path / "whole", tmp_path):
        folder.mkdir(exist_ok=True)
        (folder / "mixed.py").write_text(text)
    inside = "mixed.prepare(); x = np.random.rand() * int(os.environ['SCALE'])"
    [warning] = run(tmp_path / "lazy", "import mixed", inside, kill_at=6).warnings
    assert "`mixed.is_ready`" in warning and "before track_all()" in warning
    first, second = (run(tmp_path, "import mixed; mixed.prepare()", inside, kill_at=step) for step in (11, None))
    whole = run(tmp_path / "whole", "import mixed", inside)
    assert (second.result, first.warnings + second.warnings) == (whole.result, [])


SERVICE = """
import concurrent.futures
class Service:
    only = None
    def __init__(self): self.handle, self.calls = {}, 0
    def ask(self): self.calls += 1; return self.calls
    def push(self, into): self.calls += 1; into += [self.calls]
class Single:
    one = None
    def __new__(cls):
        if cls.one is None: cls.one = super().__new__(cls)
        vars(cls.one).setdefault('n', 0)
        return cls.one
early, late = Service(), None
def in_module():
    global late
    late = late or Service()
    return late.ask()
def in_class():
    Service.only = Service.only or Service()
    return Service.only.ask()
"""


@pytest.mark.parametrize("handle", ["concurrent.futures.ThreadPoolExecutor(1)", "open('log', 'a')"])
@pytest.mark.parametrize(
    ("use", "call", "name"),
    [
        ("early.ask()", "track(totals=totals)", "service.early.calls"),
        ("early.push(totals) or 0", "track(totals=totals)", "service.early.calls"),
        ("Single(); x.n += 1; x = x.n", "track_all()", "Single.one.n"),
        ("in_module()", "track(totals=totals)", "service.late.calls"),
        ("in_class()", "track(totals=totals)", "Service.only.calls"),
        ("in_class()", "track_all()", "Service/only"),
    ],
)
def test_a_handle_does_not_hide_the_state_beside_it(tmp_path, handle, use, call, name):
    (tmp_path / "service.py").write_text(SERVICE.format(handle))
    [warning] = run(tmp_path, "import service", f"x = service.{use}", call).warnings
    assert name in warning
    assert ("make it before that line" in warning) == ("early" not in name and "/" not in name)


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
        (FLAG.format("True", "global flag; flag = False"), "flag is False"),
        (KILLER.replace("self.now = False; ", "") + "    now = False\nkiller = Killer()", "killer.now"),
        (FLAG.format("None\nclass Stop: now = False", "Stop.now = True"), "Stop.now"),
        (FLAG.format("0", "global flag; flag += 1"), "flag"),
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
