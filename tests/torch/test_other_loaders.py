"""Slurm signals every process of a step, the workers of an untracked validation loader too."""

import os
import signal

import pytest
import torch

import relume
from tests.support.processes import torch_ranks


def _validate_after_a_signal(folder, number):
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    with relume.Checkpointer(folder) as ckpt:
        ckpt.track(state={})
        assert len(list(loader)) == 4
        (worker,) = loader._iterator._workers
        assert os.system(f"kill -{int(number)} {worker.pid}") == 0  # from another process than its rank
        return [int(each) for _ in range(3) for each in loader], loader.worker_init_fn


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_their_workers_outlive_a_preemption_signal(tmp_path, number):
    assert torch_ranks(0, _validate_after_a_signal, tmp_path, number) == [([0, 1, 2, 3] * 3, None)]
