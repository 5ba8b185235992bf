"""Telling who has stopped where no rank stands in a collective, as under NCCL."""

import json
import threading

import pytest
import torch
import torch.distributed as dist

from relume._engine.healing.blame import Report, find_culprits, report_on
from tests.support.processes import torch_ranks


def queue_on_a_mesh(stuck):
    """Like NCCL's, these collectives return at once. The stuck rank enters none until the reports are made."""
    rank = dist.get_rank()
    rows, columns = ([dist.new_group(each) for each in axis] for axis in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    mine = [rows[rank // 2], columns[rank % 2]]
    count = {stuck: 0, stuck ^ 1: 1}.get(rank, 2)  # its neighbour waits for the first, and so lags in the second
    works = [dist.all_reduce(torch.ones(1), group=each, async_op=True) for each in mine[:count]]
    report = json.dumps(report_on(threading.get_ident(), False))
    works += [dist.all_reduce(torch.ones(1), group=each, async_op=True) for each in mine[count:]]
    for work in works:
        work.wait()
    return report


@pytest.mark.slow
def test_the_counts_of_subgroups_lead_to_the_rank_that_all_wait_for():
    reports = {rank: Report(*json.loads(each)) for rank, each in enumerate(torch_ranks(4, queue_on_a_mesh, 2))}
    assert find_culprits(reports, []) == ([2], "it has not entered a collective that others have")


def test_equal_counts_do_not_prove_that_nobody_waits():
    culprits, why = find_culprits(dict.fromkeys(range(2), Report("loss.item()", False, {"0": 7})), [])
    assert not culprits and "waiting for a GPU" in why
