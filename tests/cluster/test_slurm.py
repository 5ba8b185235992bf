"""examples/slurm/requeue.sh and the deadline, under a real Slurm with three nodes."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import relume
from tests.cluster.machine import private_machine
from tests.cluster.recipes import furnish, recipe
from tests.launch import jobs
from tests.launch.programs.long import STEPS
from tests.launch.programs.state import State
from tests.support import processes

CONFIGURATION = """
ClusterName=tests
SlurmctldHost=head(127.0.0.1)
SlurmUser=root
# A requeued job waits for its old credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=pmi2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true
NodeName=n[1-3] NodeHostname=head NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=16
PartitionName=all Nodes=ALL Default=YES State=UP
"""
MPI = recipe(r"sbatch .* python simulate\.py")
TORCH = recipe(r"sbatch .* torchrun .*train\.py")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    with private_machine(folder, "slurmctld-wlm", "munged") as machine:
        machine.environment = {"SLURM_CONF": folder / "slurm.conf", "SLURM_WAIT": 5, **jobs.ENVIRONMENT}
        machine.run("mkdir state n1 n2 n3; mungekey --keyfile=munge.key")
        machine.serve(
            f"munged --foreground --force --socket={folder}/munge.socket --key-file={folder}/munge.key "
            f"--pid-file={folder}/munge.pid --seed-file={folder}/munge.seed"
        )
        machine.wait_until("test -S munge.socket")
        machine.serve("slurmctld-wlm -D -c")
        for node in ("n1", "n2", "n3"):
            machine.serve(f"slurmd-wlm -D -N {node} -d /usr/sbin/slurmstepd-wlm")
        machine.wait_until("test $(sinfo --noheader --states=idle --format=%D) = 3")
        yield machine


@contextmanager
def submitted(slurm, folder, command, **environment):
    """A job that follows the output of a batch job, whose number is in `.number`."""
    number = slurm.run(command, folder, **environment).split()[-1]
    with slurm.job(f"tail -n +1 -F slurm-{number}.out", folder) as job:
        job.number = number
        try:
            yield job
        finally:
            slurm.run(f"scancel {number}", check=False)


def assert_over(slurm, job, restarts):
    slurm.wait_until(f"! squeue --noheader --format=%A | grep -x {job.number}")
    assert f"Restarts={restarts} " in slurm.run(f"scontrol show job {job.number}")


def through_everything(slurm, folder, command):
    """The ranks' last states."""
    folder.mkdir()
    with submitted(slurm, furnish(folder), command) as job:
        job.expect("running", 3)
        slurm.run(f"scontrol update job {job.number} TimeLimit=5")  # so that Slurm's warning is due
        (line,) = job.expect("line", text="leaving because of a signal")
        slurm.run(f"scontrol update job {job.number} TimeLimit=60")
        job.expect("line", text="requeue.sh: the job has saved")
        ranks = job.expect("running", 3)
        assert {each["resumed"] for each in ranks} == {int(re.search(r"step (\d+)", line["text"])[1])}

        slurm.run(f"kill -KILL {ranks[0]['pid']}")
        job.expect("line", text="requeue.sh: failure 1")
        shutil.rmtree(folder / "disks" / ranks[0]["node"])
        (folder / "hurry").touch()
        assert re.search("source: .*(peer|parity)", job.expect("line", text="resumed step")[0]["text"])
        job.expect("line", text="requeue.sh: the command has finished")
        assert_over(slurm, job, restarts=2)
    return [each["digest"] for each in job.said("done")]


def past_its_limit(slurm, folder):
    """A job that does not heed the warning is requeued too."""
    with submitted(slurm, folder, "sbatch --time=1 requeue.sh sleep 600") as job:
        job.expect("line", text="requeue.sh: failure 1")
        slurm.wait_until(f"scontrol show job {job.number} | grep 'Restarts=1 '")


def test_jobs_go_through_a_time_limit_a_killed_rank_and_an_erased_disk(slurm, tmp_path):
    (furnish(tmp_path) / "hurry").touch()
    with ThreadPoolExecutor() as pool:  # side by side, as they mostly wait for Slurm
        simulation = pool.submit(through_everything, slurm, tmp_path / "mpi", MPI)
        training = pool.submit(through_everything, slurm, tmp_path / "torch", TORCH)
        past_its_limit(slurm, tmp_path)
        assert simulation.result() == [State(rank, 3).at(STEPS).digest() for rank in range(3)]
        trained = training.result()
    uninterrupted = jobs.run([*processes.torchrun(3), "train.py"], tmp_path).said("done")
    assert trained == [each["digest"] for each in uninterrupted] and len(trained) == 3


@pytest.mark.parametrize(("state", "is_requeued"), [("COMPLETING TimeLimit", True), ("COMPLETING None", False)])
def test_sigterm_may_reach_the_script_after_its_tasks_have_ended(tmp_path, state, is_requeued):
    """Slurm signals each step in turn, and more than once. These stand-ins get it at the worst moment."""
    late = "kill -TERM $$"
    for name, body in {"srun": "exit 143", "squeue": f"{late}; echo {state}", "scontrol": f"{late}; touch $1"}.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = ["bash", "-c", f"cd {furnish(tmp_path)}; PATH=$PWD:$PATH bash requeue.sh job"]
    assert processes.run(command, check=False, SLURM_JOB_ID=1)[0] == 143
    assert (tmp_path / "requeue").exists() == is_requeued


def test_a_rank_that_raises_ends_the_job_which_is_requeued_only_so_often(slurm, tmp_path):
    with submitted(slurm, furnish(tmp_path), MPI, RETRIES=1) as job:
        for verdict in ("failure 1", "not requeued after 2 failures"):
            (tmp_path / "raise").touch()
            job.expect("line", text=f"requeue.sh: {verdict}")
        assert_over(slurm, job, restarts=1)
    assert job.output.count("ZeroDivisionError: a bug on one rank") == 2


@pytest.mark.parametrize("command", [MPI, TORCH], ids=["ranks", "torchrun"])
def test_any_stop_file_ends_the_job(slurm, tmp_path, command):
    (furnish(tmp_path, stop_file="enough") / "enough").touch()
    with submitted(slurm, tmp_path, command) as job:
        job.expect("line", text="requeue.sh: not requeued, because of the stop file")
        assert_over(slurm, job, restarts=0)
    assert relume.open(tmp_path / "disks" / "{node}").step == 1


def test_a_cancelled_job_saves_and_stays_away(slurm, tmp_path):
    with submitted(slurm, furnish(tmp_path), MPI) as job:
        job.expect("running", 3)
        slurm.run(f"scancel {job.number}")
        job.expect("line", text="requeue.sh: cancelled")
        assert_over(slurm, job, restarts=0)
    assert relume.open(tmp_path / "disks" / "{node}").step > 40


def test_a_warning_before_the_loop_does_no_harm_and_a_launcher_can_hide_nothing(slurm, tmp_path):
    (tmp_path / "late.py").write_text(
        "import os, time, relume\nprint('starting')\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
        "ckpt = relume.Checkpointer('run'); ckpt.track(x={}); ckpt.resume()\n"
        "for step in ckpt.steps(10**9):\n    time.sleep(0.05)\n    if step == 1: print('looping')\n"
    )
    with submitted(slurm, furnish(tmp_path), "sbatch requeue.sh accelerate launch late.py") as job:
        job.expect("line", text="starting")
        slurm.run(f"scancel --signal=USR1 {job.number}; touch {tmp_path}/go")
        job.expect("line", text="looping")
        slurm.run(f"scancel --batch --signal=USR1 {job.number}")
        job.expect("line", text="requeue.sh: the job has saved")
    assert relume.open(tmp_path / "run").step >= 1


def test_the_deadline_is_the_allocations_even_when_that_is_extended(slurm, tmp_path):
    # The job's clocks gain a minute in each step.
    (tmp_path / "hasty.py").write_text(
        "import os, time, relume\nfrom relume._engine.runtime import Runtime\nstep = 0\n"
        "Runtime.now = Runtime.monotonic = lambda self: time.time() + 60 * step\n"
        "ckpt = relume.Checkpointer('run'); ckpt.track(x={})\n"
        "for step in ckpt.steps(1000):\n"
        "    if step == 10: os.system('scontrol update job $SLURM_JOB_ID TimeLimit=100')\n"
    )
    assert "leaving because of the deadline" in slurm.run("srun --time=30 python hasty.py", tmp_path, check=False)
    assert 94 <= relume.open(tmp_path / "run").step < 100
