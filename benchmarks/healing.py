"""What `watchdog=` and `guard=` cost a healthy run, and whether real loss curves set the guard off.

python -m benchmarks.healing cost      (also under mpiexec)
python -m benchmarks.healing curves
"""

import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import relume

EXAMPLES = Path(__file__).parents[1] / "examples"
STEP_S, STEPS = 0.05, 100


def cost():
    """The time between two steps, and the processor time that all threads have used in the whole loop."""
    from mpi4py import MPI

    logging.getLogger("relume").disabled = True
    figures = {"off": [], "on": []}
    for name, options in [("off", {}), ("on", {"watchdog": "5min", "guard": "loss"})] * 3:
        with tempfile.TemporaryDirectory() as folder, relume.Checkpointer(folder, **options) as ckpt:
            ckpt.track(state={})
            for step in ckpt.steps(STEPS + 11):
                if step == 10:
                    start_s, start_cpu_s, asleep_s = time.perf_counter(), time.process_time(), 0.0
                elif step == STEPS + 10:
                    figures[name].append((time.perf_counter() - start_s - asleep_s, time.process_time() - start_cpu_s))
                before_s = time.perf_counter()
                time.sleep(STEP_S)
                asleep_s = (asleep_s if step >= 10 else 0) + time.perf_counter() - before_s
                ckpt.report(loss=1 + step % 7 / 10)
    for at, what in enumerate(("between steps", "of processor time") if MPI.COMM_WORLD.rank == 0 else ()):
        off_s, on_s = (median(each[at] for each in figures[name]) / STEPS for name in figures)
        print(
            f"{off_s * 1e6:.0f} µs {what} without them, and {on_s * 1e6:.0f} µs with: "
            f"{(on_s - off_s) / STEP_S:.2%} of a step"
        )


def curves(steps=3000):
    """Trains the language model under the guard, down to one passage a step, which is the noisiest."""
    alarms = 0
    for seed, batch_size, accumulate in ((1, 4, 2), (2, 4, 1), (3, 1, 1), (4, 1, 1)):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, EXAMPLES / "language_model/train.py", folder, "--guard", "--every=500"]
            command += [
                f"--steps={steps}",
                f"--seed={seed}",
                f"--batch-size={batch_size}",
                f"--accumulate={accumulate}",
            ]
            output = subprocess.check_output(
                command, stderr=subprocess.STDOUT, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
            )
        losses = [float(each) for each in re.findall(r"^step .* loss (\S+)$", output, re.M)]
        alarms += output.count("relume: guard:")
        print(
            f"seed {seed}: {len(losses)} steps, loss from {losses[0]:.2f} to {losses[-1]:.2f}; {alarms} alarms so far"
        )
    sys.exit(bool(alarms))


if __name__ == "__main__":
    {"cost": cost, "curves": curves}[sys.argv[1]]()
