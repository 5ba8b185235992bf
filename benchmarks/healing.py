"""What `watchdog=` and `guard=` cost a healthy run.

python -m benchmarks.healing      (also under mpiexec)
"""

import logging
import tempfile
import time
from statistics import median

import relume

STEP_S, STEPS = 0.05, 100


def main():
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


if __name__ == "__main__":
    main()
