"""Which directories a Session takes, and which it refuses on every rank."""

import errno
import json
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

from tests.support import until
from tests.train.scripts import counting, refusal_of
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.train import FolderRefused, Session, Superseded
from torchrelay.train.checkpoint import manager
from torchrelay.train.runtime.config import AttemptInfo
from torchrelay.train.storage import directory
from torchrelay.train.storage.directory import DirectoryLease, Heartbeat

PLAIN_TORCHRUN = {"TORCHRELAY_SAVE_GRACE": None, "TORCHRELAY_BOARD": None}


def on_own_disk(folder):
    own = folder / str(dist.get_rank())
    own.mkdir(parents=True)
    manager._SECONDS_TO_APPEAR = 0.1
    counting(own, steps=1)


def test_a_directory_on_each_pods_own_disk_is_refused(launch):
    error = refusal_of(launch(on_own_disk, 3))
    assert "rank 1 does not see" in error
    assert "--data" in error


def test_a_directory_that_dies_with_its_pod_is_refused_before_it_is_made(launch, folder):
    assert "--data" in refusal_of(launch(counting, 2, env={"TORCHRELAY_DURABLE": ""}))
    assert not folder.exists()


@pytest.mark.parametrize(
    ("path", "durable"),
    [
        pytest.param("data", True, id="the volume itself"),
        pytest.param("data/new/run", True, id="under a volume"),
        pytest.param("into/run", True, id="a link into a volume"),
        pytest.param("data/out/run", False, id="a link out of a volume"),
        pytest.param("data2/run", False, id="a name that only begins alike"),
        pytest.param("data/../run", False, id="dots that lead out"),
    ],
)
def test_a_directory_is_durable_by_its_real_path(tmp_path, monkeypatch, path, durable):
    (tmp_path / "data").mkdir()
    (tmp_path / "into").symlink_to(tmp_path / "data")
    (tmp_path / "data/out").symlink_to(tmp_path)
    monkeypatch.setenv("TORCHRELAY_DURABLE", f"/elsewhere{os.pathsep}{tmp_path / 'data'}")
    if durable:
        directory.DirectoryStore(tmp_path / path).require_durable()
    else:
        with pytest.raises(FolderRefused, match="would die with the pod"):
            directory.DirectoryStore(tmp_path / path).require_durable()


def test_a_directory_that_cannot_be_made_is_refused(launch, folder):
    folder.touch()
    assert "cannot keep checkpoints in" in refusal_of(launch(counting, 2))


@pytest.mark.parametrize(
    ("first", "second"),
    [pytest.param("job-a", "job-b", id="two jobs"), pytest.param("none", "none", id="torchrun's default id")],
)
def test_a_live_jobs_directory_is_refused_and_a_dead_ones_is_taken(launch, folder, first, second):
    live = launch(counting, job=first, attempt=2, save_every="10ms")
    until(lambda: live.progress[0].read().saved_step)
    assert "is in use by" in refusal_of(launch(counting, 2, job=second, attempt=3))
    live.wait_for_step(live.progress[0].read().step + 1)
    live.kill()
    heir = launch(counting, job=second, attempt=1, steps=0).ends_with(0)
    assert heir.notes("resumed")[0] >= live.progress[0].read().saved_step


def test_a_new_jobs_first_attempt_outranks_a_finished_jobs_last(launch, folder):
    launch(counting, job="job-a", attempt=7, steps=2).ends_with(0)
    launch(counting, job="job-b", attempt=1, steps=3, keep=1).ends_with(0)
    assert [name.step for name in checkpoints_in(folder)] == [3]


def test_an_attempt_that_starts_late_is_refused_unless_its_id_may_be_a_reused_one(launch):
    launch(counting, attempt=3, steps=2).ends_with(0)
    assert "taken over by attempt 3" in launch(counting, attempt=2, steps=3).errors()[0]
    launch(counting, attempt=1, steps=3, env=PLAIN_TORCHRUN).ends_with(0)


def test_of_jobs_that_start_together_one_gets_the_directory(launch):
    jobs = [launch(counting, job=f"job-{number}") for number in range(4)]
    until(lambda: all(job.notes("resumed") or job.notes("error") for job in jobs))
    assert sum(len(job.notes("resumed")) for job in jobs) == 1


def test_a_holder_on_another_machine_is_judged_by_its_heartbeat(launch, folder, monkeypatch):
    live = launch(counting)
    live.wait_for_step(1)
    record = folder / ".claim-0001/holder.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"lock_scope": "another machine"}))
    take = partial(DirectoryLease, folder, AttemptInfo("job-b", 1, supervised=True))
    with pytest.raises(FolderRefused, match="in use by job job-a"):
        take()

    os.kill(live.processes[0].pid, signal.SIGSTOP)
    monkeypatch.setattr(directory, "DEAD_AFTER_SECONDS", 0.2)
    take().release()
    assert not record.exists()


@pytest.mark.parametrize("full", [False, True])
def test_a_lease_is_published_before_older_work_is_deleted_unless_the_disk_is_full(folder, monkeypatch, full):
    older, published = DirectoryLease(folder, AttemptInfo("job", 1, supervised=True)), []
    revoke = directory._revoke

    def watched_revoke(*arguments):
        published.append((folder / ".claim-0002").exists())
        revoke(*arguments)
        with pytest.raises(Superseded):
            older.require_newest()

    def heartbeat(*arguments):
        if full and not published:
            raise OSError(errno.ENOSPC, "full")
        return Heartbeat(*arguments)

    monkeypatch.setattr(directory, "_revoke", watched_revoke)
    monkeypatch.setattr(directory, "Heartbeat", heartbeat)
    DirectoryLease(folder, AttemptInfo("job", 2, supervised=True)).release()
    older.release()
    assert published == ([False, True] if full else [True])


def test_only_the_last_checkpoints_are_kept_and_the_users_files_stay(launch, folder):
    (folder / "checkpoint-500").mkdir(parents=True)
    launch(counting, steps=7, save_every=2, keep=3).ends_with(0)
    assert [name.step for name in checkpoints_in(folder)] == [7, 6, 4]
    assert (folder / "checkpoint-500").exists()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [({"width": 5}, "model does not fit the one in"), ({"totals": {}}, "holds no totals")],
)
def test_another_trainings_checkpoint_is_refused(launch, change, complaint):
    launch(counting, steps=1).ends_with(0)
    assert complaint in refusal_of(launch(counting, 2, **change))


def with_fsdp1(folder):
    Session(folder, model=FullyShardedDataParallel(torch.nn.Linear(2, 2), device_id=torch.device("cpu")))


def test_fsdp1_is_refused_on_every_rank(launch):
    assert all("use fully_shard" in error for error in launch(with_fsdp1, 2).errors())


@pytest.mark.parametrize(
    ("mount", "url"),
    [
        ("my-bucket {} fuse.gcsfuse rw 0 0", "gs://my-bucket/run"),
        ("mountpoint-s3 {} fuse rw 0 0", "s3://BUCKET/run"),
    ],
)
def test_a_mounted_bucket_that_cannot_rename_a_directory_names_the_url(tmp_path, monkeypatch, mount, url):
    def rename(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    (tmp_path / "mounts").write_text(f"/dev/root / ext4 rw 0 0\n{mount.format(tmp_path.resolve())}\n")
    monkeypatch.setattr(directory, "_MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(FolderRefused, match=f"cannot rename a directory .* use the URL {url} "):
        Session(tmp_path / "run").__enter__()
