"""`--hold`, `breakpoint()` and `debug`, in a real terminal."""

import json

import pexpect
import pytest

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import TORCHRELAY, refusal

RAISING = """
import os, time
def step(batch):
    loss = batch * 21
    if os.environ["RANK"] == "1":
        raise ValueError("bad batch")
    time.sleep(600)
step(2)
"""
STOPPING = """
import os
value = 1
if os.environ["RANK"] == "1":
    breakpoint()
value += 1
breakpoint() if value > 99 else None
print("value", value)
"""


def start(backend, tmp_path, monkeypatch, script, *flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(script)
    job = ["--name=train", f"--image={BASE_IMAGE}", "--workers=2", "--retry=0", "--detach"]
    backend.cli("run", *job, *flags, "train.py")


def until_paused(backend):
    until(
        lambda: (state := backend.job().supervision) and state.attempt and state.attempt.paused_ranks,
        "a pause",
    )


def terminal():
    child = pexpect.spawn(str(TORCHRELAY), ["debug", "train"], encoding="utf-8", timeout=90)
    child.expect_exact("(Pdb) ")
    return child


def ask(child, line):
    child.sendline(line)
    child.expect_exact("(Pdb) ")
    return child.before.splitlines()[-1]


def exit_code(child):
    child.expect(pexpect.EOF)
    return child.wait()


@pytest.mark.slow
def test_debug_opens_the_frame_that_raised_and_quitting_ends_the_hold(backend, tmp_path, monkeypatch):
    start(backend, tmp_path, monkeypatch, RAISING, "--hold=10m", "--hang-after=20s")
    until_paused(backend)
    why = json.loads(backend.cli("why", "train", "-o", "json").stdout)
    assert (why["kind"], why["command"]) == ("Paused", ["torchrelay", "debug", "train"])
    assert "choose from 1" in refusal("debug", "train", "--rank=0")

    child = terminal()
    assert ask(child, "p loss") == "42"
    assert "another debugger" in backend.cli("debug", "train", code=1, input="").stderr
    child.sendeof()
    assert exit_code(child) == 0
    child = terminal()
    assert ask(child, "print(batch)") == "2"
    child.sendline("quit")
    assert exit_code(child) == 0
    failed = backend.until_state("Failed")
    assert failed.supervision.last_cause.error == "ValueError: bad batch"
    assert "waits for a debugger" in refusal("debug", "train")


def test_when_the_hold_is_over_the_job_fails_and_its_pods_end(local, tmp_path, monkeypatch):
    start(local, tmp_path, monkeypatch, RAISING, "--hold=1s", "--no-warm-start")
    failed = local.until_state("Failed")
    assert all(each.pod.ended for each in failed.instances)
    assert "rank 1 is held for 1 s" in local.cli("logs", "train", "--all").stdout


def test_a_breakpoint_waits_and_the_training_goes_on_from_there(local, tmp_path, monkeypatch):
    start(local, tmp_path, monkeypatch, STOPPING, "--no-warm-start")
    until_paused(local)
    child = terminal()
    child.sendline("!value = 100")
    for _ in range(3):  # Into the second breakpoint.
        child.expect_exact("(Pdb) ")
        child.sendline("next")
    child.expect_exact("(Pdb) ")
    child.sendline("continue")
    assert exit_code(child) == 0
    local.cli("wait", "train")
    assert "value 101" in local.cli("logs", "train", "--rank=1").stdout
