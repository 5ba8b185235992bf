import pytest


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def archive(request, tmp_path):
    return request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path / "archive")
