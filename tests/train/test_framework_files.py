"""The checkpoints under both callbacks, with plain files for a framework's."""

import secrets
import tempfile
import threading
from pathlib import Path

import pytest
from fsspec.implementations.memory import MemoryFile

from tests.train.launcher import note
from torchrelay.train import FolderRefused, Superseded
from torchrelay.train.checkpoint.framework_files import FrameworkCheckpoints
from torchrelay.train.checkpoint.manager import ResumeOptions
from torchrelay.train.storage import retry


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return f"memory://{secrets.token_hex(4)}"


def checkpoints_at(place, **options):
    return FrameworkCheckpoints(place, lambda each: (each / "weights").exists(), ResumeOptions.of(**options))


def writing(text):
    return lambda draft: (draft / "weights").write_text(text)


def test_an_upload_may_take_longer_than_a_request(url, monkeypatch):
    is_slow, write = threading.Event(), MemoryFile.write

    def write_slowly(file, data):
        if data == b"large":
            is_slow.wait(10)
        return write(file, data)

    monkeypatch.setenv("TORCHRELAY_STORAGE_PATIENCE", "1s")
    monkeypatch.setattr(retry, "QUIET_SECONDS", 0.3)
    monkeypatch.setattr(retry, "say", lambda _: is_slow.set())
    monkeypatch.setattr(MemoryFile, "write", write_slowly)
    checkpoints = checkpoints_at(url)
    with checkpoints.opened(None, None):
        checkpoints.save(1, writing("large"), {})
    assert (checkpoints.last() / "weights").read_text() == "large"


def test_an_older_attempt_on_the_same_machine_leaves_a_newer_ones_draft_alone(url, monkeypatch):
    older, newer = checkpoints_at(url), checkpoints_at(url)

    def write_while_the_older_saves(draft):
        writing("newer")(draft)
        with pytest.raises(Superseded):
            older.save(5, writing("older"), {})
        draft.mkdir(parents=True, exist_ok=True)  # As the frameworks do.
        (draft / "optimizer").touch()

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    with older.opened(None, None):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
        with newer.opened(None, None):
            newer.save(5, write_while_the_older_saves, {})
    assert (newer.last() / "weights").read_text() == "newer"


def save_a_shard_each(folder):
    tempfile.tempdir = None  # The imports chose one before TMPDIR was set.
    checkpoints = checkpoints_at(folder)

    def write(draft):
        note("draft", str(draft))
        (draft / f"shard-{checkpoints.manager.ranks.rank}").write_text("shard")

    with checkpoints.opened(None, None):
        checkpoints.save(1, write, {})
    note("files", sorted(each.name for each in checkpoints.last().iterdir()))


def test_all_ranks_have_one_draft_since_sharded_strategies_take_rank_0s_path(launch, s3, tmp_path):
    attempt = launch(save_a_shard_each, 2, folder=s3.new_bucket(), env={"TMPDIR": tmp_path}).ends_with(0)
    assert attempt.notes("draft", 0) == attempt.notes("draft", 1)
    for rank in (0, 1):
        assert attempt.notes("files", rank) == [["shard-0", "shard-1", "torchrelay.json"]]


def test_pruning_leaves_what_is_not_the_frameworks(folder):
    for name in ("checkpoint-100/notes", "checkpoint-200/weights"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).touch()
    checkpoints = checkpoints_at(folder, keep=1)
    with checkpoints.opened(None, None):
        assert checkpoints.load() == folder / "checkpoint-200"
        checkpoints.save(1, writing("new"), {})
    assert sorted(each.name for each in folder.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-100"]


def test_a_url_that_went_through_pathlib_is_not_taken_for_a_directory():
    with pytest.raises(FolderRefused, match="as a string") as refusal:
        checkpoints_at(Path("s3://key:secret@bucket/run") / "checkpoints")
    assert "secret" not in str(refusal.value)
