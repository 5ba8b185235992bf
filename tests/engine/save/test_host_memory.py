"""How much host memory a background save takes, and when it takes it."""

import errno
import sys

import numpy as np
import pytest
import torch

import relume
from relume._engine.runtime import Runtime
from relume._engine.save.host_memory import HostMemory
from relume._policy.amounts import size_bytes
from relume._storage.pages import free_memory_bytes
from tests.support import processes
from tests.support.alone import heard
from tests.support.ranks import run_ranks

MIB = 1 << 20


@pytest.fixture
def buffers(monkeypatch):
    """The sizes of the staging buffers that are made."""
    made, real = [], HostMemory._resize

    def resize(self, *arguments):
        if is_new := real(self, *arguments):
            made.append(len(self._buffer))
        return is_new

    monkeypatch.setattr(HostMemory, "_resize", resize)
    return made


def build(seed=0):
    generator = np.random.default_rng(seed)
    return {
        "large": generator.random(MIB + 5),
        "strided": torch.from_numpy(generator.random((700, 900))).t(),
        **{f"small{number}": generator.random(300) for number in range(50)},
    }


def save_and_overwrite(ckpt, state, step):
    ckpt.save(step)
    for each in state.values():
        each += 1


def assert_is(found, expected):
    assert found.keys() == expected.keys()
    for key in found:
        assert np.array_equal(found[key], expected[key]), key


@pytest.mark.parametrize("limit", [0, 1000, 3 * MIB + 1, 9 * MIB, 100 * MIB])
def test_staging_bounds_the_buffer_and_saves_the_state_at_the_call(tmp_path, buffers, limit):
    state, expected = build(), build()
    with relume.Checkpointer(tmp_path, staging=limit, keep=None) as ckpt:
        ckpt.track(state=state)
        for step in range(3):
            save_and_overwrite(ckpt, state, step)
    assert max(buffers) <= 1.1 * min(limit, 13 * MIB) + MIB
    for step in range(3):
        assert_is(relume.open(tmp_path, step=step)["state"], expected)
        for each in expected.values():
            each += 1


@pytest.mark.parametrize("redundancy", ["partner:2", "xor:3"])
def test_redundancy_holds_the_state_at_the_call_when_only_some_ranks_have_room(tmp_path, redundancy):
    def job(group, is_first):
        state = build(group.rank + 10 * (not is_first))
        shared = np.arange(MIB, dtype=float) * is_first
        if group.rank == 1:
            del state["large"]
        options = {"group": group, "node": str(group.rank), "redundancy": redundancy, "staging": "13.5MiB"}
        with relume.Checkpointer(tmp_path / "{node}", **options) as ckpt:
            ckpt.track(state=state, shared=shared)
            if is_first:
                save_and_overwrite(ckpt, state | {"shared": shared}, 1)
            else:
                assert ckpt.resume() == 1
                assert_is(state, {key: each for key, each in build(group.rank).items() if key in state})
                assert np.array_equal(shared, np.arange(MIB))

    run_ranks(3, lambda group: job(group, True))
    (tmp_path / "0").rename(tmp_path / "lost")
    run_ranks(3, lambda group: job(group, False))


@pytest.mark.parametrize(
    ("options", "is_prepared"),
    [
        ({"every": 3}, True),
        ({"every": "1h"}, True),
        ({"keep_every": 3}, True),
        ({}, False),
        ({"every": 5}, False),
        ({"every": 3, "background": False}, False),
    ],
    ids=str,
)
def test_the_buffer_is_made_ahead_only_for_a_scheduled_background_save(tmp_path, buffers, options, is_prepared):
    model = torch.nn.Linear(1024, 1024)
    optimizer = torch.optim.Adam(model.parameters())
    with relume.Checkpointer(tmp_path, **options) as ckpt:
        ckpt.track(model=model, optimizer=optimizer)
        for step in ckpt.steps(5):
            model(torch.ones(1024)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 2:
                assert len(buffers) == is_prepared
    assert len(buffers) == is_prepared


def test_a_job_is_told_before_a_save_that_would_not_fit(tmp_path, monkeypatch, buffers):
    monkeypatch.setattr(Runtime, "free_memory_bytes", lambda self: 10 * MIB)
    state = build()
    with relume.Checkpointer(tmp_path, every=100) as ckpt:
        ckpt.track(state=state)
        with pytest.warns(relume.CheckpointWarning, match="its share of what is free is 10"):
            ckpt.step(1)
        save_and_overwrite(ckpt, state, 2)
    assert max(buffers) < 7 * MIB
    assert_is(relume.open(tmp_path)["state"], build())


@pytest.mark.parametrize("options", [{}, {"every": 1}], ids=["at the save", "ahead of it"])
@pytest.mark.parametrize("error", [OSError(errno.ENOMEM, "Cannot allocate memory"), MemoryError()], ids=repr)
def test_a_rank_that_is_refused_its_buffer_blocks_while_the_others_go_on(tmp_path, monkeypatch, error, options):
    def buffer(self, size_bytes, real=Runtime.buffer):
        if size_bytes > 10 * MIB:
            raise error
        return real(self, size_bytes)

    def job(group):
        state = build(group.rank)
        if group.rank == 0:
            del state["large"]
        with relume.Checkpointer(tmp_path, group=group, **options) as ckpt:
            ckpt.track(state=state)
            ckpt.step(1)
            save_and_overwrite(ckpt, state, 2)
            assert ckpt.resume() == 2
        assert_is(state, {key: each for key, each in build(group.rank).items() if key in state})

    monkeypatch.setattr(Runtime, "buffer", buffer)
    with heard() as texts:
        run_ranks(2, job)
    assert sum("So saves will block" in each for each in texts) == 1


LIMITED = """
import re, resource, sys
import numpy as np, relume

kind, label = {"-v": (resource.RLIMIT_AS, "VmSize"), "-d": (resource.RLIMIT_DATA, "VmData")}[sys.argv[2]]
grid = np.zeros(200 << 20, np.uint8)
with relume.Checkpointer(sys.argv[1], every=2, keep=1) as ckpt:
    ckpt.track(grid=grid)
    ckpt.save(ckpt.resume(), wait=True)
    used = int(re.search(label + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(kind, (used + (400 << 20),) * 2)
    for step in ckpt.steps(3):
        grid[-1] = step
        if step > 1:  # the job's own need, which shows only once a buffer could have been taken
            np.empty(250 << 20, np.uint8)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("limit", ["-v", "-d"])
def test_under_ulimit_the_address_space_is_left_to_the_job(tmp_path, limit):
    _, output = processes.run([sys.executable, "-c", LIMITED, str(tmp_path), limit])
    assert "ulimit leaves it only" in output and "saved step 2" in output and "saved step 3" in output


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/memory.max": "max"}, 9000 << 10),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/memory.max": "5000",
                "sys/fs/cgroup/job/memory.current": "4000",
                "sys/fs/cgroup/job/memory.stat": "anon 3000\nactive_file 200\ninactive_file 300",
            },
            1500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/seen/from/outside",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000",
                "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 300",
            },
            1300,
        ),
    ],
    ids=["no limit", "a parent's", "version 1 in a container"],
)
def test_free_memory_is_the_least_of_the_machines_and_the_control_groups(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:    9000 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert free_memory_bytes(tmp_path) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [("4GiB", 4 << 30), (" 4 g ", 4 << 30), ("4Gi", 4 << 30), ("1.5MB", 1_500_000), ("512", 512), (2e9, 2 * 10**9)],
)
def test_amounts_as_people_write_them(given, expected):
    assert size_bytes(given, "staging") == expected


@pytest.mark.parametrize("given", ["", "lots", "-1GB", "4 GiBs", -1, 0.5, True, float("nan")], ids=repr)
def test_a_bad_amount_is_refused_by_name(tmp_path, given):
    with pytest.raises(ValueError, match=r'staging must be .* such as "4GiB"'):
        relume.Checkpointer(tmp_path, staging=given)
