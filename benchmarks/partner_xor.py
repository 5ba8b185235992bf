"""One C program, linked with Relume and with partner-xor in turn: python -m benchmarks.partner_xor --peer PREFIX"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.shim import build, install, run, spread

_RANKS, _LOST_RANK = 6, 1
_CHECKPOINTS, _FIRST = 10, 3
_CONFIG = "partner_group_size = 2\nxor_group_size = 3\ncp_history = 2\nconsider_ranks_per_node = 0\ncp_path = {}\n"
_LATER, _EARLY = "a later checkpoint, ms", "the first three, ms"
_INTACT, _LOST = "a recovery with all disks intact, ms", "a recovery with one disk lost, ms"
_TARGETS = {
    24: {_LATER: 0.6, _EARLY: 1.0, _INTACT: 1.0, _LOST: 1.5},
    1: {_LATER: 1.5, _EARLY: 1.5, _INTACT: 4, _LOST: 4},
}
"""By a rank's MiB: the most that Relume's time over partner-xor's may be."""
_ONE_MACHINE = {
    "OMPI_MCA_btl": "self,sm",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "UCX_TLS": "self,sm",
}
"""The ranks talk through shared memory, and there may be more of them than cores."""


def _round(mpiexec: Path, program: Path, folder: Path, size_bytes: int) -> dict[str, float]:
    """Three launches: one that saves, one that recovers, and one that recovers after a rank has lost its folder."""

    def launch(version: int, checkpoints: int) -> dict[str, list[float]]:
        times = defaultdict(list)
        for line in run(mpiexec, "-n", _RANKS, program, folder, size_bytes, version, checkpoints).splitlines():
            if line.startswith("TIME "):
                times[line.split()[1]].append(float(line.split()[2]))
        return times

    disks = [folder / str(rank) for rank in range(_RANKS)]
    for disk in disks:
        disk.mkdir()
        disk.with_suffix(".ini").write_text(_CONFIG.format(disk))
    saving = launch(0, _CHECKPOINTS)
    sizes = [each.stat().st_size for disk in disks for each in disk.rglob("*") if each.is_file()]
    intact = launch(_CHECKPOINTS, 0)
    shutil.rmtree(disks[_LOST_RANK])
    disks[_LOST_RANK].mkdir()
    lost = launch(_CHECKPOINTS, 0)
    return {
        _LATER: statistics.median(saving["checkpoint"][_FIRST:]),
        _EARLY: sum(saving["checkpoint"][:_FIRST]),
        _INTACT: intact["recover"][0],
        _LOST: lost["recover"][0],
        "COMB_Finalize after that, ms": lost["finalize"][0],
        "COMB_Init, ms": intact["init"][0],
        "files left": len(sizes),
        "their size, MiB": sum(sizes) / (1 << 20),
    }


def _report(mib: int, ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> None:
    print(f"{_RANKS} ranks of {mib} MiB, partner:2+xor:3; the median and range of {len(ours)} rounds")
    print(f"  {'':<38}{'Relume':<30}{'partner-xor':<30}{'Relume over partner-xor':<26}Target")
    for name in ours[0]:
        mine, other = ([each[name] for each in rounds] for rounds in (ours, theirs))
        line = f"  {name:<38}{spread(mine):<30}{spread(other):<30}"
        if target := _TARGETS[mib].get(name):
            ratios = [one / two for one, two in zip(mine, other, strict=True)]
            line += f"{spread(ratios):<26}{target}, {'met' if statistics.median(ratios) <= target else 'missed'}"
        print(line.rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="where partner-xor is installed, built with the same MPI")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mib", type=int, nargs="+", choices=_TARGETS, default=[*_TARGETS], help="for each rank")
    parser.add_argument("--folder", default="/dev/shm", help="where to save, with 2 GB free; by default in RAM")
    parser.add_argument("--mpi", type=Path, default=Path(sys.executable).parent, help="the folder of mpicc and mpiexec")
    options = parser.parse_args()
    if options.peer is None:
        print("skipped: --peer must give the folder that partner-xor is installed in")
        return
    if lacking := [each for each in ("include/combined.h", "lib/libcombined.so") if not (options.peer / each).exists()]:
        parser.error(f"{options.peer} has no {lacking[0]}. Give the prefix that partner-xor was installed with.")
    for name, value in _ONE_MACHINE.items():
        os.environ.setdefault(name, value)
    with tempfile.TemporaryDirectory() as scratch:
        mpicc, source, ours = options.mpi / "mpicc", Path(__file__).with_suffix(".c"), Path(scratch)
        install(mpicc, ours)
        prefixes = {ours / "with-relume": ours, ours / "with-partner-xor": options.peer.resolve()}
        for program, prefix in prefixes.items():
            build(mpicc, source, prefix, program)
        for mib in options.mib:
            rounds: dict[Path, list[dict[str, float]]] = {program: [] for program in prefixes}
            for number in range(options.rounds):
                for program in sorted(rounds, reverse=bool(number % 2)):
                    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                        rounds[program].append(_round(options.mpi / "mpiexec", program, Path(folder), mib << 20))
            _report(mib, *rounds.values())


if __name__ == "__main__":
    main()
