"""A seeded share of the kills during a rollback. `make soak` runs them all."""

from random import Random

import pytest

from tests.simulator import rollbacks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::relume.CheckpointWarning")
def test_a_kill_at_any_point_of_a_rollback():
    for case in Random(1).sample(list(rollbacks.cases()), 60):
        print(case)
        rollbacks.check(*case)
