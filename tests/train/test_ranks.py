"""How a Session's ranks reach each other."""

import ctypes
import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.train.launcher import note
from torchrelay.train.runtime import ranks


def listening_addresses():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}


def with_a_host_name_that_leads_elsewhere(folder):
    """Gloo by itself would bind to 127.0.0.9, the address of this process's own host name."""
    clone_newuts = 0x4000000
    if ctypes.CDLL(None).unshare(clone_newuts):
        return note("no namespaces")
    socket.sethostname("127.0.0.9")
    del os.environ["GLOO_SOCKET_IFNAME"]
    before, group = listening_addresses(), ranks.RankGroup()
    note("bound", [each.ip for each in listening_addresses() - before])
    note("ranks", group.gather_and_broadcast(dist.get_rank, list))
    return group.exit_barrier()


def test_the_group_binds_to_the_address_that_reaches_the_store(launch):
    attempt = launch(with_a_host_name_that_leads_elsewhere, 2).ends_with(0)
    if attempt.notes("no namespaces") and os.environ.get("CI") != "true":
        pytest.skip("a host name of its own needs root")
    assert [attempt.notes("bound", rank) for rank in range(2)] == [[["127.0.0.1"]]] * 2
    assert attempt.notes("ranks") == [[0, 1]]


@pytest.mark.parametrize(
    ("backends", "bound", "model", "expected"),
    [
        pytest.param("cpu:gloo,cuda:nccl", None, "cuda:1", "cpu", id="the CPU, if the group has it"),
        pytest.param("cuda:nccl", "cuda:2", "cuda:1", "cuda:2", id="the group's device"),
        pytest.param("cuda:nccl", None, "cuda:1", "cuda:1", id="the model's"),
        pytest.param("cuda:nccl", None, None, "cuda:3", id="the local rank's, and not the first"),
    ],
)
def test_the_trainings_group_is_used_on_this_ranks_gpu(monkeypatch, backends, bound, model, expected):
    world = SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=bound and torch.device(bound)))
    monkeypatch.setattr(ranks, "dist", SimpleNamespace(get_backend_config=lambda: backends, group=world))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert ranks._collective_device(model and torch.device(model)) == torch.device(expected)
