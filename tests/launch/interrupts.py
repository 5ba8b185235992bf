"""A soak of real SIGINTs, single and double, on real jobs.

    python -m tests.launch.interrupts --jobs 200 --seed 1

Every checkpoint that a job leaves must hold its own step's values, the tag must stay readable, the run must
resume, and nothing may hang. After a single SIGINT, every save that had returned must be committed, and a lone
process must still save and close. The seed fixes the choices, but not where the scheduler has the job.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import relume
from tests.launch import jobs
from tests.launch.programs.interrupted import SIZES
from tests.support.counting import checked_steps, run_steps


def interrupt_one(folder, seed):
    """Run one job and judge what it leaves. Returns the kinds that it counts as."""
    chance = random.Random(seed)
    size, presses = chance.choice([1, 1, 1, 2]), chance.choice([1, 2])
    reaction = chance.choice(["saves", "saves", "closes", "lets it go"])
    options = {"background": chance.random() < 0.7, "keep": chance.choice([1, 2, None])}
    if chance.random() < 0.4:
        options["archive"] = str(folder / "far")
    program = "interrupted.run", folder, options, reaction
    command = (
        jobs.command("mpiexec", size, *program) if size > 1 else [sys.executable, *jobs.module_arguments(*program)]
    )
    with jobs.Job(command) as job:
        job.expect("ready", size)
        for delay_s in [chance.uniform(0, 0.25), chance.expovariate(150)][:presses]:
            time.sleep(delay_s)
            jobs.send(signal.SIGINT, job.ranks.values())
        job.finish()
    story = f"{seed}: {size} ranks, {presses} SIGINT, {options}, the script {reaction}\n{job.output[-4000:]}"
    with warnings.catch_warnings():
        warnings.simplefilter("error", relume.CheckpointWarning)
        steps = checked_steps(folder / "run/{node}")
        archived = checked_steps(folder / "far")
        assert relume.open(folder / "run/{node}", tag="kept")["plain"], story
    closed = job.said("closed")
    if presses == 1:
        assert steps[-1] >= max((each["step"] for each in job.said("returned")), default=1), story
        assert closed or size > 1 or reaction == "lets it go", story
    if len(closed) == size:
        assert reaction != "saves" or steps[-1] == closed[0]["step"], story
        assert "archive" not in options or archived[-1] == steps[-1], story
    if size == 1:
        assert run_steps(folder / "run/node0", [], **SIZES) == steps[-1], story
    kinds = [f"with {presses} SIGINT", f"on {size} ranks", f"whose script {reaction}"]
    return kinds + ["that closed"] * bool(closed) + ["interrupted inside a call"] * ("Ctrl-C again" in job.output)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder, start_s, counts = Path(tempfile.mkdtemp(prefix="relume-interrupts-")), time.monotonic(), Counter()
    print(f"a failing job stays in {folder}")
    for number in range(options.jobs):
        counts.update(interrupt_one(folder / str(number), f"{options.seed}-{number}"))
        shutil.rmtree(folder / str(number))
    folder.rmdir()
    for name, count in sorted(counts.items()):
        print(f"{count:6} jobs {name}")
    print(f"no wrong checkpoint, lost save or hang in {options.jobs} jobs, in {time.monotonic() - start_s:.0f} s")


if __name__ == "__main__":
    main()
