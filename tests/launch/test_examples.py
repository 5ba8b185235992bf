"""examples/heat and examples/mesh under a real mpiexec."""

import shutil
import sys

import numpy as np
import pytest

from tests.launch import jobs
from tests.support.processes import BIN, ROOT, mpiexec

pytestmark = pytest.mark.slow

HEAT = ROOT / "examples" / "heat"
SIZE = 13


def serial_plate(steps):
    plate = np.zeros((SIZE + 2, SIZE + 2))
    plate[0] = 100
    for _ in range(steps):
        plate[1:-1, 1:-1] = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
    return plate[1:-1, 1:-1]


def on_nodes(nodes, arguments):
    command = [BIN / "mpiexec"]
    for node in nodes:
        command += ["-n", 1, "-env", "RELUME_NODE", node, sys.executable, *arguments, ":"]
    return command[:-1]


def test_heat_through_comb_is_killed_at_odd_and_even_steps(tmp_path):
    (tmp_path / "runs" / "comb").mkdir(parents=True)
    command = [*mpiexec(6), HEAT / "with_comb.py", "--size", SIZE, "--steps", 15, "--every", 3]
    assert jobs.run([*command, "--crash-at", 4], tmp_path, code=None).process.returncode != 0
    assert "resumed step 1 " in jobs.run([*command, "--crash-at", 7], tmp_path, code=None).output  # 3 iterations
    assert "resumed step 2 " in jobs.run(command, tmp_path).output
    assert np.load(tmp_path / "plate.npy").tobytes() == serial_plate(15).tobytes()
    assert not list((tmp_path / "runs" / "comb").iterdir())


def test_heat_through_a_checkpointer_loses_disks_and_changes_size(tmp_path):
    arguments = [HEAT / "with_checkpointer.py", "--size", SIZE, "--steps", 15, "--every", 3]
    assert jobs.run(on_nodes("abcd", [*arguments, "--crash-at", 4]), tmp_path, code=None).process.returncode != 0
    shutil.rmtree(tmp_path / "runs" / "heat" / "b")
    assert "resumed step 3 " in jobs.run(on_nodes("dca", [*arguments, "--crash-at", 7]), tmp_path, code=None).output
    shutil.rmtree(tmp_path / "runs" / "heat" / "d")
    assert "resumed step 6 " in jobs.run(on_nodes("aacc", arguments), tmp_path).output
    assert np.load(tmp_path / "plate.npy").tobytes() == serial_plate(15).tobytes()
    series = [f"{step},{serial_plate(step)[0, SIZE // 2]}" for step in range(1, 16)]
    assert (tmp_path / "series.csv").read_text().splitlines() == series and list(tmp_path.glob("series.csv.cut*"))


def test_the_mesh_and_its_particles_go_from_four_ranks_to_three_with_a_disk_lost(tmp_path):
    script, whole, cut = ROOT / "examples" / "mesh" / "simulate.py", tmp_path / "whole", tmp_path / "cut"
    for folder in (whole, cut):
        folder.mkdir()
    jobs.run(on_nodes("a", [script]), whole)
    assert jobs.run(on_nodes("abcd", [script, "--crash-at", 25]), cut, code=None).process.returncode != 0
    shutil.rmtree(cut / "runs" / "mesh" / "b")
    assert "resumed step 20 " in jobs.run(on_nodes("dca", [script]), cut).output
    expected, found = (np.load(each / "mesh.npz") for each in (whole, cut))
    assert len(found["particles"]) > 300
    assert [found[name].tobytes() for name in found] == [expected[name].tobytes() for name in expected]
