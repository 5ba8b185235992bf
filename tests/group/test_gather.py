"""Values of very different sizes."""

import random

import pytest

from tests.support.ranks import ThreadGroup, run_ranks


@pytest.mark.parametrize("seed", range(12))
def test_all_get_every_value_and_little_else(monkeypatch, seed):
    chance = random.Random(seed)
    values = [chance.randbytes(chance.choice([0, 0, 1, 90, 300, 50_000])).hex() for _ in range(chance.randint(2, 12))]
    received, gather = [], ThreadGroup._gather
    monkeypatch.setattr(ThreadGroup, "_gather", lambda *given: received.append(len(given[2])) or gather(*given))
    assert run_ranks(len(values), lambda group: group.all_gather("test", values[group.rank])) == [values] * len(values)
    assert max(received) <= 2 * sum(map(len, values)) + (64 << 10)
