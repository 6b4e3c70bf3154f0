"""The agent keeps its ranks' snapshots from one attempt to the next, and no longer."""

import os
from pathlib import Path

import pytest

from tests.agent.harness import IDLE, PYTHON
from torchrelay.agent.snapshots import SnapshotMemory
from torchrelay.protocol import resources

APPEND = """
import os
for path in filter(None, os.environ["TORCHRELAY_SNAPSHOT_FILES"].split(":")[:1]):
    with open(path, "r+") as file:
        found = file.read()
        file.write(os.environ["TORCHRELAY_ATTEMPT"])
    print("found", repr(found))
print("done")
"""


def test_a_rank_finds_what_the_attempt_before_it_left(script):
    agent = script(APPEND)

    def found(**assignment):
        return agent.run(lines=2, takes_snapshots=True, **assignment)[0]

    assert [found(), found(), found()] == ["found ''", "found '1'", "found '12'"]
    assert found(discard_snapshots="it was told to") == "found ''"
    agent.attempt += 1
    agent.stop()
    assert found() == "found ''"
    assert agent.run(lines=1) == ["done"]
    for reason in ("it was told to", "the job went on without this pod"):
        assert f"discarding the snapshots in memory, because {reason}" in agent.stderr


def test_the_directory_for_a_frameworks_files_ends_with_the_attempt(script):
    text = "import os; os.makedirs(path := os.environ['TORCHRELAY_SNAPSHOT_DIRECTORY'] + '/a'); print(path)"
    agent = script(f"{text}\n{IDLE}")
    agent.start()
    path = Path(agent.lines(1)[0])
    assert path.exists()
    agent.stop()
    agent.over()
    assert not path.parent.exists()


def test_every_process_of_a_launcher_gets_its_files(pod):
    count = "import os; print(len(os.environ['TORCHRELAY_SNAPSHOT_FILES'].split(':')))"
    agent = pod([PYTHON, "train.py"], {"train.py": count}, nproc_per_node="3")
    assert agent.run(lines=3, takes_snapshots=True) == ["6"] * 3


@pytest.mark.parametrize("pool", ["memory_left", "machine_memory_left"])
def test_it_takes_the_memory_back_when_little_is_left(monkeypatch, pool):
    said = []
    memory = SnapshotMemory(said.append)
    path = Path(memory.paths(1)[0])
    with path.open("r+b", buffering=0) as file:
        file.write(b"a snapshot")
        memory.relieve_pressure()
        assert not said
        monkeypatch.setattr(resources, pool, lambda: resources.SPARE_BYTES - 1)
        memory.relieve_pressure()
        assert os.fstat(file.fileno()).st_size == 0
        with pytest.raises(PermissionError):
            file.write(b"the next")
    with pytest.raises(PermissionError):
        path.write_bytes(b"a later Session's")
    memory.close()
    assert said == ["discarding the snapshots in memory, because the training needs their memory"]
