import pytest

from tests.train.launcher import Attempt, host_store


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoints"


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
