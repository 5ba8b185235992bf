"""The objects of science libraries resume exactly after a kill, with no `register` and no warning."""

import pytest

from tests.frameworks.warm import Warm

PROGRAMS = (
    *("solvers", "sparse_matrices", "tables", "partial_fit", "sampler", "molecular_dynamics", "environment"),
    *("reinforcement_learning", "keras_model", "clock_and_counter"),
)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        warm = Warm(tmp_path_factory.mktemp("launches"), ["tests.stacks.library_jobs"])
    yield warm
    warm.close()


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_run_that_is_killed_twice_ends_as_one_without_relume(check_exact, program):
    check_exact("library_jobs.run", [(3, 2), (7, 6)], program=program)
