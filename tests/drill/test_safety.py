"""What a drill must leave alone, and what it must not leave behind. `survivors` checks the latter for every test."""

import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from relume._drill.launch import why_unsupported
from tests.drill.drilling import SOUND, assert_exact, drill, script
from tests.support.processes import ROOT, kill_tree, run, start

slow = pytest.mark.slow

DAEMON = """
    import subprocess
    # Orphaned, in a session of its own, and deaf to SIGTERM.
    subprocess.run(["sh", "-c", "trap '' TERM; sleep 600 &"], start_new_session=True)
"""


def files():
    found = sorted(Path().rglob("*"))
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in found}


@slow
def test_real_checkpoints_archive_and_stop_file_are_untouched():
    words = script(
        SOUND.replace("1000", "int(sys.argv[1])") % '"../work/run", every=1, archive="old", stop_file="STOP"'
    )
    run([*words, 5])
    Path("STOP").touch()
    before = files()
    report = drill([*words, 100])
    assert_exact(report)
    assert report["resumed_from"] == [3, 6]
    assert files() == before


@slow
def test_nothing_after_the_loop_runs():
    assert_exact(drill(script(SOUND.replace("1000", "3") % '"run"', "open('result', 'w')\n")))
    assert os.listdir() == ["train.py"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ([sys.executable, "-u", "-I", "train.py"], "with -I"),
        (["env", "PYTHONPATH=src", sys.executable, "train.py"], "replaces PYTHONPATH"),
        (["sh", "job.sh"], "job.sh replaces PYTHONPATH"),
        (["train.py"], "put python before it"),
    ],
)
def test_a_command_that_cannot_be_drilled_is_not_started(words, says):
    script("open('started', 'w')\n")
    Path("job.sh").write_text("export PYTHONPATH=src\npython train.py\n")
    report = drill(words)
    assert (report["verdict"], report["exit_code"], report["launches"]) == ("not drilled", 2, 0)
    assert says in report["summary"]
    assert not os.path.exists("started")


def test_a_wrapper_may_extend_the_path():
    Path("job.sh").write_text('# PYTHONPATH=a\nexport PYTHONPATH="$(pwd -P):${PYTHONPATH}"\npython -u train.py -E\n')
    assert why_unsupported(["sh", "job.sh"]) is None


@pytest.mark.parametrize(("option", "value"), [("--timeout", "soon"), ("--scratch", "missing")])
def test_a_bad_option_is_named(option, value):
    report = drill([sys.executable, "-c", "pass"], option, value)
    assert (report["exit_code"], report["launches"]) == (2, 0)
    assert option in report["summary"]


@slow
def test_a_wrapper_that_drops_the_probe_reaches_no_checkpoint():
    script(SOUND % '"run"')
    words = script("os.environ['PYTHONPATH'] = ''; os.system(f'{sys.executable} train.py')", name="job.py")
    before = files()
    report = drill(words)
    assert report["verdict"] == "not drilled"
    assert "PYTHONPATH=more:$PYTHONPATH" in report["summary"]
    assert files() == before


@slow
def test_save_checkpoint_is_refused_before_it_writes():
    words = script("""
        import torch
        from relume.torch import save_checkpoint
        save_checkpoint("run", torch.nn.Linear(1, 1), None, None, 1, 0, 0.5)
    """)
    report = drill(words)
    assert (report["verdict"], report["exit_code"]) == ("not drilled", 2)
    assert "relume.torch.save_checkpoint" in report["summary"]
    assert os.listdir() == ["train.py"]


@slow
def test_a_script_that_fails_shows_its_error_and_keeps_its_output(tmp_path):
    report = drill(script(DAEMON, "print('loading'); 1 / 0\n"), "--keep", "--scratch", tmp_path)
    assert (report["verdict"], report["summary"]) == ("not drilled", "the script exited with code 1.")
    assert report["output"][-1] == "ZeroDivisionError: division by zero"
    assert Path(report["scratch"], "launch-1/output.txt").read_text().startswith("loading")


@slow
def test_a_script_with_no_steps_is_not_exact():
    report = drill([sys.executable, "-c", "pass"])
    assert (report["verdict"], report["exit_code"]) == ("not drilled", 2)
    assert "ended 0 steps" in report["summary"]


@slow
def test_a_hung_script_is_ended_and_a_bystander_is_not(survivors):
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            report = drill(["sh", "-c", "trap '' TERM; sleep 600 & sleep 600"], "--timeout", 0.5)
            assert [each.pid for each in survivors()] == [bystander.pid]
        finally:
            bystander.kill()
    assert (report["verdict"], report["exit_code"]) == ("not drilled", 2)
    assert "ended no step for 0.5 s" in report["summary"]


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="this Python has no pidfd_open")
def test_an_interrupted_drill_leaves_no_process(number, survivors, tmp_path):
    os.mkfifo("ready")
    words = script(DAEMON, "open('ready', 'w').close(); time.sleep(600)\n")
    # A test run that was put in the background passes on an ignored SIGINT.
    main = "import signal; signal.signal(2, signal.default_int_handler); from tests.drill.drilling import app; app()"
    process = start([sys.executable, "-c", main, "--", *words], PYTHONPATH=ROOT)
    try:
        Path("ready").read_text()
        assert len(survivors()) >= 3  # the drill, its keeper and the script; the orphan may still be starting
        keeper = os.pidfd_open(psutil.Process(process.pid).children()[0].pid)
        process.send_signal(number)
        process.communicate()
    finally:
        kill_tree(process)
    if number == signal.SIGKILL:
        select.select([keeper], [], [])
        shutil.rmtree(tmp_path / "tmp")
    else:
        assert process.returncode == 130
    os.close(keeper)
    assert survivors() == []
