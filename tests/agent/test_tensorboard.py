"""TensorBoard's files reach its pod."""

import shutil
import threading
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support import until
from torchrelay.agent.logs import tensorboard
from torchrelay.agent.logs.tensorboard import EventFileReceiver, EventFileSender

EVENTS = "run 1/events.out.tfevents.1.é"


@pytest.fixture
def receiver(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "_PAUSE_SECONDS", 0.02)
    (tmp_path / "pod/run 1").mkdir(parents=True)
    with EventFileReceiver(str(tmp_path / "board"), "sesame", ("127.0.0.1", 0)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def contents(folder):
    return {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_files_arrive_as_they_grow_and_again_at_a_new_receiver_but_checkpoints_do_not(receiver, tmp_path):
    pod, large = tmp_path / "pod", bytes(range(256)) * 10_000
    (pod / EVENTS).write_bytes(large)
    (pod / "projector_config.pbtxt").write_bytes(b"a long first version")
    (pod / "last.ckpt").write_bytes(b"weights")
    sender = EventFileSender(str(pod), "127.0.0.1", "sesame", receiver.server_address[1])
    expected = {EVENTS: large, "projector_config.pbtxt": b"a long first version"}
    until(lambda: contents(receiver.logdir) == expected)
    shutil.move(receiver.logdir, tmp_path / "lost")
    until(lambda: contents(receiver.logdir) == expected)

    with (pod / EVENTS).open("ab") as file:
        file.write(b"last step")
    (pod / "projector_config.pbtxt").write_bytes(b"short")
    assert sender.finish() == ""
    assert contents(receiver.logdir) == {EVENTS: large + b"last step", "projector_config.pbtxt": b"short"}


def test_only_the_job_may_write_and_only_below_the_log_directory(receiver, tmp_path):
    def status(target, token):
        with closing(HTTPConnection(*receiver.server_address)) as connection:
            connection.request("PUT", target, b"x", {"Authorization": tensorboard._password(token)})
            return connection.getresponse().status

    assert status("/a.tfevents?0", "another") == 401
    assert status("/%2E%2E/a.tfevents?0", "sesame") == 400
    assert contents(tmp_path) == {}
