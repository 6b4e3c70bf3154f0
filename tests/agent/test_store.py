"""The store's creation asks no name server, and a local job's store stays on loopback."""

import subprocess
import sys

import pytest

PROGRAM = """
import contextlib, ctypes, socket, types
from torchrelay.agent.rank import tcp_store

silent = socket.socket(type=socket.SOCK_DGRAM)
silent.bind(("127.0.0.1", 53))
silent.setblocking(False)

def is_name_server_asked(**_):
    with contextlib.suppress(OSError):
        socket.getnameinfo(("192.0.2.1", 0), 0)
    with contextlib.suppress(BlockingIOError):
        return bool(silent.recv(512))
    return False

rendezvous = types.SimpleNamespace(TCPStore=is_name_server_asked)
tcp_store.patch_store_creation(rendezvous)
print(rendezvous.TCPStore(host_name="192.0.2.1", is_master=True), is_name_server_asked())
"""


def test_only_the_stores_reverse_look_up_is_cut_short(tmp_path):
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
    setup = 'ip link set lo up && mount --bind resolv.conf /etc/resolv.conf && exec "$@"'
    isolated = ["unshare", "--net", "--mount", "sh", "-c", setup, "sh"]
    if subprocess.run([*isolated, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    printed = subprocess.check_output([*isolated, sys.executable, "-c", PROGRAM], cwd=tmp_path, text=True)
    assert printed == "False True\n"


LISTENING = """
import os, psutil, torch.distributed as dist

for _ in range(1 if "TORCHELASTIC_RUN_ID" in os.environ else 2):
    dist.init_process_group("gloo")
    own = dist.TCPStore("localhost", 0, is_master=True)
    own.set("key", "value")
    assert dist.TCPStore("localhost", own.port).get("key") == b"value"
    connections = psutil.Process().net_connections() + psutil.Process().parent().net_connections()
    sockets = [each.laddr for each in connections if each.status == "LISTEN"]
    assert {own.port, int(os.environ["MASTER_PORT"])} <= {port for _, port in sockets}
    print("listening on", *{ip for ip, _ in sockets})
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "flags",
    [
        ["python train.py"],
        ["--supervise", "python train.py"],
        pytest.param(["torchrun train.py"], marks=pytest.mark.soak),
        pytest.param(["torchrun --standalone train.py"], marks=pytest.mark.soak),
    ],
)
def test_a_local_jobs_stores_listen_on_loopback_alone(local, flags):
    (local.folder / "train.py").write_text(LISTENING)
    local.submit(*flags)
    log = local.cli("logs", "train", "-f").stdout
    assert {line for line in log.splitlines() if "listening" in line} == {"listening on 127.0.0.1"}, log
    local.cli("wait", "train")
