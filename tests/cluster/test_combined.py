"""libcombined.so, installed from a wheel, under MPICH and Open MPI."""

import functools
import json
import re
import shutil
import sys
import sysconfig

import numpy as np
import pytest

import relume
from relume._shim import build
from tests.cluster.comb_tools import HERE, MPIS, Toolchain, configure, find_mpi, install_wheel
from tests.launch.test_examples import HEAT, SIZE, serial_plate
from tests.support.command import contents, relume_


@pytest.fixture(scope="module")
def toolchain(tmp_path_factory):
    python = functools.cache(lambda: install_wheel(tmp_path_factory.mktemp("wheel")))
    return functools.cache(lambda mpi: Toolchain(find_mpi(mpi), python(), tmp_path_factory.mktemp(mpi)))


@pytest.fixture(params=MPIS)
def tools(request, toolchain):
    return toolchain(request.param)


@pytest.fixture
def mpich(toolchain):
    return toolchain("mpich")


def lose(folder, nodes):
    for node in nodes:
        shutil.rmtree(folder / "disks" / node)
        (folder / "disks" / node).mkdir()


def play(tools, nodes, config, script, **options):
    """Runs calls such as "init recover version=2 checkpoint=-1". One with no answer must give 0."""
    expected = [each if "=" in each else f"{each}=0" for each in script.split()]
    words = [each.partition("=")[0] for each in expected]
    output = tools.launch(nodes, tools.build(HERE / "comb_calls.c"), config, *words, **options)
    assert re.findall(r"<(\S+=-?\d+)>", output) == expected, output
    return output


def serial_rod(cells, steps):
    rod = np.zeros(cells + 2)
    rod[0] = 100
    for _ in range(steps):
        rod[1:-1] = (rod[:-2] + rod[2:] + 2 * rod[1:-1]) / 4
    return rod[1:-1]


@pytest.mark.parametrize("language", ["c", "fortran"])
def test_the_examples_are_killed_lose_disks_and_end_on_the_same_bits(tools, tmp_path, language):
    if language == "c":
        nodes, lost = "abcdef", ("abd", "cef")
        command = [tools.build(HEAT / "heat.c"), configure(tmp_path, nodes, "xor_group_size = 3"), SIZE, 250, 75]
        result, serial = tmp_path / "plate.bin", serial_plate(250)
    else:
        nodes, lost = "abcd", ("ab", "cd")
        command = [tools.build(HEAT / "rod.f90"), configure(tmp_path, nodes, "redundancy = rs:2+2")]
        result, serial = tmp_path / "rod.bin", serial_rod(64, 500)
    launch, run = functools.partial(tools.launch, nodes, *command, cwd=tmp_path), tmp_path / "disks/{node}"
    launch()
    uninterrupted = result.read_bytes()
    assert uninterrupted == serial.tobytes()
    result.unlink()

    assert "starting from step 0" in launch(240, code=None)
    lose(tmp_path, lost[0])
    listed = json.loads(tools.relume("ls", run, "--json"))["checkpoints"]
    assert [each["step"] for each in listed] == [2, 3]
    assert "repairable" in tools.relume("verify", run, code=1)
    tools.relume("repair", run)
    assert "sound" in tools.relume("verify", run)
    lose(tmp_path, lost[1])  # all that had survived, so only what was repaired is left
    assert "going on after step 225, from version 3" in launch()
    assert result.read_bytes() == uninterrupted
    assert not contents(tmp_path / "disks")


def test_the_program_is_left_alone(tools, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit('a stray module was imported')")
    stray = {"PYTHONHOME": "/nowhere", "PYTHONPATH": tmp_path, "MPI4PY_RC_ERRORS": "exception", "LANG": "C.UTF-8"}
    command = tools.build(HERE / "comb_host.c", "-pthread", "-lm"), configure(tmp_path, "ab", "redundancy = partner:2")
    output = tools.launch("ab", *command, cwd=tmp_path, **stray)
    assert output.count("all is well after version 1") == 2 and "call it between MPI_Init and MPI_Finalize" in output
    assert tools.launch("ab", *command, "threads", cwd=tmp_path).count("all is well after version 3") == 2


def test_it_needs_no_environment_and_takes_any_path(mpich, tmp_path):
    (folder := tmp_path / "données").mkdir()
    (config := folder / "é.ini").write_text(f"cp_path = {folder}\nredundancy = auto")
    command = mpich.build(HERE / "comb_calls.c"), config, "init", "protect:4", "fill:7", "checkpoint"
    mpich.run("env", "-i", "UCX_TLS=self,sm", *command)
    assert relume.open(folder)["buffer0"] == b"\7" * 4


def test_ignored_statuses_lose_nothing(mpich, tmp_path):
    output = play(
        mpich,
        "ab",
        configure(tmp_path, "ab", "redundancy = partner:2"),
        """
        protect:8=-1 recover=-1 version checkpoint=-1 finalize:1=-1 init-no-comm=-1 init-no-path=-1
        init init=-1 protect:8 protect-empty protect:8 recover version fill:5 checkpoint finalize-each-its-own

        init protect:8 protect-empty protect:9 recover=-1 version checkpoint=-1 finalize:1=-1
        init protect:8 protect-empty recover=-1 checkpoint=-1 finalize:1=-1
        init protect:8 protect-empty protect:8 protect:8 recover=-1 checkpoint=-1 finalize:1=-1
        init protect:8 protect-empty protect:8 checkpoint=-1 finalize:1=-1
        init protect:8 protect-empty protect:8 recover protect:8=-1 checkpoint=-1 finalize:0
        init protect:8 protect-empty protect:8 recover-no-version protect-null-on-1 checkpoint=-1 finalize:0
        init protect:-8=-1 finalize:0

        fill:9 init protect:8 protect-empty protect:8 recover version=1 value=5 end-mpi finalize:1=-1
        """,
    )
    said = "rank 1 did not ask for cleanup", "a COMB_Protect has failed", "data is NULL", "after MPI_Finalize"
    assert all(each in output for each in said) and "Traceback" not in output
    assert relume.open(tmp_path / "disks/{node}").step == 1


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_the_archive_outlives_every_disk_and_a_cleanup(mpich, tmp_path, request, place):
    s3 = request.getfixturevalue("s3") if place == "bucket" else None
    archive, environment = (s3.url, s3.environment) if s3 else (tmp_path / "archive", {})
    config = configure(tmp_path, "ab", "redundancy = partner:2", f"archive = {archive}")
    play(mpich, "ab", config, "init protect:999 recover checkpoint fill:3 checkpoint", **environment)
    lose(tmp_path, "ab")
    script = """
        init protect:998 recover=-1 finalize:1=-1
        init protect:999 recover version=2 value=3 checkpoint finalize-each-its-own
        init protect:999 recover version=3 checkpoint finalize:1
        init protect:999 recover version=4 finalize:1
    """
    assert "source: archive" in play(mpich, "ab", config, script, **environment)
    assert not contents(tmp_path / "disks")


def test_too_few_nodes(mpich, tmp_path):
    output = play(mpich, "ab", configure(tmp_path, "ab", "redundancy = rs:5+3"), "init=-1")
    assert "redundancy rs:5+3 needs 8 nodes, and this job has 2" in output


def test_fortran_protects_any_type_and_rank(tools, tmp_path):
    config = configure(tmp_path, "a", "redundancy = none")
    output = tools.launch("a", tools.build(HERE / "comb_kinds.f90", "-O3"), config)
    assert "all came back" in output and "not allocated" in output


@pytest.mark.parametrize("variable", ["plain", "grid(1, :)", "points%x", "2 * grid"])
def test_fortran_refuses_what_would_not_be_restored(mpich, tmp_path, variable):
    source = """use combined
        type point; real :: x, y; end type
        real :: plain(3); real, target :: grid(3, 3); type(point), target :: points(3)
        print *, COMB_Protect({})
        end"""
    for each, code in (("grid", 0), (variable, None)):
        (tmp_path / "program.f90").write_text(source.format(each))
        mpich.run("mpifort", "program.f90", *mpich.flags, cwd=tmp_path, code=code)


def test_cpp_and_a_program_with_a_python_of_its_own(mpich, tmp_path):
    if not shutil.which("g++"):
        pytest.skip("there is no g++")
    (tmp_path / "solver.cpp").write_text(
        """#include <combined.h>
        static char state[] = "kept";
        extern "C" int solve() {
            return COMB_Init(MPI_COMM_WORLD, "config.ini") || COMB_Protect(state, 4) || COMB_Checkpoint();
        }"""
    )
    flags = ["-Wall", "-Werror", "-shared", "-fPIC", f"-I{mpich.home}/include", *mpich.flags]
    mpich.run("g++", "solver.cpp", "-o", "solver.so", *flags, cwd=tmp_path)
    configure(tmp_path, "ab", "redundancy = partner:2")
    script = "import ctypes; solver = ctypes.CDLL('./solver.so'); from mpi4py import MPI; exit(solver.solve())"
    mpich.launch("ab", mpich.python, "-c", script, cwd=tmp_path)
    assert relume.open(tmp_path / "disks/{node}").step == 1


@pytest.mark.parametrize(("mpi", "other"), [MPIS, MPIS[::-1]])
def test_an_mpi4py_for_another_mpi_is_named_with_its_remedy(toolchain, tmp_path, mpi, other):
    tools = toolchain(mpi)
    # mpi4py's wheel has a build for each MPI, and this makes it load the wrong one.
    wrong = {"MPI4PY_MPIABI": other, "LD_LIBRARY_PATH": f"{tools.home}/lib:{toolchain(other).home}/lib"}
    remedy = f"MPICC={tools.home}/bin/mpicc {tools.python} -m pip install"
    output = tools.relume("comb-install", "--prefix", tmp_path / "new", "--mpifort", "none", code=2, **wrong)
    assert "is linked to another" in output and remedy in output and not contents(tmp_path / "new")

    calls = tools.build(HERE / "comb_calls.c"), configure(tmp_path, "a", "redundancy = none"), "init", "checkpoint"
    only_on_one = [f"{name}={value}" for name, value in wrong.items()]
    output = tools.run("mpiexec", "-n", 1, *calls, ":", "-n", 1, "env", *only_on_one, *calls)
    assert all(each in output for each in ("<init=-1>", "<checkpoint=-1>", "rank 1 could not start", remedy))


@pytest.mark.parametrize(("mpi", "other"), [MPIS, MPIS[::-1]])
def test_a_program_of_another_mpi_is_refused(toolchain, tmp_path, mpi, other):
    tools, flags = toolchain(mpi), toolchain(other).flags
    flags = ["-lmpi", "-Wl,--allow-shlib-undefined", *flags]
    tools.run("mpicc", HERE / "comb_calls.c", "-o", tmp_path / "calls", *flags)
    output = tools.launch("a", tmp_path / "calls", "config.ini", "init")
    assert "<init=-1>" in output and "with the program's mpicc" in output


def test_missing_compilers(mpich, tmp_path):
    install = functools.partial(mpich.relume, "comb-install", "--prefix", tmp_path)
    assert "give its path with --mpicc" in install(code=2, PATH=tmp_path)
    assert "--mpifort" in install("--mpifort", "absent", code=2)
    assert "the compiler which it calls" in install(code=2, MPICH_CC="absent")
    assert not contents(tmp_path)
    assert "there is no Fortran module" in install(MPICH_FC="absent")
    assert sorted(contents(tmp_path)) == ["include/combined.h", "lib/libcombined.so", "lib/pkgconfig/combined.pc"]


def test_a_missing_libpython(mpich, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{mpich.home}/bin:/usr/bin:/bin")
    (tmp_path / "python/lib").mkdir(parents=True)
    real = build._libpython()
    monkeypatch.setattr(sys, "base_exec_prefix", str(tmp_path / "python"))
    monkeypatch.setitem(sysconfig.get_config_vars(), "LIBDIR", str(tmp_path / "python"))
    arguments = "comb-install", "--prefix", tmp_path, "--mpifort", "none"
    assert "--enable-shared" in relume_(*arguments, code=2).err

    (link := tmp_path / "python/lib" / real.rpartition("/")[2]).symlink_to(real)
    relume_(*arguments)
    link.unlink()
    output = play(mpich, "a", "config.ini", "init=-1", LD_PRELOAD=tmp_path / "lib/libcombined.so")
    assert "libpython can't be loaded" in output and "comb-install" in output
