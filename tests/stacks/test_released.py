import pytest

from tests.frameworks import test_released
from tests.frameworks.warm import Warm


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    warm = Warm(tmp_path_factory.mktemp("launches"), ["tests.frameworks.released_jobs"])
    yield warm
    warm.close()


@pytest.mark.parametrize(("name", "job"), [("lightning", "fit"), ("trainer", "train")])
def test_a_run_that_was_killed_under_format_3_goes_on_as_its_whole_run_did(launch, tmp_path, name, job):
    test_released.test_a_run_that_was_killed_under_a_release_goes_on_as_its_whole_run_did(
        launch, tmp_path, name, job, 3
    )
