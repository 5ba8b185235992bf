"""How Relume's own channels find each other beside a torch job."""

import resource
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

import relume
from relume._group import gloo, network
from tests.support.processes import torch_ranks


def meet(store, ranks, size, timeout_s=60):
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: gloo.meet(store, "key", rank, size, timeout_s), ranks))


def test_all_ranks_get_one_new_name_whatever_earlier_starts_left_in_the_store():
    store, seen = dist.HashStore(), set()
    for died_with in ([], [0], [1], [0, 2], [1, 2]):
        if died_with:
            with pytest.raises(relume.CheckpointError, match=r"did not create .* Checkpointer within 0\.1 s"):
                meet(store, died_with, 3, 0.1)
        (meeting,) = set(meet(store, [2, 1, 0], 3))
        assert meeting.prefix not in seen
        assert not meeting.spans_hosts
        seen.add(meeting.prefix)


def test_all_ranks_learn_that_one_is_on_another_host(monkeypatch):
    hosts = iter(["a", "a", "a", "b"])  # rank 0 tells each of the others, and then each compares
    monkeypatch.setattr(network, "host_identity", lambda: next(hosts))
    assert [each.spans_hosts for each in meet(dist.HashStore(), range(3), 3)] == [True] * 3


@pytest.mark.parametrize(
    ("address", "environment", "expected"),
    [
        ("10.0.0.1", {}, []),
        ("127.0.1.1", {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "ib"}, []),
        ("127.0.1.1", {}, ["ib0", "eth1", "eth10", "ib0"]),
        ("10.0.0.1", {"NCCL_SOCKET_IFNAME": "eth1"}, ["eth1", "eth10"]),
        ("127.0.1.1", {"NCCL_SOCKET_IFNAME": "=eth1,ib0"}, ["eth1", "ib0"]),
        ("127.0.1.1", {"NCCL_SOCKET_IFNAME": "^docker,eth"}, ["ib0"]),
        ("127.0.1.1", {"NCCL_SOCKET_IFNAME": "^=docker0,eth1"}, ["eth10", "ib0"]),
    ],
)
def test_between_hosts_the_interface_is_the_one_that_nccl_takes(monkeypatch, address, environment, expected):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, environment.get(name, ""))
    monkeypatch.setattr(network, "host_address", lambda: address)
    monkeypatch.setattr("socket.if_nameindex", lambda: list(enumerate(["lo", "docker0", "eth1", "eth10", "ib0"])))
    assert network.interfaces_between_hosts() == expected


def _save_with_few_descriptors(folder):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 4, hard))
    with relume.Checkpointer(folder / "run", archive=folder / "archive", timeout=30) as ckpt:
        ckpt.track(state={})
        ckpt.save(1)


@pytest.mark.slow
def test_the_channels_make_room_for_their_own_sockets(tmp_path):
    torch_ranks(3, _save_with_few_descriptors, tmp_path)
    assert relume.open(tmp_path / "archive").step == 1
