"""In a RAM folder, saves write over the files of rotated checkpoints, and over no file that anyone can still read."""

import mmap
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import relume
from relume._storage.pages import is_in_ram
from tests.support import processes
from tests.support.command import relume_
from tests.support.ranks import run_ranks
from tests.support.runs import steps_in

pytestmark = pytest.mark.skipif(not is_in_ram("/dev/shm"), reason="no folder in RAM")
ITEMS = 9 << 17


@pytest.fixture
def ram():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


class Job:
    def __init__(self, folder, **options):
        self.folder, self.values, self.step = folder, np.zeros(ITEMS), 0
        self.ckpt = relume.Checkpointer(folder, keep=1, **options)
        self.ckpt.track(values=self.values)

    def save(self):
        """Returns the file that holds the values."""
        self.step += 1
        self.values[:] = self.step
        self.ckpt.save(self.step)
        self.values[:] = -1
        self.ckpt.wait()
        assert (relume.open(self.folder)["values"] == self.step).all()
        return max((self.folder / "data").rglob("*.*"), key=lambda path: path.stat().st_size)


def held_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("background", [True, False])
def test_two_files_take_turns_and_closing_frees_the_spare(ram, background):
    job = Job(ram, background=background)
    assert len({job.save().stat().st_ino for _ in range(6)}) == 2
    job.ckpt.close()
    assert held_bytes(ram) < 1.1 * job.values.nbytes


def _opened(path):
    file = path.open("rb")
    return lambda: (file.read(), file.close())[0]


def _mapped(path):
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).read


def _linked(path):
    os.link(path, link := path.parents[3] / "backup")
    return link.read_bytes


def _opened_elsewhere(path):
    program = "import sys; sys.stdin.read(); sys.stdout.buffer.write(open(int(sys.argv[1]), 'rb').read())"
    with path.open("rb") as file:
        command = [sys.executable, "-c", program, str(file.fileno())]
        reader = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file.fileno()])
    return lambda: reader.communicate()[0]


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("hold", [_opened, _mapped, _linked, _opened_elsewhere])
def test_a_file_that_someone_holds_never_changes(ram, hold, background):
    job = Job(ram / "run", background=background)
    path = [job.save() for _ in range(3)][-1]
    expected, read = path.read_bytes(), hold(path)
    for _ in range(4):
        job.save()
    assert not path.exists()
    assert read() == expected


def test_a_file_that_checkpoints_share_never_changes(ram):
    state = {"still": np.arange(ITEMS, dtype=float), "moving": np.zeros(ITEMS)}
    with relume.Checkpointer(ram, keep=2) as ckpt:
        ckpt.track(state=state)
        for step in range(1, 10):
            state["moving"] += 1
            state["still"] += step == 6
            ckpt.save(step)
            ckpt.wait()
            for kept in steps_in(ram):
                saved = relume.open(ram, step=kept)["state"]
                assert (saved["moving"] == kept).all()
                assert np.array_equal(saved["still"], np.arange(ITEMS) + (kept >= 6))


def test_a_smaller_or_larger_state_leaves_nothing_of_the_old_file(ram):
    state = {}
    with relume.Checkpointer(ram, keep=1) as ckpt:
        ckpt.track(state=state)
        for step, more in enumerate([0, 0, 0, -1000, 1000, 300_000, 0, 0]):
            state["values"] = np.full(ITEMS + more, float(step))
            ckpt.save(step)
            ckpt.wait()
            assert np.array_equal(relume.open(ram)["state"]["values"], state["values"])


@pytest.mark.parametrize("command", ["ls", "verify"])
def test_the_command_passes_over_a_live_jobs_spare(ram, command):
    job = Job(ram)
    for _ in range(3):
        job.save()
    assert list(ram.rglob("spare-*"))
    assert "spare-" not in str(relume_(command, ram))
    job.save()


def test_the_spare_of_a_killed_job_is_swept_away(ram):
    program = (
        "import os, sys; from pathlib import Path; from tests.engine.save.test_recycling import Job\n"
        "job = Job(Path(sys.argv[1])); job.save(); job.save(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program, ram], check=False).returncode == -9
    assert list(ram.rglob("spare-*"))
    job = Job(ram)
    assert job.ckpt.resume() == 2
    job.save()
    job.ckpt.close()
    assert held_bytes(ram) < 1.1 * job.values.nbytes


def test_recycled_copies_and_parity_bring_a_lost_node_back(ram):
    def job(group, total):
        values = np.zeros(2 * ITEMS)
        options = {"group": group, "node": str(group.rank), "redundancy": "partner:2+xor:3", "keep": 1, "every": 1}
        with relume.Checkpointer(ram / "{node}", **options) as ckpt:
            ckpt.track(values=values)
            for _ in ckpt.steps(total):
                values += group.rank + 1
        return set(values[::1000])

    run_ranks(6, lambda group: job(group, 5))
    (ram / "0").rename(ram / "lost")
    assert run_ranks(6, lambda group: job(group, 6)) == [{6 * (rank + 1)} for rank in range(6)]


TIGHT = """
import sys, numpy as np, relume
from tests.support.ranks import run_ranks

def body(group):
    with relume.Checkpointer(sys.argv[1], background=False, group=group) as ckpt:
        ckpt.track(state=(state := {}))
        for step, sizes in enumerate([(20, 1)] * 4 + [(1, 9)], 1):
            state["particles"] = np.full(sizes[group.rank] << 20, step + group.rank, np.uint8)
            ckpt.save(step)

run_ranks(2, body)
"""


@pytest.mark.slow
def test_no_ranks_spare_takes_the_room_that_a_save_needs(tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("no right to mount")
    mount = f'mount -t tmpfs -o size=66m tmpfs {tmp_path} && exec "$@"'
    processes.run(["unshare", "--mount", "sh", "-c", mount, "sh", sys.executable, "-c", TIGHT, tmp_path])
