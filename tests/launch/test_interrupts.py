"""A small share of the soak in interrupts.py."""

import pytest

from tests.launch.interrupts import interrupt_one


@pytest.mark.slow
def test_jobs_that_get_real_sigints_leave_only_right_checkpoints(tmp_path):
    kinds = {kind for number in range(12) for kind in interrupt_one(tmp_path / str(number), f"quick-{number}")}
    assert kinds >= {"with 1 SIGINT", "with 2 SIGINT", "on 2 ranks", "whose script saves"}
