"""A checkpoint from C against one from Python, and what libcombined.so costs at the start: python -m benchmarks.shim"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

_BIN = Path(sys.executable).parent
_CASES = {"128 MiB": (128 << 20, 15), "1 KiB": (1 << 10, 100)}
"""A rank's bytes, and the checkpoints of one launch."""
_WARM_UP = 3  # by then, checkpoints are being rotated

_PYTHON = """
import sys
import numpy as np
from mpi4py import MPI
from relume import comb

world, data = MPI.COMM_WORLD, np.frombuffer(bytearray(int(sys.argv[2])), np.uint8)
assert not comb.COMB_Init(world, sys.argv[1]) and not comb.COMB_Protect(data)
for number in range(int(sys.argv[3])):
    data[:] = (2 * number + world.rank) % 256
    world.Barrier()
    start = MPI.Wtime()
    assert not comb.COMB_Checkpoint()
    if world.rank == 0:
        print("checkpoint, ms:", 1000 * (MPI.Wtime() - start))
assert not comb.COMB_Finalize(True)
"""


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def install(mpicc: Path, prefix: Path) -> None:
    run(sys.executable, "-m", "relume", "comb-install", "--prefix", prefix, "--mpicc", mpicc, "--mpifort", "none")


def build(mpicc: Path, source: Path, prefix: Path, program: Path) -> None:
    """Link a C program with the libcombined.so under `prefix`."""
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lcombined"
    run(mpicc, "-O2", source, "-o", program, *flags)


def _launch(*command: object) -> dict[str, float]:
    """The median of each figure that the program prints."""
    samples = defaultdict(list)
    for line in run(*command).splitlines():
        name, _, value = line.rpartition(": ")
        samples[name].append(float(value))
    del samples["checkpoint, ms"][:_WARM_UP]
    return {name: statistics.median(values) for name, values in samples.items()}


def spread(values: list[float]) -> str:
    figures = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*(f"{each:.0f}" if each >= 100 else f"{each:.3g}" for each in figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--folder", default="/dev/shm", help="where to save, with 2 GB free; by default in RAM")
    parser.add_argument("--mpi", type=Path, default=_BIN, help="the folder of mpicc and mpiexec")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as prefix, tempfile.TemporaryDirectory(dir=options.folder) as folder:
        mpicc, config = options.mpi / "mpicc", Path(prefix, "config.ini")
        install(mpicc, Path(prefix))
        build(mpicc, Path(__file__).with_suffix(".c"), Path(prefix), Path(prefix, "shim"))
        config.write_text(f"cp_path = {folder}\nredundancy = partner:2\nconsider_ranks_per_node = 0\n")
        # mpi4py asks for MPI_THREAD_MULTIPLE, and the level changes how fast MPI itself is.
        python = sys.executable, "-c", _PYTHON
        peers = {"Python": python, "Python with plain MPI_Init": ("env", "MPI4PY_RC_THREADS=0", *python)}
        programs = {"C": [f"{prefix}/shim"], **peers}
        for label, arguments in _CASES.items():
            figures = defaultdict(list)
            for number in range(options.rounds):
                for language in sorted(programs, reverse=bool(number % 2)):
                    command = options.mpi / "mpiexec", "-n", 2, *programs[language], config, *arguments
                    for name, value in _launch(*command).items():
                        figures[f"{language}: {name}"].append(value)
                for peer in peers:
                    ratio = figures["C: checkpoint, ms"][-1] / figures[f"{peer}: checkpoint, ms"][-1]
                    figures[f"checkpoint, C over {peer}"].append(ratio)
            print(f"2 ranks of {label}, partner:2; the median and range of {options.rounds} launches")
            for name, values in figures.items():
                print(f"  {name:<48}{spread(values)}")


if __name__ == "__main__":
    main()
