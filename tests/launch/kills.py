"""A soak of SIGKILLs under real launchers, with disks erased in between.

    python -m tests.launch.kills --kills 300 --seed 1

A series is one run that is killed many times and then left to end. Every resume, and the end, must have the
bits of an uninterrupted run at that step; no acknowledged commit may be lost; nothing may hang; and the disks
must stay within a bound. The seed fixes the choices, but not where the scheduler has the ranks at a kill.
"""

import argparse
import itertools
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tests.launch import jobs
from tests.launch.programs.state import State
from tests.launch.programs.victim import ITEMS


class Layout(NamedTuple):
    scheme: str
    size: int
    survives: int
    cost: float


LAYOUTS = [
    Layout("xor:3", 3, 1, 1.5),
    Layout("rs:2+2", 4, 2, 2),
    Layout("partner:2", 2, 1, 2),
    Layout("partner:2+xor:3", 6, 3, 3),
    Layout("xor:3", 4, 1, 1.5),  # a count that does not divide
    Layout("partner:3", 3, 2, 3),
    Layout("none", 2, 0, 1),
]
TORCHRUN_LAYOUTS = [LAYOUTS[2], LAYOUTS[0]]
SERIES_KILLS = {"mpiexec": 15, "torchrun": 6}

# Each phase lies between two of the job's reports.
PHASES = {"restore": ("resuming", "restored"), "rebuild": ("restored", "protected"), "save": ("protected", "committed")}


class Series:
    def __init__(self, chance, folder, launcher, layout, counts):
        self.chance, self.folder, self.launcher, self.layout, self.counts = chance, folder, launcher, layout, counts
        self.options = {"redundancy": layout.scheme, "keep": chance.choice([1, 2]), "background": chance.random() < 0.6}
        self.options["staging"] = chance.choice([None, None, ITEMS]) if self.options["background"] else None
        self.jobs = 0
        self.certain_step = 0
        """The newest step that a job has called committed, or has resumed from."""
        self.unprotected = set()
        """The nodes erased since a job last renewed the redundancy."""
        self.took_s = dict.fromkeys(PHASES, 0.03)

    def _start(self, steps_to_go):
        self.jobs, shift = self.jobs + 1, self.chance.randrange(self.layout.size)
        arguments = self.folder, self.options, shift, steps_to_go
        return jobs.Job(jobs.command(self.launcher, self.layout.size, "victim.run", *arguments))

    def kill(self):
        chance, size = self.chance, self.layout.size
        phase = chance.choices(list(PHASES), [3, 3, 4])[0] if self.certain_step else "save"
        whom = chance.choice(["one rank", "all ranks"])
        with self._start(10**9) as job:
            job.expect(PHASES[phase][0])
            if phase == "save" and chance.random() < 0.6:
                job.expect("committed")
            time.sleep(chance.uniform(0, self.took_s[phase] * (2 if phase == "save" else 1)))
            job.await_ranks(size)
            jobs.send(
                signal.SIGKILL, job.ranks.values() if whom == "all ranks" else [job.ranks[chance.randrange(size)]]
            )
            assert job.finish() != 0, job.output
        reached = self._check(job)
        landed = next(name for name in reversed(PHASES) if PHASES[name][0] in reached)
        self.counts.update(["kills", f"kills under {self.launcher}", f"kills of {whom}", f"kills in a {landed}"])
        self._check_disks(checkpoints=2 * self.options["keep"] + 2)
        self._maybe_erase()

    def end(self):
        with self._start(3) as job:
            assert job.finish() == 0, job.output
        assert len(job.said("done")) == self.layout.size, job.output
        self._check(job)
        self._check_disks(checkpoints=self.options["keep"])
        self.counts["series that ended bit-identical"] += 1

    def _check(self, job):
        """Returns when the job first made each kind of report."""
        resumed = job.said("resumed")
        assert len({each["step"] for each in resumed}) <= 1, job.output
        for each in resumed + job.said("done"):
            assert each["step"] >= self.certain_step, f"step {self.certain_step} was lost:\n{job.output}"
            uninterrupted = State(each["rank"], self.layout.size, ITEMS).at(each["step"])
            assert each["digest"] == uninterrupted.digest(), f"wrong bits:\n{job.output}"
        # In what Relume says, and not in the source lines of a survivor's traceback.
        assert not re.search(r"(relume: |CheckpointWarning: |relume\.errors\.).*damaged", job.output), job.output
        if job.said("protected"):
            self.unprotected.clear()
        if resumed:
            self.counts["resumes checked"] += 1
        self.certain_step = max([self.certain_step, *(each["step"] for each in resumed + job.said("committed"))])
        reached = {each["kind"]: each["at_s"] for each in reversed(job.reports) if "at_s" in each}
        for phase, (first, last) in PHASES.items():
            if first in reached and last in reached:
                self.took_s[phase] = max(reached[last] - reached[first], 0.001)
        return reached

    def _check_disks(self, checkpoints):
        size, files = self.layout.size, [path for path in self.folder.rglob("*") if path.is_file()]
        journal = [path for path in files if path.parent.name == "journal"]
        assert len(journal) <= size * (self.jobs + size), sorted(journal)  # a page a job, and a file a rank
        largest = State(size - 1, size, ITEMS)
        checkpoint_bytes = self.layout.cost * size * (largest.own.nbytes + largest.rows.nbytes + 16_000)
        assert sum(path.stat().st_size for path in files) <= checkpoints * checkpoint_bytes + 100_000, sorted(files)
        assert len(files) - len(journal) <= size * (8 * checkpoints + 10), sorted(files)

    def _maybe_erase(self):
        for _ in range(self.layout.survives):
            node = self.chance.randrange(self.layout.size)
            disk = self.folder / f"node{node}"
            if self.chance.random() < 0.7 and len(self.unprotected | {node}) <= self.layout.survives and disk.exists():
                shutil.rmtree(disk)
                self.unprotected.add(node)
                self.counts["disks erased"] += 1


def run_series(folder, seed, launcher, layout, kills, counts):
    series = Series(random.Random(seed), folder, launcher, layout, counts)
    for _ in range(kills):
        series.kill()
    series.end()


def soak(folder, kills, seed, torchrun_share):
    counts = Counter()
    under_torchrun = round(kills * torchrun_share)
    plans = [("torchrun", under_torchrun, TORCHRUN_LAYOUTS), ("mpiexec", kills - under_torchrun, LAYOUTS)]
    for launcher, total, layouts in plans:
        for done, layout in zip(range(0, total, SERIES_KILLS[launcher]), itertools.cycle(layouts)):
            name, count = f"{seed}-{launcher}-{done}", min(SERIES_KILLS[launcher], total - done)
            print(f"series {name}: {count} kills of {layout.size} ranks with {layout.scheme}", flush=True)
            run_series(folder / name, name, launcher, layout, count, counts)
            shutil.rmtree(folder / name)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--torchrun-share", type=float, default=0.04, help="each costs as much as six under mpiexec")
    options = parser.parse_args()
    if options.kills < 1 or not 0 <= options.torchrun_share <= 1:
        parser.error("--kills must be at least 1, and --torchrun-share from 0 to 1")
    folder, start_s = Path(tempfile.mkdtemp(prefix="relume-kills-")), time.monotonic()
    print(f"a failing series stays in {folder}")
    counts = soak(folder, options.kills, options.seed, options.torchrun_share)
    folder.rmdir()
    for name, count in sorted(counts.items()):
        print(f"{count:6} {name}")
    print(f"no wrong restore, lost commit, hang or disk past its bound, in {time.monotonic() - start_s:.0f} s")


if __name__ == "__main__":
    main()
