"""Runs each section in processes of its own, then prints the tables."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.measure import Results

_BIN = Path(sys.executable).parent
_ALONE = [sys.executable]


def _torchrun(ranks: int) -> list[str]:
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [str(_BIN / "torchrun"), *loopback, f"--nproc-per-node={ranks}"]


def _mpiexec(ranks: int) -> list[str]:
    return [str(_BIN / "mpiexec"), "-n", str(ranks), sys.executable]


# Each launch: the launcher, the module, and its arguments after the folder and the rounds.
_SECTIONS = {
    "large": [(_ALONE, "single", ["large"])],
    "small": [(_ALONE, "single", ["5,000 small"]), (_ALONE, "single", ["20,000 small"])],
    "cached": [(_ALONE, "cached", [])],
    "objects": [(_ALONE, "objects", [])],
    "training": [(_ALONE, "training", ["cpu"])],
    "solver": [(_mpiexec(2), "solver", [])],
    "fsdp": [(_torchrun(2), "fsdp", []), (_torchrun(3), "fsdp", [])],
    "redundancy": [
        (_mpiexec(2), "redundancy", ["partner:2"]),
        (_mpiexec(3), "redundancy", ["xor:3"]),
        (_mpiexec(8), "redundancy", ["partner:2", "xor:4", "partner:2+xor:4", "rs:5+3"]),
    ],
    "table": [(_mpiexec(4), "table", []), (_mpiexec(3), "table", [])],
    "planning": [(_ALONE, "planning", [])],
    "journal": [(_ALONE, "journal", [])],
    "deltas": [(_ALONE, "deltas", [])],
    "streams": [(_ALONE, "streams", [])],
    "steps": [(_ALONE, "steps", ["alone"]), (_torchrun(2), "steps", ["gloo"]), (_mpiexec(2), "steps", ["MPI"])],
    "gpu": [(_ALONE, "single", ["large", "cuda"]), (_ALONE, "training", ["cuda"])],
}


def _measure(results: Results, section: str, place: str, rounds: int) -> None:
    print(f"measuring {section}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=place) as folder:
        for launcher, module, extra in _SECTIONS[section]:
            command = [*launcher, "-m", f"benchmarks.{module}", folder, str(rounds), *extra]
            threads = {} if launcher is _ALONE else {"OMP_NUM_THREADS": "1"}
            output = subprocess.check_output(
                command,
                text=True,
                env={
                    "PYTHONWARNINGS": "ignore:Detected an existing checkpoint",
                    "GLOO_SOCKET_IFNAME": "lo",
                    **threads,
                    **os.environ,
                },
            )
            results.samples.update(json.loads(output.rpartition("RESULTS ")[2].partition("\n")[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description="Relume against its peers and the machine's limits.")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(_SECTIONS)}; by default all but gpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default="/dev/shm", help="where to save, with 10 GB free; by default in RAM")
    parser.add_argument("--chart", type=Path, help="draw the chart to this file; needs large and training")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(_SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    results = Results()
    try:
        for section in arguments.sections or [name for name in _SECTIONS if name != "gpu"]:
            _measure(results, section, arguments.folder, arguments.rounds)
    finally:
        print(report.tables(results))
    if arguments.chart:
        report.chart(results, arguments.chart)


if __name__ == "__main__":
    main()
