"""An embedding table whose rows are dealt to the ranks by their hash."""

import pytest
import torch

import relume
from tests.support.ranks import run_ranks

ROWS = 50


class Table(torch.nn.Module):
    def __init__(self, rank, size):
        super().__init__()
        ids = torch.arange(ROWS)[torch.arange(ROWS) * 7 % size == rank].flip(0)
        self.weight = torch.nn.Parameter(torch.stack([ids, -ids], 1).to(torch.bfloat16))
        self.rows = relume.Shard(self.weight, ids=ids, shape=(ROWS, 2))


@pytest.mark.parametrize("sizes", [(1, 1), (3, 3), (3, 2), (2, 1), (1, 4)])
def test_rows_and_their_moments_follow_the_ids(tmp_path, sizes):
    def train(folder, size, total):
        def body(group):
            table = Table(group.rank, size)
            optimizer = torch.optim.Adam(table.parameters(), 0.5)
            with relume.Checkpointer(folder, group=group) as ckpt:
                ckpt.track(table=table, optimizer=optimizer)
                for _ in ckpt.steps(total):
                    table.weight.square().sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()

        run_ranks(size, body)
        return relume.open(folder)

    train(tmp_path / "cut", sizes[0], 3)
    cut, whole = train(tmp_path / "cut", sizes[1], 6), train(tmp_path / "whole", 1, 6)
    torch.testing.assert_close(cut["table"], whole["table"], rtol=0, atol=0)
    torch.testing.assert_close(cut["optimizer"]["state"], whole["optimizer"]["state"], rtol=0, atol=0)
