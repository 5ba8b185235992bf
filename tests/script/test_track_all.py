import argparse
import re
import threading

import numpy as np
import pytest
import torch

import relume
from tests.support.alone import heard
from tests.support.ranks import run_ranks
from tests.support.scripts import launch

SIMULATION = """
def main():
    dt, t, grid = 0.1, 0.0, np.linspace(0, 1, 100_000)
    u, spare, particles = np.sin(grid[:50]), np.zeros(50), np.zeros((1, 2))
    config, words = {"speed": speed}, [str(each) for each in range(50_000)]
    ckpt.track_all()
    for step in ckpt.steps(14):
        check(step)
        spare[:] = u + dt * config["speed"] * np.roll(u, 1) * np.cos(t) * grid[step] * len(words[step])
        u, spare = spare, u
        particles = np.vstack([particles, np.random.rand(1, 2)])
        t += dt
    return u.tolist(), particles.tolist(), t
result = main()
"""


def test_variables_that_a_function_rebinds_come_back(tmp_path):
    whole = launch(tmp_path / "whole", SIMULATION, speed=2)
    launch(tmp_path, SIMULATION, kill_at=11, speed=2)
    resumed = launch(tmp_path, SIMULATION, speed=2)
    assert (resumed.result, resumed.warnings + whole.warnings) == (whole.result, [])
    assert relume.open(tmp_path / "run")["locals"]["t"] == pytest.approx(1.4)
    said = {each.partition(";")[0] for each in whole.lines}
    assert said & {"tracking grid, t, u, spare, particles", "tracking grid, t, u, particles"}


def test_constants_are_written_once_at_most(tmp_path):
    script = SIMULATION.replace(
        "    ckpt.track_all()", "    tables = [np.full(100_000, at) for at in range(12)]\n    ckpt.track_all()"
    )
    first, *later = (each["bytes"] for each in launch(tmp_path, script, speed=2).named("save"))
    assert first > 10_000_000 and max(later) < 50_000


def test_what_cannot_be_saved_is_named_and_the_rest_is_taken(tmp_path, capsys):
    class Trainer:
        def __init__(self):
            self.model, self.lock, self.steps = torch.nn.Linear(2, 2), threading.Lock(), 0
            self.samples = torch.utils.data.TensorDataset(torch.zeros(1000, 1000))
            self.held_out = torch.utils.data.DataLoader(self.samples)

    def job(total):
        trainer, lines = Trainer(), (each for each in "abc")
        head, samples = trainer.model, trainer.samples
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track_all()
            for _ in ckpt.steps(total):
                trainer.steps += 1
        return trainer.steps, next(lines), head is trainer.model, samples is trainer.samples

    with heard() as warnings:
        assert [job(2), job(5)] == [(2, "a", True, True), (5, "a", True, True)]
    assert warnings == []
    assert "can't save trainer/samples, trainer/held_out, lines (a generator)" in capsys.readouterr().err
    assert sum(each.stat().st_size for each in tmp_path.rglob("*.safetensors")) < 100_000


@pytest.mark.parametrize("was_saved", [False, True])
def test_an_ignored_name_or_path_starts_afresh(tmp_path, was_saved):
    def job(total, ignored):
        stats, cache = {"steps": 0, "seconds": 0, "window": []}, np.zeros(3)
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track(stats=stats, cache=cache)
            ckpt.ignore(*ignored)
            for _ in ckpt.steps(total):
                cache += 1
                stats["window"].append(0)
                stats["steps"] += 1
                stats["seconds"] += 1
        return stats, cache[0]

    ignored = ("cache", "stats/seconds", "stats.window")
    with heard() as warnings:
        job(3, () if was_saved else ignored)
        assert job(5, ignored) == ({"steps": 5, "seconds": 2, "window": [0, 0]}, 2)
    assert warnings == []
    assert list(relume.open(tmp_path)) == ["stats"]
    assert relume.open(tmp_path)["stats"]["window"] is None


def test_a_variable_that_only_the_loop_makes_comes_back(tmp_path):
    script = """
    u = np.ones(3)
    ckpt.track_all()
    for step in ckpt.steps(14):
        check(step)
        if step % 7 == 1:
            order = np.random.permutation(7)
        u *= order[step % 7] + 1
    result = u.tolist()
    """
    launches = [launch(tmp_path / "whole", script), launch(tmp_path, script, kill_at=11), launch(tmp_path, script)]
    assert (launches[2].result, [each.warnings for each in launches]) == (launches[0].result, [[], [], []])


SOLVER = """
class Solver:
    def advance(self):
        self.t += 0.1
        print(self.t, file=self.out)
solver = Solver()
solver.t, solver.out = 0.0, open("rows", "a", buffering=1)
"""
MODELS = """
model = torch.nn.Linear(2, 2)
new = lambda rate: torch.optim.Adam(model.parameters(), rate)
optimizer, other = new(0.1), torch.optim.SGD(model.parameters(), 0.1, 0.9)
def train(): model(torch.randn(2)).square().sum().backward(), optimizer.step(), optimizer.zero_grad()
"""
CARRIED = {  # what comes before the loop, what is in it, and the result
    "a name like a bar's": ("u_bar, u = np.eye(2) * 1.1, np.ones(2)", "u = u_bar.dot(u)", "u"),
    "read by a lambda": ("u = 1.0; rate = lambda: u * 1.1", "u = rate()", "u"),
    "read by a function in a list": ("u = 1.0\ndef rate(): return u * 1.1\nterms = [rate]", "u = terms[0]()", "u"),
    "read by a function that is passed on": (
        "u = 1.0\ndef rate(by): return u * by",
        "u = sum(map(rate, [1.1])); rate(1)",
        "u",
    ),
    "read by a function of the loop's": ("u = 1.0", "def rate(by): return u * by\n    u = sum(map(rate, [1.1]))", "u"),
    "only printed": ("best = None", "if step == 3: best = random.random()", "print(best) or globals()['best']"),
    "only printed, and made in the loop": ("", "if step == 3: best = 1", "print(best) or globals()['best']"),
    "set after a continue": ("best = None", "if step > 3: continue\n    best = step", "best"),
    "set in a try": ("x = u = 0", "try: x = [1, 2, 3][step]\n    except IndexError: pass\n    u += x", "u"),
    "set in a match": ("x = u = 0", "match step:\n        case 3: x = 1\n    u += x", "u"),
    "set in a loop that may not run": ("x = u = 0", "for x in range(5 - step, 0, -3): pass\n    u += x", "u"),
    "set in half of a condition": ("x = u = 0", "step < 3 and (x := step)\n    u += x", "u"),
    "set under a condition that then changes": (
        "done, x, u = False, 0, 0",
        "if done: x = step\n    done = step % 5 == 0\n    if done: u += x",
        "u",
    ),
    "set under a condition inside another": (
        "on, x, u = True, 0, 0",
        "if step == 3:\n        if on: x = 1\n    if on: u += x",
        "u",
    ),
    "an iterator over an object's loader": (
        "import types; job, u = types.SimpleNamespace(data=relume.torch.DataLoader(range(9), 2, True)), 0\n"
        "batches = job.data.cycle()",
        "u = 2 * u + next(batches).sum().item()",
        "u",
    ),
    "a progress bar": (
        "import tqdm; u = 0",
        "if step % 5 == 1: bar = tqdm.tqdm()\n    step % 5 == 1 and bar.update(); u += 1",
        "u",
    ),
    "beside a time": ("best = None", "if step == 3: best = dict(x=1, at=time.time())", "best['x']"),
    "made from a simulated time": (
        "class Clock:\n    def now(self): return 1.0\nclock, u = Clock(), 0.0",
        "u = u + clock.now()",
        "u",
    ),
    "a function": (
        "u, force = 0, abs\ndef double(x): return 2 * x",
        "if step == 3: force = double\n    u += force(1)",
        "u",
    ),
    "changed through a bound method": ("kept = []; keep = kept.append", "keep(step)", "kept"),
    "changed through a partial": (
        "import functools; kept = []; keep = functools.partial(list.append, kept)",
        "keep(1)",
        "kept",
    ),
    "changed by del": ("todo = dict.fromkeys(range(20))", "del todo[step]", "todo"),
    "changed in a chosen item": ("cells = [[0], [0]]", "random.choice(cells)[0] += 1", "cells"),
    "changed in items that are picked": ("cells = [[0], [0]]", "a, b = random.sample(cells, 2); a[0] += 1", "cells"),
    "changed in an entry that is got": ("kept = {'a': []}", "kept.get('a').append(step)", "kept"),
    "an object that holds its file": (SOLVER, "solver.advance()", "solver.t, open('rows').read()"),
    "a writer of rows": (
        "import csv; rows = csv.DictWriter(open('rows', 'a', buffering=1), 'a')",
        "rows.writerow({'a': step})",
        "open('rows').read()",
    ),
    "an optimizer that is made anew": (MODELS, "if step == 5: optimizer = new(0.01)\n    train()", "model.bias"),
    "an optimizer that is swapped": (MODELS, "if step == 5: optimizer = other\n    train()", "model.bias"),
}
AROUND = """{}
ckpt.track_all()
for step in ckpt.steps(14):
    check(step)
    {}
result = {}
"""


@pytest.mark.parametrize("case", CARRIED)
def test_all_that_the_loop_may_carry_comes_back(tmp_path, case):
    script = AROUND.format(*CARRIED[case])
    launches = [launch(tmp_path / "whole", script), launch(tmp_path, script, kill_at=11), launch(tmp_path, script)]
    assert (launches[2].result, [each.warnings for each in launches]) == (launches[0].result, [[], [], []])


@pytest.mark.parametrize(
    ("name", "new"),
    [
        ("optimizer", "torch.optim.RMSprop(model.parameters())"),
        ("optimizer", "torch.optim.Adam([model.bias])"),
        ("drop", "torch.nn.Dropout(0.5)"),
        ("data", "relume.torch.DataLoader(range(9), 3)"),
    ],
)
def test_an_object_that_a_restart_would_not_make_is_named_at_once(tmp_path, name, new):
    before = MODELS + "drop, data = torch.nn.Dropout(0.1), relume.torch.DataLoader(range(9), 2)"
    inside = f"if step == 5: {name} = {new}\n    train(), drop, data"
    [warning] = launch(tmp_path, AROUND.format(before, inside, None), kill_at=7).warnings
    assert f"`{name}` now holds an object that is built otherwise" in warning


def test_what_is_saved_only_in_case_costs_no_memory_and_no_resume(tmp_path):
    script = """
    import gc, weakref
    class Opaque:
        def __init__(self): self.lines = (each for each in "")
    u, rounds, alive = 0, 2, []
    ckpt.ignore("alive", "last")
    ckpt.track_all()
    for step in ckpt.steps(14):
        check(step)
        for _ in range(rounds): certain = torch.ones(2)
        for _ in [1]: scores, other = torch.ones(2), Opaque() if step > 5 else 0
        gc.collect()  # a refusal's traceback is a cycle
        alive.append(step > 9 and last() is not None)
        last, u = weakref.ref(scores), u + certain.sum() + scores.sum() + bool(other)
    result = u.item(), any(alive)
    """
    launch(tmp_path, script, kill_at=11)
    assert launch(tmp_path, script).result == ["(65.0, False)"]
    assert {"scores", "certain"} & relume.open(tmp_path / "run")["locals"].keys() == {"scores"}


def test_an_edit_that_leaves_no_variable_to_save_still_resumes(tmp_path):
    script = "ckpt.track_all()\nfor step in ckpt.steps(14): check(step)\n"
    launch(tmp_path, script + "print(step)", kill_at=11)
    assert [each["step"] for each in launch(tmp_path, script).named("restore")] == [8]


def test_a_doubtful_variable_that_cannot_be_restored_is_named(tmp_path):
    script = AROUND.format(
        "u, Part = 0, type(name, (), {})", "for _ in [1]: part = Part()\n    u += 2 * bool(part)", "u"
    )
    for name, kill_at in (("A", 6), ("B", 11), ("C", None)):  # no job has the last one's class
        found = launch(tmp_path, script, kill_at, name=name)
    assert found.result == ["28"] and [each.partition(",")[0] for each in found.warnings] == [
        "locals/part can't be restored"
    ]


AFTERWARDS = {
    "after the loop": "ckpt.track_all()\nfor step in ckpt.steps(6): loss = w @ w * step\nresult = loss.item(), step",
    "in a finally": "try:\n ckpt.track_all()\n for step in ckpt.steps(6): loss = step\nfinally: result = loss",
    "by a caller": "def main():\n global result\n ckpt.track_all()\n for step in ckpt.steps(6): result = step\nmain()",
}


@pytest.mark.parametrize("case", AFTERWARDS)
def test_a_finished_run_has_what_is_read_afterwards(tmp_path, case):
    first, second = (launch(tmp_path, f"w = torch.ones(2, requires_grad=True)\n{AFTERWARDS[case]}") for _ in range(2))
    assert (second.result, first.warnings + second.warnings) == (first.result, []) and first.result != ["None"]


@pytest.mark.parametrize(
    ("inside", "path"),
    [
        ("pending and pending.join(); pending = start()", "locals/pending"),
        ("pending and pending(); pending = lambda: step", "locals/pending"),
        ("threads.append(start())", "threads"),
        ("job.threads.append(start())", "job/threads"),
        ("job.thread = start(); job.steps += 1", "job/thread"),
    ],
)
def test_a_handle_that_the_loop_makes_is_left_out_and_fails_no_save(tmp_path, inside, path):
    before = "import threading, types; u, pending, threads = 0, None, []\n"
    before += "job = types.SimpleNamespace(steps=0, threads=[])\n"
    before += "def start(): (thread := threading.Thread()).start(); return thread"
    script = AROUND.format(before, f"u += 1; {inside}", "u, job.steps % 14, all(threads + job.threads)")
    [warning] = launch(tmp_path, script, kill_at=11).warnings
    assert f'ckpt.ignore("{path}")' in warning and launch(tmp_path, script).result == ["(14, 0, True)"]


def test_what_only_one_rank_has_made_does_not_stand_in_the_way_of_other_ranks(tmp_path):
    def body(group, total):
        t = 0
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track_all()
            for step in ckpt.steps(total):
                t += 1
                if step == 1 and group.rank == 0:
                    first = t
                if step == 3 and group.rank == 0:
                    str(first)
        return t

    with heard() as warnings:
        assert [run_ranks(3, lambda group: body(group, 2)), run_ranks(2, lambda group: body(group, 3))][1] == [3, 3]
    assert [each.partition(",")[0] for each in set(warnings)] == ["locals/first differs between the saved ranks"]


def test_a_function_takes_the_global_file_that_it_prints_to(tmp_path):
    script = """
    log = open("rows", "a", buffering=1)
    def main():
        ckpt.track_all()
        for step in ckpt.steps(14):
            print(step, file=log)
            check(step)
    main()
    """
    launch(tmp_path, script, kill_at=11), launch(tmp_path, script)
    assert (tmp_path / "rows").read_text().split() == [*map(str, range(1, 15))]


@pytest.mark.parametrize("ghosts", [0, 1])
def test_the_array_around_a_shard_does_not_stand_in_the_way_of_other_ranks(tmp_path, ghosts):
    def body(group, total):
        size = 12 // group.size
        u = np.zeros(size + 2 * ghosts)
        field = relume.Shard(u[ghosts : ghosts + size], offset=(group.rank * size,), shape=(12,))
        with relume.Checkpointer(tmp_path, group=group) as ckpt:
            ckpt.track_all()
            for _ in ckpt.steps(total):
                u += np.arange(len(u)) - ghosts + group.rank * size
        return field.local.tolist(), u[0]

    with heard() as warnings:
        run_ranks(3, lambda group: body(group, 1))
        same = run_ranks(3, lambda group: body(group, 2))
        fewer = run_ranks(2, lambda group: body(group, 3))
    assert same[1][1] == 2 * (4 - ghosts) and warnings == []
    assert fewer[0][0] + fewer[1][0] == [3 * at for at in range(12)]


def test_what_it_cannot_reach_is_warned_of(tmp_path):
    script = """
    class Endless:
        batches = None
    def train(u):
        for step in ckpt.steps(4):
            u = u * 0.5 + next(data.batches)
        return u
    u, data = np.ones(3), Endless()
    data.batches, data.rng = (each for each in range(9)), random.Random(0)
    ckpt.track_all()
    u = train(u)
    """
    iterator, variable = launch(tmp_path, script).warnings
    assert "the iterator data/batches" in iterator and "in `u` (ndarray)" in variable
    assert "add ckpt.track_all()" not in variable


def test_the_arguments_of_the_next_job_count(tmp_path):
    def job(args):
        u = np.zeros(1)
        with relume.Checkpointer(tmp_path) as ckpt:
            ckpt.track_all()
            for _ in ckpt.steps(args.total):
                u += float(args.rate.strip())
        return u[0]

    assert [job(argparse.Namespace(total=total, rate=rate)) for total, rate in ((2, "1"), (3, "5"))] == [2, 7]


@pytest.mark.parametrize(
    ("before", "inside", "name"),
    [
        ("", "with open('rows', 'a') as file: print(step, file=file)", "'rows'"),
        ("import pathlib; path = pathlib.Path('rows')", "with path.open(mode='a') as file: file.write('1')", "path"),
        ("import gzip; log = gzip.open('rows', 'at')", "print(step, file=log)", "log"),
        (
            "import h5py; rows = h5py.File('rows', 'a').create_dataset('x', (0,), 'f', maxshape=(None,))",
            "rows.resize(len(rows) + 1, 0)",
            "rows",
        ),
        ("series = relume.Appended('rows')", "with open('rows', 'a') as file: print(step, file=file)", None),
        ("open('rows', 'a').close()", "open('rows', 'w').close()", None),
    ],
)
def test_an_output_whose_rows_would_come_twice_is_named(tmp_path, before, inside, name):
    [line] = [each for each in launch(tmp_path, AROUND.format(before, inside, None)).lines if "tracking " in each]
    assert re.findall("repeats rows in (.*), unless", line) == [name] * bool(name)
