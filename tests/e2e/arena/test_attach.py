"""`attach`, from a real terminal and from pipes, on both backends."""

import termios

import pexpect
import pytest

from tests.support.backends import ARENA


@pytest.fixture
def running(backend):
    backend.submit("--workers=2", "-e", "GREETING=hello", "trap exit TERM; sleep 600 & wait")
    backend.until_pods({"master-0": "Running", "worker-0": "Running"})
    return backend


def test_a_terminal_has_its_size_follows_resizes_and_passes_ctrl_c(running):
    shell = pexpect.spawn(
        ARENA, ["attach", "train", "-i", "train-worker-0"], dimensions=(31, 101), timeout=60
    )
    try:
        shell.sendline(
            'echo "$GREETING-$RANK"; until test "$(stty size)" = "31 101"; do sleep 0.05; done; echo SI"ZED"'
        )
        shell.expect_exact("hello-1")
        shell.expect_exact("SIZED")
        shell.setwinsize(40, 120)
        shell.sendline(
            'until test "$(stty size)" = "40 120"; do sleep 0.05; done; '
            "sh -c 'echo RE\"SIZED\"; exec sleep 600'"
        )
        shell.expect_exact("RESIZED")
        shell.sendintr()
        shell.expect(r"[#$] ")
        shell.sendline("exit 7")
        shell.expect(pexpect.EOF)
        assert termios.tcgetattr(shell.child_fd)[3] & termios.ECHO
    finally:
        shell.close(force=True)
    assert shell.exitstatus == 7


def test_pipes_keep_their_streams_apart_and_end(running):
    done = running.arena(
        "attach", "train", "--", "sh", "-c", "cat; echo problem >&2; exit 3", input="é\n" * 50_000, code=3
    )
    assert (done.stdout, done.stderr) == ("é\n" * 50_000, "problem\n")
    assert "no-such-program" in running.arena("attach", "train", "no-such-program", input="", code=1).stderr
    assert "use one of" in running.arena("attach", "train", "-c", "other", code=1).stderr


def test_a_pod_that_has_ended_cannot_be_entered(local):
    local.submit("true")
    local.arena("wait", "train")
    assert "is Completed" in local.arena("attach", "train", code=1).stderr
