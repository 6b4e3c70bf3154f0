"""The agent's part in a job's record and its results."""

import json
import random
import signal
import socket
import threading

import pytest

from tests.agent.harness import PYTHON, TORCH_PYTHON
from tests.agent.test_setup import ship
from tests.support import until
from tests.train.s3 import client_variables
from torchrelay.agent.logs import recorder as recording
from torchrelay.agent.logs.recorder import Recorder
from torchrelay.agent.secrets import SecretMasker
from torchrelay.protocol.launch import DURABLE_VARIABLE, AgentSettings
from torchrelay.protocol.log_markers import LogSource

SECRET = "correct-horse-battery"


def recorder_in(folder):
    settings = AgentSettings("uid", "", 0, "", record=str(folder), pod_name="pod")
    return Recorder(settings, "0123abcd", ["train", f"--token={SECRET}"], SecretMasker([SECRET]))


def lines_in(folder):
    data = b"".join(each.read_bytes() for each in sorted(folder.glob("*/log-*")))
    return [tuple(line.split(b" ", 3)[1:]) for line in data.split(b"\n")[:-1]]


@pytest.mark.parametrize("seed", range(10))
def test_lines_are_whole_and_masked_however_they_arrive(tmp_path, seed):
    chance, recorder = random.Random(seed), recorder_in(tmp_path)
    recorder.start(print)
    bar = (b"x" * chance.randrange(900, 999) + SECRET.encode()) * 300
    streams = {rank: b"a %s b\n\xff\n%s\nunfinished" % (SECRET.encode(), bar) for rank in (0, 1)}
    left = dict(streams)
    while left := {rank: data for rank, data in left.items() if data}:
        rank, size = chance.choice([*left]), chance.choice([3, 997, 5000])
        recorder.add(1, LogSource(1, rank), left[rank][:size])
        left[rank] = left[rank][size:]
    recorder.set_status('{"conditions": []}')
    assert recorder.close() == ""
    for rank in (b"0", b"1"):
        first, second, *pieces, last = (text for _, author, text in lines_in(tmp_path) if author == rank)
        assert (first, second, last) == (b"a *** b", b"\xff", b"unfinished")
        assert b"".join(pieces).replace(b"x", b"") == b"***" * 300
        assert b"".join(pieces).count(b"x") == bar.count(b"x")
    assert json.loads((tmp_path / "pod_0123abcd/job.json").read_text())["command"] == ["train", "--token=***"]


def test_a_long_log_keeps_its_beginning_and_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "HEAD_BYTES", 1 << 20)
    monkeypatch.setattr(recording, "TAIL_BYTES", 3 << 20)
    recorder = recorder_in(tmp_path)
    for number in range(10_000):
        recorder.add(1, LogSource(1, 0), b"%d %s\n" % (number, b"x" * 1000))
    assert recorder.close() == ""
    numbers = [int(text.split()[0]) for *_, text in lines_in(tmp_path)]
    assert (numbers[0], numbers[-1]) == (0, 9999)
    assert 3000 < len(numbers) < 4600


def test_what_was_printed_while_the_store_was_away_is_written_once_it_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_WRITE_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(recording, "_WARN_AFTER_SECONDS", 0)
    (tmp_path / "store").touch()
    recorder, warned = recorder_in(tmp_path / "store"), threading.Event()
    recorder.start(lambda _: warned.set())
    recorder.add(1, LogSource(1, 0), b"meanwhile\n")
    until(warned.is_set)
    (tmp_path / "store").unlink()
    assert until(lambda: lines_in(tmp_path / "store")) == [(b"1", b"0", b"meanwhile")]
    assert recorder.close() == ""


@pytest.mark.slow
def test_a_store_that_never_answers_holds_up_no_rank_and_no_restart(pod):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        script = "for _ in range(50_000): print('x' * 1000)"
        agent = pod(
            [PYTHON, "-c", script],
            env=client_variables(silent.getsockname()[1]),
            python=TORCH_PYTHON,
            record="s3://bucket/record",
            pod_name="pod",
        )
        agent.run()
        with silent.accept()[0]:
            agent.run()
    agent.process.send_signal(signal.SIGTERM)
    assert agent.process.wait() == 0
    assert "job's record" in agent.stderr


RESULTS = """
import os, pathlib
def write(name, text="new"):
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(text)
for name in ("out/ckpt.pt", "edited.txt", "model.pt", ".env", "env/pyvenv.cfg", ".cache/x", "volume/x"):
    write(name)
write(os.environ["TORCHRELAY_OUTPUT"] + "/model.pt", "saved by the script")
for name, target in {"last": "out/ckpt.pt", "passwd": "/etc/passwd", "up": "..", "key": ".env"}.items():
    os.symlink(target, name)
"""


def shipped(pod, tmp_path, script, output):
    (code := tmp_path / f"code-{random.getrandbits(32)}").mkdir()
    env = ship(code, {"train.py": script, "edited.txt": "old", "same.txt": "old"})
    words = f'export {DURABLE_VARIABLE}="$PWD/volume"; exec "$@"'
    return pod(
        [PYTHON, "train.py"],
        env=env | {"TORCHRELAY_OUTPUT": str(output)},
        prefix=["sh", "-c", words, "sh"],
        record=str(tmp_path / "record/uid"),
        pod_name="pod",
        warm_start=False,
    )


def contents(folder):
    return {str(each.relative_to(folder)): each.read_text() for each in folder.rglob("*") if each.is_file()}


def test_results_replace_earlier_results_but_nothing_that_the_script_saved(pod, tmp_path):
    output = tmp_path / "output"
    shipped(pod, tmp_path, RESULTS, output).run()
    expected = dict.fromkeys(["out/ckpt.pt", "edited.txt", "last", "pod-0/model.pt"], "new")
    assert contents(output) == expected | {"model.pt": "saved by the script"}
    shipped(pod, tmp_path, RESULTS.replace('"new"', '"newer"'), output).run()
    assert contents(output) == dict.fromkeys(expected, "newer") | {"model.pt": "saved by the script"}


def test_a_pod_that_is_stopped_copies_its_results(pod, tmp_path):
    script = "import time\nopen('log.txt', 'w').write('so far')\nprint('ready', flush=True)\ntime.sleep(600)"
    agent = shipped(pod, tmp_path, script, tmp_path / "output")
    agent.start()
    agent.lines(1)
    agent.process.send_signal(signal.SIGTERM)
    assert agent.process.wait() == 143
    assert contents(tmp_path / "output") == {"log.txt": "so far"}


def test_results_that_no_output_takes_are_reported(pod, tmp_path):
    agent = shipped(pod, tmp_path, "open('model.pt', 'w').close()", "gs://bucket/runs")
    agent.start()
    assert "add fsspec" in agent.over().results_problem
