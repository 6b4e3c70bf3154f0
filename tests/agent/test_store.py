"""The store's creation asks no name server, and everything else still does."""

import subprocess
import sys

import pytest

PROGRAM = """
import contextlib, ctypes, socket, types
from torchrelay.agent.rank import store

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
store.hasten(rendezvous)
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
