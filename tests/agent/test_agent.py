"""The agent by itself, on the oldest Python that it promises to run on when there is one."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.support import CHECKOUT
from torchrelay import wire
from torchrelay.agent import processes


def oldest_python():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [*pyenv.glob("versions/3.8*/bin/python"), shutil.which("python3.8")]
    works = (
        each
        for each in candidates
        if each and not subprocess.run([each, "-V"], capture_output=True).returncode
    )
    return next(works, sys.executable)


PYTHON = oldest_python()


def run_agent(script, *, group=None, then=None):
    """What the agent reports, and what its ranks print. With `then`, that is sent after their first line."""
    ours, theirs = socket.socketpair()
    command = [PYTHON, "-S", "-B", "-m", "torchrelay.agent", str(theirs.fileno())]
    with (
        ours,
        theirs,
        subprocess.Popen(command, cwd=CHECKOUT / "src", pass_fds=[theirs.fileno()], stdout=PIPE) as agent,
    ):
        theirs.close()
        ours.sendall(wire.encode(wire.Start(["sh", "-c", script], {"PATH": os.defpath}, "/", group)))
        if then:
            agent.stdout.readline()
            ours.sendall(wire.encode(then))
        return wire.decode(ours.makefile("rb").readline()), agent.stdout.read().decode()


GROUP = wire.Group("run", pod_rank=1, pods=2, ranks_per_pod=2, master_host="127.0.0.1", master_port=1)
IDLE = "while :; do sleep 0.05; done"


def test_each_rank_gets_its_number():
    ended, output = run_agent("echo $RANK/$WORLD_SIZE", group=GROUP)
    assert (ended, sorted(output.split())) == (wire.Ended(0), ["2/4", "3/4"])


def test_one_ranks_failure_ends_the_others():
    assert run_agent(f"test $RANK = 3 && exit 5; {IDLE}", group=GROUP)[0] == wire.Ended(5, "rank 3")


def test_a_signal_is_named():
    assert run_agent("kill -SEGV $$")[0] == wire.Ended(139, "killed by SIGSEGV")


def test_stop_signals_first_and_kills_after_the_grace():
    script = f"trap 'echo saved; exit 0' TERM; echo ready; {IDLE}"
    assert run_agent(script, then=wire.Stop(60)) == (wire.Ended(0), "saved\n")
    assert run_agent(f"trap '' TERM; echo ready; {IDLE}", then=wire.Stop(0.1))[0].exit_code == 137


@pytest.mark.skipif(sys.platform != "linux", reason="compares with /proc")
def test_ps_finds_the_same_descendants_as_proc():
    with subprocess.Popen(["sh", "-c", "sh -c 'echo $$; read _'; :"], stdin=PIPE, stdout=PIPE) as child:
        grandchild = int(child.stdout.readline())
        for parents in (processes.parents_from_proc(), processes.parents_from_ps()):
            assert {child.pid, grandchild} <= set(processes.descendants(os.getpid(), parents))


def test_a_message_of_another_version_is_refused():
    with pytest.raises(ValueError, match="version 2"):
        wire.decode(b'{"version": 2, "type": "Stop", "grace_seconds": 1}')
