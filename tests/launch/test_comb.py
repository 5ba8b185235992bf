"""relume.comb under a real mpiexec, with no torch."""

import ctypes
import inspect

import pytest

from relume import comb
from tests.launch import jobs
from tests.launch.programs.comb import CHECKS


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    return jobs.run(jobs.command("mpiexec", 6, "comb.check_all", tmp_path_factory.mktemp("comb")), code=None)


@pytest.mark.slow
@pytest.mark.parametrize("check", [check.__name__ for check in CHECKS])
def test_the_contract(checked, check):
    jobs.assert_passed(checked, check, 6)


def test_the_statuses_are_those_of_the_c_library():
    assert (comb.COMB_SUCCESS, comb.COMB_FAILED) == (0, -1)


def test_a_struct_is_judged_by_the_types_of_its_fields_and_not_their_names():
    class Numbers(ctypes.Structure):
        _fields_ = (("Omega", ctypes.c_double),)

    class Objects(ctypes.Structure):
        _fields_ = (("Omega", ctypes.c_double), ("held", ctypes.py_object))

    assert len(comb._as_bytes(Numbers())) == 8
    with pytest.raises(TypeError, match="Python objects"):
        comb._as_bytes(Objects())


def test_help_shows_that_a_status_is_returned():
    assert inspect.signature(comb.COMB_Checkpoint).return_annotation == "int"
