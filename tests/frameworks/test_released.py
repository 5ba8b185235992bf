import pytest

from tests.stacks.released import unpack


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(("name", "job"), [("lightning", "fit"), ("trainer", "train")])
def test_a_run_that_was_killed_under_a_release_goes_on_as_its_whole_run_did(launch, tmp_path, name, job, version):
    [whole] = unpack(name, tmp_path, version)
    [resumed] = launch(f"released_jobs.{job}", tmp_path).finished
    assert resumed[0] == whole[6]
    assert [each | {"state": None} for each in resumed] == [each | {"state": None} for each in whole[6:]]
