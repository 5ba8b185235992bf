"""A seeded share of the generated programs."""

import pytest

from relume._state import identity
from tests.state.programs import Program, fault_of


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1, 120, 20))
def test_generated_programs_end_alike_with_and_without_resumes(first):
    assert {seed: fault for seed in range(first, first + 20) if (fault := fault_of(seed))} == {}


def test_a_restore_that_goes_by_position_is_found_out_and_shrunk(monkeypatch):
    monkeypatch.setattr(identity.Identities, "own", lambda self, node, path: self.entry(path))
    failed = next(program for program in map(Program.of, range(1, 20)) if program.fault())
    small = failed.shrunk()
    assert small.fault() and sum(map(len, small.steps)) < sum(map(len, failed.steps)) / 2
