"""Hung ranks under real launchers."""

import re
import signal
import sys
import textwrap
import threading
import time

import pytest

import relume
from tests.launch import jobs
from tests.launch.programs.hangs import LIMIT_S
from tests.support import processes
from tests.support.command import relume_

pytestmark = pytest.mark.slow
HUNG = (76, signal.SIGKILL, 76 | signal.SIGKILL)
"""Once one rank has gone, MPICH's launcher kills any that is slower, and joins the codes."""


def hang(launcher, size, folder, *arguments):
    job = jobs.run(jobs.command(launcher, size, "hangs.hang", folder, *arguments), code=None)
    assert job.process.returncode != 0
    return job


@pytest.mark.parametrize(
    ("launcher", "meets"), [("mpiexec", True), ("mpiexec", False), ("torchrun", True)], ids=["MPI", "vote", "torch"]
)
def test_the_stuck_rank_is_told_from_those_that_wait(tmp_path, launcher, meets):
    job = hang(launcher, 3, tmp_path, "stuck_in_python", 1, meets)
    assert "What has stopped is rank 1 on node node1 (" in job.output
    assert re.search("The stack of rank 1:.*in stuck_in_python.*The stack of rank 0", job.output, re.S)
    assert job.process.returncode in HUNG if launcher == "mpiexec" else "exitcode  : 76" in job.output
    assert [(each["ranks"], each["nodes"]) for each in job.said("event") if each["event"] == "hang"] == [
        ([1], ["node1"])
    ]
    assert relume.open(tmp_path)["counts"] == {"steps": 5}
    (incident,) = relume_("stats", tmp_path, "--json").json["incidents"]
    assert (incident["kind"], incident["nodes"]) == ("hang", ["node1"])


@pytest.mark.parametrize(("how", "culprit"), [("frozen", 0), ("frozen", 1), ("stuck_with_the_gil", 1)])
def test_a_rank_that_cannot_answer_is_named_by_its_peers(tmp_path, how, culprit):
    job = hang("mpiexec", 2, tmp_path, how, culprit)
    assert f"What has stopped is rank {culprit} on node node{culprit} (it does not answer" in job.output
    assert how == "frozen" or " in stuck_with_the_gil" in job.output


def test_a_frozen_rank_does_not_hold_torchrun_up(tmp_path):
    command = jobs.command("torchrun", 2, "hangs.hang", tmp_path, "frozen", 1, options=["--shutdown-timeout=1000"])
    assert "What has stopped is rank 1" in jobs.run(command, code=1).output


def test_a_lone_process_that_holds_the_gil_prints_its_stack_and_ends(tmp_path):
    assert " in stuck_with_the_gil" in hang("mpiexec", 1, tmp_path, "stuck_with_the_gil", 0).output


def test_a_stuck_device_that_first_shows_inside_a_call_is_a_hang(tmp_path):
    job = jobs.run(jobs.command("mpiexec", 2, "hangs.hang_on_a_device", tmp_path), code=None)
    assert "What has stopped is rank 1" in job.output and job.process.returncode in HUNG


def test_it_says_when_it_cannot_tell(tmp_path):
    assert "Which rank has stopped can't be told" in hang("mpiexec", 2, tmp_path, "stuck_in_python", "all").output


def test_no_alarm_from_warming_up_evaluating_saving_or_a_suspension(tmp_path):
    with jobs.Job(jobs.command("mpiexec", 2, "hangs.innocent", tmp_path)) as job:
        job.expect("running", 2)
        jobs.send(signal.SIGSTOP, job.ranks.values())
        time.sleep(4 * LIMIT_S)
        (tmp_path / "woken").touch()
        jobs.send(signal.SIGCONT, job.ranks.values())
        assert job.finish() == 0, job.output
    assert "GIL" not in job.output


AUTO = """
import sys, time, relume
from relume._engine.healing import watchdog
watchdog._FLOOR_S, watchdog._MARGIN, watchdog._LONGEST_TICK_S = 0.5, 3, 0.05
with relume.Checkpointer(sys.argv[1], every=8, watchdog="auto") as ckpt:
    ckpt.track(state={})
    for step in ckpt.steps(14):
        time.sleep(3 if step == 12 else 0.3)
"""


def test_auto_learns_and_remembers_and_makes_room_for_a_step_that_is_really_long(tmp_path):
    limits = []
    while (ended := processes.run([sys.executable, "-c", AUTO, tmp_path], check=False))[0]:
        assert ended[0] == 76 and len(limits) < 4, ended[1]
        limits.append(float(re.search(r"step 12 has taken over (\S+) s", ended[1])[1]))
    assert limits and limits[0] > 0.5


def test_a_launchers_sigterm_waits_until_a_lost_peer_has_been_named():
    script = """
import os, signal, types
from relume._engine.healing.watchdog import Watchdog

def wait(timeout_s):
    os.kill(os.getpid(), signal.SIGTERM)
    print("named", flush=True)

Watchdog.await_news(types.SimpleNamespace(_rank=0, _has_news=types.SimpleNamespace(wait=wait)))
print("went on")
"""
    assert processes.run([sys.executable, "-c", script], check=False) == (-signal.SIGTERM, "named\n")


SHORT_LIMIT = """
import ctypes, sys, time, tqdm, relume
from relume._engine.save import writer

def slowly(*arguments, dump=writer.dump_manifest):
    ctypes.PyDLL(None).usleep(1_500_000)  # as a long list's JSON does, with the GIL held
    return dump(*arguments)

with relume.Checkpointer(sys.argv[1], every=3, watchdog=0.5) as ckpt:
"""
ENDINGS = {
    "a bar": "bar = tqdm.tqdm(ckpt.steps(9))\nfor step in bar:\n  if step == 5: break\ntime.sleep(1.5)",
    "more wrappers": "it = enumerate(ckpt.steps(9))\nfor at, _ in it:\n  if at == 5: break\ntime.sleep(1.5)",
    "an own loop": "for step in range(1, 6):\n  ckpt.step(step)\ntime.sleep(1.5)",
    "a slow save": "writer.dump_manifest = slowly\nfor step in ckpt.steps(4): time.sleep(0.05)",
    "a hang in a second loop": "for step in range(1, 5):\n  ckpt.step(step)\nwhile step := step + 1:\n"
    "  time.sleep(60 * (step == 9))\n  ckpt.step(step)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_steps_of_a_loop_are_timed(tmp_path, ending):
    script = SHORT_LIMIT + textwrap.indent(ENDINGS[ending], "    ")
    code, output = processes.run([sys.executable, "-c", script, tmp_path], check=False)
    assert code == (76 if "hang" in ending else 0) and "GIL" not in output, output


def test_a_stack_that_is_cut_short_by_a_yield_does_not_end_the_loop(tmp_path, monkeypatch):
    with relume.Checkpointer(tmp_path, watchdog=600) as ckpt:
        ckpt.track(state={})
        for step in ckpt.steps(2):
            if step == 2:
                yielded = (each for each in "a")
                monkeypatch.setattr(sys, "_current_frames", lambda at=yielded: {threading.get_ident(): at.gi_frame})
                assert not ckpt._job.watchdog._has_left_loop()
                monkeypatch.undo()
