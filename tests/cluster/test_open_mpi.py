"""Open MPI 5 from conda-forge and 4 from Debian. The other tests use MPICH."""

import re

import pytest

import relume
from tests.cluster.machine import TOOLS, private_machine
from tests.cluster.recipes import furnish, recipe
from tests.launch import jobs
from tests.launch.programs import mpi_group
from tests.launch.programs.long import STEPS
from tests.launch.programs.state import State
from tests.support.processes import ROOT

SETTINGS = {
    **dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"), 1),
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_plm_rsh_agent": "false",
    "OMPI_MCA_pml": "ob1",
}
VERSIONS = {
    "5": (TOOLS / "openmpi/bin/mpiexec", TOOLS / "openmpi/lib/libmpi.so.40"),
    "4": ("mpiexec.openmpi", "libmpi.so.40"),
}


@pytest.fixture(scope="module", params=VERSIONS)
def open_mpi(request, tmp_path_factory):
    """A function that starts a shell script, in which `mpiexec` is Open MPI's."""
    mpiexec, library = VERSIONS[request.param]
    folder = tmp_path_factory.mktemp("open-mpi")
    (folder / "mpiexec").write_text(f'#!/bin/sh\nexec {mpiexec} "$@"\n')
    (folder / "mpiexec").chmod(0o755)
    with private_machine(folder, mpiexec) as machine:
        machine.environment = SETTINGS | {"MPI4PY_LIBMPI": library}
        version = machine.run("python -m mpi4py --mpi-lib-version")
        assert f"Open MPI v{request.param}." in version
        yield lambda script, cwd: machine.job(f"PATH={folder}:$PATH; {script}", cwd)


def test_the_group(open_mpi, tmp_path):
    program = " ".join(f"'{each}'" for each in jobs.module_arguments("mpi_group.check_all", tmp_path))
    with open_mpi(f"mpiexec -n 4 python {program}", ROOT) as job:
        assert job.finish() == 0, job.output
    for check in mpi_group.CHECKS:
        jobs.assert_passed(job, check.__name__, 4)


def test_a_job_saves_after_sigterm_however_long_its_step_takes(open_mpi, tmp_path):
    command = recipe(r"\./graceful\.sh .*")
    with open_mpi(f"setsid {command} & echo group $!; wait $!", furnish(tmp_path)) as job:
        group = job.expect("line", text="group")[0]["text"].split()[1]
        job.expect("running", 3)
        (tmp_path / "stall").touch()
        job.expect("stalling")
        open_mpi(f"kill -TERM -- -{group}", tmp_path).finish()
        assert job.finish() == 75, job.output
    step = int(re.search(r"step (\d+) is saved; leaving because of a signal", job.output)[1])
    assert relume.open(tmp_path / "disks" / "{node}").step == step
    (tmp_path / "hurry").touch()
    with open_mpi(command, tmp_path) as job:
        assert job.finish() == 0, job.output
    assert [each["digest"] for each in job.said("done")] == [State(rank, 3).at(STEPS).digest() for rank in range(3)]


def test_an_error_on_one_rank_ends_the_job(open_mpi, tmp_path):
    (furnish(tmp_path) / "raise").touch()
    with open_mpi("mpiexec -n 3 python simulate.py", tmp_path) as job:
        assert job.finish() == 1, job.output
    assert "a bug on one rank" in job.output
