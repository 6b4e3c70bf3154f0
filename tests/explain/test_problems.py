"""`get`, `wait` and `run` show a line of `why`, and do their own work whatever becomes of that."""

import threading

import pytest

from tests.support.manifests import job, role
from torchrelay.cli import main, problems
from torchrelay.client import diagnosis


def failed(local, name, script):
    local.client.create(job(name, master=role(["sh", "-c", script], policy="Never")))
    return local.client.wait(name)


@pytest.mark.parametrize("fate", ["hangs", "raises"])
def test_commands_outlive_their_diagnosis(local, monkeypatch, capsys, fate):
    message, over = failed(local, "train", "exit 3").message, threading.Event()

    def diagnose(*_):
        if fate == "hangs":
            over.wait()
        raise KeyError("odd")

    monkeypatch.setattr(diagnosis, "diagnose", diagnose)
    monkeypatch.setattr(problems, "_TIMEOUT_SECONDS", 0.05)
    try:
        assert (main(["get", "train"]), main(["wait", "train"])) == (0, 1)
    finally:
        over.set()
    shown = capsys.readouterr()
    assert ("FAILED" in shown.out, "Why:" in shown.out) == (True, False)
    assert shown.err == f"torchrelay: {message}\n"


def test_wait_ends_with_the_jobs_own_message_and_adds_only_news(local, capsys):
    bare, telling = failed(local, "bare", "exit 3"), failed(local, "telling", "echo 'KeyError: lr'; exit 3")
    assert (main(["wait", "bare"]), main(["wait", "telling"])) == (1, 1)
    assert bare.message.startswith("PyTorchJob bare has failed: ")
    assert [line.removeprefix("torchrelay: ") for line in capsys.readouterr().err.splitlines()] == [
        bare.message,
        "job telling has failed: pod telling-master-0 exited with code 3, after KeyError: lr",
        telling.message,
    ]
