import pytest

from tests.stacks.released import unpack


@pytest.mark.parametrize("ranks", [1, 3])
def test_killed_runs_are_exact_and_load_without_fabric(check_exact, launch, tmp_path, ranks):
    whole = check_exact("fabric_jobs.train", [(3, 2)], ranks)
    assert whole[0]["warnings"] == []
    assert launch("fabric_jobs.without_fabric", tmp_path / "cut").finished == [whole[0]["weights"]]


def test_a_wrapped_module_inside_another(check_exact):
    assert check_exact("fabric_jobs.train", [(3, 2)], 2, is_nested=True)[0]["warnings"] == []


def test_a_run_of_format_1_is_loaded_whole(launch, tmp_path):
    expected = unpack("fabric", tmp_path)
    assert launch("fabric_jobs.train", tmp_path, 2).finished == expected
