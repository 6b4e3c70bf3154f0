"""On a real S3 server, a Session keeps the promises that it makes on a directory."""

import itertools
import json
import os
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem

from tests.support import CHECKOUT, until
from tests.train import test_faults, test_resizing
from tests.train.launcher import signal_self, wait_until_exists
from tests.train.s3 import SECRET, committed_in, path_at
from tests.train.scripts import counting, regression
from tests.train.test_directories import refusal_of
from torchrelay.protocol.checkpoints import CheckpointName, Manifest, checkpoints_in
from torchrelay.train import FolderRefused, Session, Superseded
from torchrelay.train.runtime.config import AttemptInfo
from torchrelay.train.storage import bucket, retry
from torchrelay.train.storage.bucket import BucketLease, BucketStore
from torchrelay.train.storage.remote import RemotePath

pytestmark = pytest.mark.xdist_group("s3")  # One server serves them all.
soak = partial(pytest.param, marks=pytest.mark.soak)


@pytest.fixture
def folder(s3):
    return f"{s3.new_bucket()}/runs/a [1]*"  # fsspec takes such names for patterns, given the chance.


@pytest.fixture
def root(folder):
    return path_at(folder)


def steps_in(root):
    return [name.step for name in committed_in(root)]


def assert_tidy(root):
    """Only whole checkpoints, one lease, and the empty marks of what is discarded."""
    assert checkpoints_in(root) == committed_in(root)
    assert not list((root / ".unfinished").iterdir())
    assert len([each for each in root.iterdir() if each.name.startswith(".claim")]) == 1


def train_here(folder, steps, **options):
    """In the test's process. Returns the step that it resumed from."""
    done = torch.zeros(())
    with Session(folder, done=done, **options) as session:
        resumed = session.step
        assert done == resumed
        for _ in session.steps(steps):
            done += 1
    return resumed


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([{}, {"sharded": True, "micro_batch": 3}] * 2, id="DDP and FSDP2 by turns"),
        soak([{}] * 4, id="DDP"),
        soak([{"sharded": True}] * 4, id="FSDP2"),
        soak([{"micro_batch": 2, "save_every": 2}] * 4, id="micro-batches and periodic saves"),
        soak([{"num_workers": 2, "save_every": 2}] * 4, id="loader workers are forked during saves"),
    ],
)
def test_two_three_one_two_ranks_train_as_one_does(launch, tmp_path, root, options):
    test_resizing.test_two_three_one_two_ranks_train_as_one_does(launch, tmp_path, options)
    assert len(steps_in(root)) == 3
    assert_tidy(root)


def before_change(number, action, setattr=setattr):
    """Does `action` just before that write or removal, counted from the next save's beginning."""
    counter, begun = itertools.count(), []

    def watching(method):
        def watched(path, *arguments):
            if path.parts[-2:-1] == (".unfinished",) and arguments:
                begun.append(path)
            if begun and not path.name.startswith("pulse") and next(counter) == number:
                action()
            return method(path, *arguments)

        return watched

    for name in ("write_bytes", "upload", "unlink"):
        setattr(RemotePath, name, watching(getattr(RemotePath, name)))


def dying_at(number, folder):
    before_change(number, partial(signal_self, signal.SIGKILL))


@pytest.mark.parametrize("numbers", [(3, 4, 7, 99), soak(range(99))], ids=["some", "all"])
def test_a_kill_before_any_change_of_a_save_leaves_a_checkpoint(launch, root, numbers):
    """The manifest is change 3, and the pruning begins with 5."""
    step = launch(counting, steps=1, keep=1).ends_with(0).notes("finished")[0]
    for number in numbers:
        attempt = launch(counting, steps=step + 1, keep=1, before=partial(dying_at, number))
        (code,) = attempt.exit_codes()
        assert attempt.notes("resumed") == [step]
        assert "damaged" not in attempt.log()
        step += number > 3
        assert steps_in(root)[0] == step
        if code != -signal.SIGKILL:
            break
    assert (code, steps_in(root)) == (0, [step])
    assert number > 9
    assert_tidy(root)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("rounds", [2, soak(30)])
def test_kills_at_random_moments_of_constant_saving_lose_no_commit(launch, root, rounds):
    launch(counting, steps=1, width=200_000).ends_with(0)
    test_faults.test_kills_at_random_moments_of_constant_saving_lose_no_commit(launch, rounds)
    assert_tidy(root)


def acquired(root, job, attempt):
    store = BucketStore(str(root))
    store.connect()
    store.acquire(AttemptInfo(job, attempt, supervised=True))
    return store


def save(store, serial):
    name = CheckpointName(store.lease.generation, serial, serial)
    try:
        store.begin(name)
        (store.draft(name) / "data").write_bytes(b"data")
        store.commit(name, Manifest("job", 1, 1, 0, {}, {}, {}))
        store.remove([each for each in store.checkpoints() if each.name < name])
    except Superseded:
        store.abandon(name)
        raise


@pytest.mark.parametrize("newer_saves", [False, soak(True)])
def test_an_older_attempts_late_changes_never_count(root, monkeypatch, newer_saves):
    """The newer attempt takes over between the older one's look and its change."""

    def take_over():
        newer = acquired(place, "job", 2)
        if newer_saves:
            save(newer, 1)
        newer.lease.release()
        seen.extend(committed_in(place))

    for number in range(6):
        place, seen = root / str(number), []
        older = acquired(place, "job", 1)
        save(older, 1)
        with monkeypatch.context() as patch:
            before_change(number, take_over, patch.setattr)
            with pytest.raises(Superseded):
                [save(older, serial) for serial in (2, 3)]
        older.lease.release()

        assert committed_in(place)[0] == seen[0]
        assert (place / str(seen[0]) / "data").read_bytes() == b"data"
        assert seen[0].step == (1 if newer_saves or number < 3 else 2)
        heir = acquired(place, "job", 3)
        heir.lease.release()
        assert committed_in(place)[0] == seen[0]
        assert_tidy(place)


@pytest.mark.soak
def test_a_cut_off_group_that_keeps_saving_is_stopped_on_every_rank(launch):
    test_faults.test_a_cut_off_group_that_keeps_saving_is_stopped_on_every_rank(launch, None)


def test_of_jobs_that_start_together_one_gets_the_place_until_its_heart_stops(root, monkeypatch):
    def take(job):
        with suppress(FolderRefused):
            return acquired(root, job, 1)

    monkeypatch.setattr(bucket, "HEARTBEAT_SECONDS", 0.2)
    with ThreadPoolExecutor() as pool:
        (winner,) = filter(None, pool.map(take, "abc"))
    with pytest.raises(FolderRefused, match="is in use by job"):
        BucketLease(root, AttemptInfo("d", 1, supervised=True))
    winner.lease.release()

    monkeypatch.setattr(bucket, "HEARTBEAT_SECONDS", 3600)
    monkeypatch.setattr(bucket, "DEAD_AFTER_SECONDS", 0.5)
    silent, heir = take("e"), take("f")
    with pytest.raises(Superseded):
        save(silent, 1)
    silent.lease.release()
    heir.lease.release()


def held_in_step(number, gate, session, step):
    if step == number:
        wait_until_exists(gate)


def test_a_store_that_goes_away_costs_neither_the_job_nor_a_checkpoint(launch, s3, root, tmp_path):
    gate = tmp_path / "gate"
    attempt = launch(counting, 2, steps=4, save_every=1, keep=4, each_step=partial(held_in_step, 1, gate))
    until(lambda: attempt.progress[0].read().saved_step == 1)
    s3.kill()
    gate.touch()
    until(lambda: attempt.progress[0].read().phase == "save: waiting for storage")
    waiting = attempt.progress[0].read()
    until(lambda: attempt.progress[0].read().phase_changes > waiting.phase_changes + 1)
    assert (waiting.step, waiting.saved_step) == (3, 1)
    s3.start()

    attempt.ends_with(0)
    assert f"{root} does not answer (Could not connect" in attempt.log()
    assert f"{root} answers again" in attempt.log()
    assert steps_in(root) == [4, 3, 2, 1]
    last = attempt.progress[1].read()
    assert (last.saved_place, last.phase) == (f"{root}/{committed_in(root)[0]}", "")
    assert_tidy(root)


@pytest.mark.soak
def test_outages_at_random_moments_of_large_saves_lose_no_save(launch, s3, root):
    chance, width = random.Random(0), 10_000_000  # Each rank's file is uploaded in parts.
    s3.kill()
    attempt = launch(counting, 2, width=width, save_every=1, keep=1)
    until(lambda: attempt.progress[0].read().phase == "load: waiting for storage")
    for _ in range(5):
        s3.start()
        attempt.wait_for_step((attempt.progress[0].read().step or 0) + 2)
        time.sleep(chance.random())
        s3.kill()
        until(lambda: any("waiting" in shared.read().phase for shared in attempt.progress))
    s3.start()
    attempt.processes[1].terminate()
    attempt.ends_with(143)
    assert "cannot save" not in attempt.log()
    assert test_faults.resumed_step(launch, width=width) == attempt.progress[0].read().step
    assert_tidy(root)


def quick_to_notice_silence(folder, part_seconds):
    retry.QUIET_SECONDS, retry._SLOWEST_TRANSFER_SECONDS = 1, part_seconds


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("width", "rounds", "part_seconds"), [(4, 1, 2), soak(10_000_000, 4, 15)])
def test_a_store_that_freezes_is_noticed_and_waited_for(launch, s3, root, width, rounds, part_seconds):
    """A busy machine takes several seconds for a part of the large state."""
    before = partial(quick_to_notice_silence, part_seconds=part_seconds)
    attempt = launch(counting, save_every=1, keep=1, width=width, before=before)
    for _ in range(rounds):
        attempt.wait_for_step((attempt.progress[0].read().step or 0) + 2)
        said = attempt.log().count("(silent for")
        s3.process.send_signal(signal.SIGSTOP)
        try:
            until(lambda said=said: attempt.log().count("(silent for") > said)
        finally:
            s3.process.send_signal(signal.SIGCONT)
    attempt.processes[0].terminate()
    assert "cannot save" not in attempt.ends_with(143).log()
    assert test_faults.resumed_step(launch, width=width) == attempt.progress[0].read().step


@pytest.mark.soak
def test_a_supervised_job_is_not_taken_for_hung_while_it_waits(local, s3, root):
    flags = ["--workers=2", "--hang-after=2s", "--save-grace=1s", f"--env=TORCHRELAY_OUTPUT={root}"]
    script = [CHECKOUT / "examples/resumable.py", "--backend=gloo", "--save-every=25"]
    local.cli("run", "--name=train", "--detach", *flags, *script)
    until(partial(steps_in, root))
    attempt = local.job().supervision.attempt.number
    s3.kill()
    until(lambda: local.cli("logs", "train").stdout.count("does not answer") > 1)  # A minute has passed.
    s3.start()
    local.cli("wait", "train")
    assert local.job().supervision.attempt.number == attempt
    assert steps_in(root)[0] == local.job().supervision.saved_step
    assert f"{root}/{committed_in(root)[0]}" in local.cli("get", "train").stdout


def test_retries_end_with_a_warning_for_a_periodic_save_and_an_error_for_the_last(launch, s3, root, tmp_path):
    gate, without_retries = tmp_path / "gate", {"TORCHRELAY_STORAGE_PATIENCE": "100ms"}
    attempt = launch(
        counting, steps=2, save_every=1, each_step=partial(held_in_step, 1, gate), env=without_retries
    )
    until(lambda: attempt.progress[0].read().saved_step == 1)
    s3.kill()
    gate.touch()
    (error,) = attempt.errors()
    assert error.startswith(f"CheckpointFailed: cannot save step 2 in {root}: {root} has not answered for")
    assert "training goes on, and the last checkpoint stands" in attempt.log()
    s3.start()
    assert steps_in(root) == [1]


def test_format_1_opens_in_a_bucket_and_a_buckets_copy_in_a_directory(launch, root, tmp_path):
    fixture, copy = Path(__file__).with_name("format-1"), tmp_path / "copy"
    (name,) = checkpoints_in(fixture)
    for file in (fixture / str(name)).iterdir():
        (root / str(name) / file.name).write_bytes(file.read_bytes())
    assert launch(regression, stop_in=9).ends_with(143).notes("resumed") == [name.step]

    for key in root.remote.call(lambda fs: fs.find(root.remote.root)):
        file = copy / os.path.relpath(key, root.remote.root)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(root.remote.call(lambda fs, key=key: fs.cat_file(key)))
    attempt = launch(regression, 2, folder=copy).ends_with(0)
    assert attempt.notes("resumed") == [10]
    expected = json.loads((fixture / "final-weights.json").read_text())
    assert attempt.notes("weights")[0] == pytest.approx(expected, abs=1e-5)


def test_damage_is_passed_over_and_never_taken_for_an_unfinished_save(folder, root, capsys):
    (root / "notes.txt").write_bytes(b"the user's")
    train_here(folder, 3, save_every=1)
    newest, middle, oldest = (root / str(name) for name in committed_in(root))
    (newest / "manifest.json").unlink()
    (middle / "__0_0.distcp").write_bytes((middle / "__0_0.distcp").read_bytes()[:-1] + b"!")
    assert train_here(folder, 3, save_every=None, keep=2) == 1
    said = capsys.readouterr().err
    assert f"{newest}: manifest.json is missing" in said
    assert f"{middle}: __0_0.distcp fails its checksum" in said
    assert steps_in(root) == [3, 1]

    for checkpoint in (oldest, root / str(committed_in(root)[0])):
        (checkpoint / "manifest.json").unlink()
    with pytest.raises(FolderRefused, match=r"every checkpoint in .* is damaged"):
        train_here(folder, 3)
    assert (root / "notes.txt").read_bytes() == b"the user's"


def test_the_parts_of_a_killed_upload_are_aborted(root):
    """MinIO lists uploads only by an object's whole name, and not by a prefix as S3 does."""
    bucket, key = f"{root.remote.root}/file".split("/", 1)

    def call(method, **arguments):
        return root.remote.call(lambda fs: fs.call_s3(method, Bucket=bucket, **arguments))

    call("create_multipart_upload", Key=key)
    assert call("list_multipart_uploads", Prefix=key)["Uploads"]
    (root / "file").abort_uploads()
    assert not call("list_multipart_uploads", Prefix=key).get("Uploads")


def each_in_its_own_place(folder):
    counting(f"{folder}/{dist.get_rank()}")


@pytest.mark.soak
def test_ranks_that_do_not_share_the_place_are_refused(launch):
    assert "rank 1 does not see" in refusal_of(launch(each_in_its_own_place, 2))


@pytest.mark.parametrize(
    ("url", "variables", "complaint"),
    [
        ("{folder}", {"AWS_SECRET_ACCESS_KEY": f"not-{SECRET}"}, "credentials are missing or refused"),
        ("{folder}", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
        ("s3://no-such-bucket/run", {}, "bucket does not exist"),
        (f"s3://key:{SECRET}@bucket/run", {}, "in s3://bucket/run: .*Invalid bucket name"),
        ("s3://", {}, "names no bucket"),
        ("simplecache::{folder}", {}, "leave out the cache"),
        ("{folder}", {"TORCHRELAY_STORAGE_PATIENCE": "2h"}, "30m is the most"),
        ("memory://run", {"TORCHRELAY_DURABLE": "/data"}, "would die with the pod"),
    ],
)
def test_what_no_retry_can_fix_is_refused_in_one_line(folder, monkeypatch, url, variables, complaint):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(FolderRefused, match=complaint) as caught:
        train_here(url.format(folder=folder), 1)
    assert "\n" not in str(caught.value)
    assert SECRET not in f"{caught.value} {caught.value.__cause__}"


def without_s3fs(folder):
    sys.modules["s3fs"] = None


def test_a_missing_driver_is_named_on_every_rank(launch):
    assert "no driver for s3://: install s3fs" in refusal_of(launch(counting, 2, before=without_s3fs))


class Disk(LocalFileSystem):
    """Like SFTP or HDFS, it has real folders and is not asynchronous."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("disk://"))


def test_a_driver_with_real_directories_works_and_leaves_no_empty_checkpoints(tmp_path):
    fsspec.register_implementation("disk", Disk, clobber=True)
    assert [train_here(f"disk://{tmp_path}/run", steps, save_every=1, keep=1) for steps in (2, 3)] == [0, 2]
    assert [name.step for name in checkpoints_in(tmp_path / "run")] == [3]
    assert train_here(f"file://{tmp_path}/run", 3) == 3
