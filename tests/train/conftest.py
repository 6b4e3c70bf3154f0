import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.lab import tools
from tests.train.launcher import Attempt, host_store
from tests.train.s3 import Server, client_variables
from torchrelay.agent.snapshots import SnapshotMemory
from torchrelay.protocol.variables import SNAPSHOT_DIRECTORY_VARIABLE, SNAPSHOT_FILES_VARIABLE


def use_s3_at(port, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in client_variables(port).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    program = tools.FOLDER / "bin/minio"
    if not program.exists():
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("no S3 server: run `python -m tests.lab install`")
    server = Server(program, tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The running server, with this process and its ranks pointed at it."""
    use_s3_at(s3_server.port, monkeypatch)
    s3_server.start()
    return s3_server


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def memory():
    """An agent's memory for up to four ranks. `env` gives it to an attempt, and `files` are its paths."""
    snapshots = SnapshotMemory(print)
    files = snapshots.paths(4)
    env = {SNAPSHOT_FILES_VARIABLE: os.pathsep.join(files), SNAPSHOT_DIRECTORY_VARIABLE: snapshots.directory}
    yield SimpleNamespace(files=list(map(Path, files)), directory=Path(snapshots.directory), env=env)
    snapshots.remove_directory()
    snapshots.close()


@pytest.fixture
def launch(tmp_path, folder):
    """Starts `script(folder=..., **arguments)` on each rank: by default, as the job's next attempt."""
    attempts, store = [], host_store()

    def start(script, size=1, *, job="job-a", attempt=None, env=None, **arguments):
        number = len(attempts) + 1
        started = Attempt(
            tmp_path / f"attempt-{number}",
            script,
            size,
            {"folder": folder, **arguments},
            port=store.port,
            job=job,
            attempt=attempt or number,
            env=env or {},
        )
        attempts.append(started)
        return started

    yield start
    for each in attempts:
        each.kill()
