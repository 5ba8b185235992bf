"""Drills of C and Fortran programs, and what is said of one that can't be drilled."""

import os
import sys
from pathlib import Path

import pytest

from relume._shim import build
from tests.cluster.comb_tools import find_mpi
from tests.drill.drilling import assert_exact, drill, named
from tests.support.processes import run

pytestmark = pytest.mark.slow

C = r"""
#include <combined.h>
#include <stdio.h>
int main(int count, char **words) {
    int step = 0, version;
    double place = 0, speed = 1;
    MPI_Init(&count, &words);
    if (COMB_Init(MPI_COMM_WORLD, "job.ini")) return 1;
    COMB_Protect(&step, sizeof step), COMB_Protect(&place, sizeof place);
    if (count == 1) COMB_Protect(&speed, sizeof speed);
    if (COMB_Recover(&version)) return 1;
    FILE *series = fopen("series.csv", "a");
    while (step++ < 20) {
        fprintf(series, "%d %g\n", step, place += speed *= 0.9);
        COMB_Checkpoint();
    }
    COMB_Finalize(0);
    return MPI_Finalize();
}
"""
FORTRAN = """
program job
  use mpi
  use combined
  integer, target :: step = 0
  integer :: status, version
  call MPI_Init(status)
  if (COMB_Init(MPI_COMM_WORLD, "job.ini") /= 0) stop 1
  if (COMB_Protect(step) /= 0) stop 1
  if (COMB_Recover(version) /= 0) stop 1
  open(10, file="series.csv", status="replace")
  do while (step < 20)
    step = step + 1
    write(10, *) step
    status = COMB_Checkpoint()
  end do
end program
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    tools, folder = find_mpi("mpich") / "bin", tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
        build.install(str(folder), "mpicc", "mpifort")
        flags = [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lcombined"]
        for compiler, name, source in (("mpicc", "c.c", C), ("mpifort", "fortran.f90", FORTRAN)):
            (folder / name).write_text(source)
            run([compiler, name, "-o", Path(name).stem, *flags], folder)
    return folder


@pytest.fixture
def programs(built, monkeypatch):
    monkeypatch.setenv("HYDRA_IFACE", "lo")
    monkeypatch.setenv("UCX_TLS", "self,sm")
    Path("job.ini").write_text("cp_path = run\nredundancy = auto\n")
    os.mkdir("run")
    return built


def test_a_right_c_program_is_exact_and_its_folder_is_untouched(programs):
    report = drill([find_mpi("mpich") / "bin/mpiexec", "-n", 2, programs / "c"], "--erase-node")
    assert_exact(report, ranks=2)
    assert os.listdir("run") == []
    (note,) = report["notes"]
    assert "repeats the rows written to series.csv" in note and "COMB_Recover" in note


def test_the_buffer_that_an_unprotected_variable_feeds_is_named(programs):
    report = drill([programs / "c", "forget"])
    assert (report["verdict"], report["step"]) == ("diverged", 4)
    assert [each["path"] for each in report["differences"]] == ["buffer1"]
    assert named(report) == [("unknown", "buffer1")]
    assert "repeats the rows written to series.csv" in report["notes"][0]


def test_a_fortran_program_needs_no_pythonpath(programs):
    Path("job.sh").write_text(f"export PYTHONPATH=tools\n{programs}/fortran\n")
    report = drill(["sh", "job.sh"])
    assert_exact(report)
    (note,) = report["notes"]
    assert "wipes the earlier rows of series.csv" in note


def test_a_program_that_loses_the_plan_is_not_told_of_pythons_flags(programs):
    report = drill(["env", "-u", "RELUME_DRILL_PLAN", programs / "c"])
    assert report["verdict"] == "not drilled" and os.listdir("run") == []
    assert "A compiled program needs $RELUME_DRILL_PLAN" in report["summary"] and "-I" not in report["summary"]


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["true"], "never reached Relume"),
        (["./foreign"], "built for this machine"),
        (["env", "-i", "true"], "clears the environment"),
        (["env", "PYTHONPATH=src", sys.executable], "replaces PYTHONPATH"),
    ],
)
def test_a_refusal_gives_its_own_reason(words, says):
    Path("foreign").write_bytes(b"\x7fELF" + bytes(60))
    Path("foreign").chmod(0o755)
    report = drill(words)
    text = " ".join([report["summary"], *report["notes"]])
    assert report["verdict"] == "not drilled" and says in text and "-I" not in text
