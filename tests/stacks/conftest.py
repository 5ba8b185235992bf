import pytest

from tests.frameworks.conftest import check_exact  # noqa: F401
from tests.frameworks.warm import Warm

JOBS = ("accelerate_jobs", "deepspeed_jobs", "fabric_jobs", "import_jobs", "jax_jobs", "trainer_jobs")


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    warm = Warm(tmp_path_factory.mktemp("launches"), [f"tests.stacks.{each}" for each in JOBS])
    yield warm
    warm.close()
