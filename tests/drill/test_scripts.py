"""Sound scripts of every shape, under every launcher."""

import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import relume
from relume._drill.runner import kill_points
from tests.drill.drilling import SOUND, assert_exact, drill, invoke, named, script, unreached
from tests.support.processes import ROOT, mpiexec, torchrun

slow = pytest.mark.slow

RANKS = """
    from mpi4py import MPI
    rank = MPI.COMM_WORLD.rank
    x = np.full(4, rank + 1.0)
    ckpt = relume.Checkpointer(%s)
    ckpt.track(x=x)
    drift = 0
    for step in ckpt.steps(100):
        drift += %s
        x += drift + MPI.COMM_WORLD.allreduce(step)
"""


@pytest.mark.parametrize("count", range(3, 40))
def test_kills_come_after_an_odd_and_an_even_step(count):
    first, second = kill_points(count)
    assert 1 <= first < second < count
    assert (first + second) % 2 == 1


@slow
def test_steps():
    report = drill(script(SOUND % '"run", every="auto", deadline="1s"'))
    assert_exact(report)
    assert (report["resumed_from"], report["compared_steps"], report["notes"]) == ([3, 6], [4, 5, 6, 7, 8], [])
    assert report["unreached"] == [{"kind": "steps", "text": "steps 9 to 1000", "steps": 1000}]


@slow
@pytest.mark.parametrize(
    ("ending", "total", "resumed_from"),
    [("ckpt.step(step)", 4, [1, 2]), ("if step % 2: ckpt.save(step); ckpt.save(step, tag='again')", 8, [1, 3])],
    ids=["step", "save"],
)
def test_a_loop_of_its_own_that_ends_before_the_drill_would(ending, total, resumed_from):
    words = script(f"""
        random.seed(0)
        x = np.ones(4)
        with relume.Checkpointer("run", every=2) as ckpt:
            ckpt.track(x=x)
            start = ckpt.resume()
            if start:
                ckpt.save(start)
            for step in range(start + 1, {total} + 1):
                x += random.random()
                {ending}
        assert relume.open("run").step >= start
    """)
    report = drill(words)
    assert_exact(report)
    assert (report["resumed_from"], report["unreached"]) == (resumed_from, [])


@slow
def test_init_from_is_read_where_it_is():
    x = np.arange(4.0)
    with relume.Checkpointer("base") as ckpt:
        ckpt.track(x=x)
        ckpt.save(500)
    words = script("""
        x = np.zeros(relume.open("base").describe()["x"]["shape"])
        ckpt = relume.Checkpointer("run")
        ckpt.track(x=x)
        ckpt.resume(init_from="base")
        for step in ckpt.steps(1000):
            x *= 1.5
    """)
    report = drill(words, "--steps", 3)
    assert_exact(report)
    assert report["resumed_from"] == [501, 502]
    assert unreached(report) == [("steps 504 to 1000", 500)]


@slow
def test_erasing_nodes_of_a_protected_job():
    report = drill([*mpiexec(3), script(RANKS % ('"run"', 0))[1]], "--erase-node", "--steps", 4)
    assert_exact(report, ranks=3)
    assert report["erased_nodes"] == ["node2", "node0"]


@slow
def test_erasing_a_node_of_an_unprotected_job():
    words = script(RANKS % ('"run/{node}", node=f"host{rank}", redundancy="none"', 0))
    report = drill([*mpiexec(2), words[1]], "--erase-node", "--steps", 3)
    assert (report["verdict"], report["erased_nodes"]) == ("not resumed", ["host1"])
    assert named(report) == [("redundancy", "redundancy")]


@slow
def test_only_an_archive_survives_erasing_the_only_node():
    report = drill(script(SOUND % '"run"'), "--erase-node", "--steps", 3)
    assert (report["verdict"], named(report)) == ("not resumed", [("redundancy", "redundancy")])
    assert_exact(drill(script(SOUND % '"run", archive="archive"'), "--erase-node", "--steps", 3))


@slow
def test_an_omission_on_one_rank():
    report = drill([*mpiexec(2), script(RANKS % ('"run"', "rank"))[1]], "--steps", 3)
    assert [(each["path"], each["ranks"]) for each in report["differences"]] == [("x", [1])]
    assert named(report) == [("value", "drift")]


@slow
def test_torchrun_with_a_folder_for_each_process():
    words = script(SOUND % '"run" + os.environ["RANK"], group="self"')
    assert_exact(drill([*torchrun(2, "--max-restarts=3"), words[1]], "--steps", 3), ranks=2)


@slow
def test_the_script_keeps_its_sitecustomize_path_and_node(monkeypatch):
    Path("lib").mkdir()
    Path("lib/sitecustomize.py").write_text("MARK = 7\n")
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("lib"))
    monkeypatch.setenv("RELUME_NODE", "rack7")
    check = "    assert (sys.modules['sitecustomize'].MARK, os.environ['RELUME_NODE']) == (7, 'rack7')\n"
    assert_exact(drill(script(SOUND.replace("    for step", check + "    for step") % '"run"'), "--steps", 3))


@slow
def test_the_manual():
    page = (ROOT / "docs/drill.md").read_text()
    Path("train.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    line, shown = re.search(r"```console\n\$ relume drill -- (.*?)\n(.*?)```", page, re.DOTALL).groups()
    result = invoke([sys.executable, *shlex.split(line)[1:]])
    assert re.sub("#[0-9a-f]+", "#", result.stderr + result.stdout) == re.sub("#[0-9a-f]+", "#", shown)


LOADER = """
    import torch, relume.torch
    x = torch.zeros(4)
    data = relume.torch.DataLoader(torch.arange(400.0).reshape(100, 4), 2, shuffle=%s)
    ckpt = relume.Checkpointer("run")
    ckpt.track(x=x, data=data)
    for step, batch in zip(ckpt.steps(100), data.cycle()):
        x += batch.sum(0)
"""


@slow
def test_a_loader_needs_no_seed_unless_it_draws():
    assert_exact(drill(script(LOADER % False), "--steps", 3))
    report = drill(script(LOADER % True), "--steps", 3)
    assert (report["verdict"], named(report)[0]) == ("not deterministic", ("seed", "data/seed"))


@slow
@pytest.mark.parametrize("holder", ["[side]", "[side]; held.append(held)"], ids=["at once", "in a cycle"])
def test_a_second_checkpointer_that_is_dropped(holder):
    words = script(f"""
        import gc

        def main():
            x, y = np.ones(3), np.ones(3)
            side, ckpt = relume.Checkpointer("side"), relume.Checkpointer("run")
            side.track(y=y)
            side.resume()
            held = {holder}
            del side
            ckpt.track(x=x)
            for count, step in enumerate(ckpt.steps(20)):
                x += 1
                if step >= 6:
                    held = None
                if count == 6:  # as the collector runs at other steps after a restart
                    gc.collect()
        main()
    """)
    assert_exact(drill(words))


@slow
def test_a_new_checkpointer_for_each_phase():
    words = script("""
        x = np.ones(3)
        for end in (2, 4, 6):
            ckpt = relume.Checkpointer("run", every=1)
            ckpt.track(x=x)
            for step in range(ckpt.resume() + 1, end + 1):
                x += 1
                ckpt.step(step)
    """)
    assert_exact(drill(words))
