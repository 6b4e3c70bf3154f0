"""Whatever happens to a save or to its files, the last good checkpoint is there to resume from."""

import ctypes
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support import until
from tests.train.launcher import note, signal_self, wait_until_exists
from tests.train.scripts import counting, regression
from torchrelay.protocol.checkpoints import checkpoints_in

LARGE = 100_000
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"}


def newest(folder):
    return folder / str(checkpoints_in(folder)[0])


def resumed_step(launch, **options):
    return launch(counting, steps=0, **options).ends_with(0).notes("resumed")[0]


def at_file_operation(folder, number, action, events=FILE_EVENTS):
    """Does `action` just before that operation of rank 0's saves."""
    counter = itertools.count()

    def hook(event, arguments):
        saving = threading.current_thread().name == "torchrelay-saves"
        if event in events and saving and next(counter) == number:
            action(folder)

    if dist.get_rank() == 0:
        sys.addaudithook(hook)


def die(folder):
    signal_self(signal.SIGKILL)


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.soak)])
def test_a_kill_before_any_file_operation_of_a_save_leaves_a_checkpoint(launch, folder, stride):
    step = launch(counting, steps=1, keep=1).ends_with(0).notes("finished")[0]
    for number in itertools.count(0, stride):
        kill = partial(at_file_operation, number=number, action=die)
        attempt = launch(counting, steps=step + 1, keep=1, before=kill)
        (code,) = attempt.exit_codes()
        assert attempt.notes("resumed") == [step]
        assert "damaged" not in attempt.log()
        if code == 0:
            break
        assert checkpoints_in(folder)[0].step in (step, step + 1)
        step = checkpoints_in(folder)[0].step
    assert number > 10
    assert len(list(folder.iterdir())) == 2  # One checkpoint and one lease: nothing is left over.


@pytest.mark.timeout(900)
@pytest.mark.parametrize("rounds", [4, pytest.param(100, marks=pytest.mark.soak)])
def test_kills_at_random_moments_of_constant_saving_lose_no_commit(launch, rounds):
    chance, committed = random.Random(rounds), 0
    for _ in range(rounds):
        attempt = launch(counting, chance.randint(1, 3), width=200_000, save_every=1, keep=1)
        (resumed,) = until(partial(attempt.notes, "resumed"))
        assert resumed >= committed
        attempt.wait_for_step(resumed + chance.randint(1, 4))
        chance.choice(attempt.processes).kill()
        attempt.kill()
        assert "damaged" not in attempt.log()
        committed = max(shared.read().saved_step or 0 for shared in attempt.progress)
    assert resumed_step(launch, width=200_000) >= committed > 0


def truncate(path):
    path.write_bytes(path.read_bytes()[:-7])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x10
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("__1_0.distcp", flip),
        ("__0_0.distcp", truncate),
        ("__1_0.distcp", Path.unlink),
        (".metadata", flip),
        ("manifest.json", truncate),
    ],
)
def test_a_damaged_checkpoint_is_passed_over_named_and_not_counted_as_kept(launch, folder, file, damage):
    launch(counting, 2, steps=4, save_every=3, keep=2).ends_with(0)
    damaged = newest(folder)
    damage(damaged / file)
    attempt = launch(counting, 2, steps=5, keep=2).ends_with(0)
    assert attempt.notes("resumed", 1) == [3]
    assert f"skipping the damaged checkpoint {damaged}: {file}" in attempt.log()
    assert [name.step for name in checkpoints_in(folder)] == [5, 3]


def test_with_only_damaged_checkpoints_training_does_not_quietly_start_over(launch, folder):
    launch(counting, steps=1).ends_with(0)
    flip(newest(folder) / "__0_0.distcp")
    refusal = f"FolderRefused: every checkpoint in {folder} is damaged: use --fresh to start over"
    assert launch(counting, 2).errors() == [refusal] * 2


def test_a_newer_format_is_refused_and_left_as_it_is(launch, folder):
    launch(counting, steps=2, save_every=1).ends_with(0)
    (newest(folder) / "manifest.json").write_text(json.dumps({"format": 3, "anything": "else"}))
    before = checkpoints_in(folder)
    for error in launch(counting, 2, keep=1).errors():
        assert error.startswith(
            f"FolderRefused: {newest(folder)} has format 3, and this torchrelay reads up to 2"
        )
    assert checkpoints_in(folder) == before


def test_format_1_is_still_read(launch, folder):
    """Two FSDP2 ranks of `regression` wrote it, on Python 3.11 and torch 2.13. Never write it anew."""
    fixture = Path(__file__).with_name("format-1")
    shutil.copytree(fixture, folder)
    attempt = launch(regression, 3).ends_with(0)
    assert attempt.notes("resumed") == [checkpoints_in(fixture)[0].step]
    expected = json.loads((fixture / "final-weights.json").read_text())
    assert attempt.notes("weights")[0] == pytest.approx(expected, abs=1e-5)


def mount_small_volume(folder):
    """Mount a tmpfs that only this process sees. It holds two checkpoints of `LARGE` and a little more."""
    clone_newns = 0x20000
    folder.mkdir()
    libc = ctypes.CDLL(None)
    private = libc.unshare(clone_newns) == 0 and subprocess.call(["mount", "--make-rprivate", "/"]) == 0
    return private and subprocess.call(["mount", "-t", "tmpfs", "-o", "size=3m", "tmpfs", folder]) == 0


def on_small_volume(launch, script):
    attempt = launch(script).ends_with(0)
    if attempt.notes("no mounts") and os.environ.get("CI") != "true":
        pytest.skip("a mount namespace needs root")
    return attempt


def keeping_all_that_fits(folder):
    if not mount_small_volume(folder):
        return note("no mounts")
    counting(folder, steps=7, width=LARGE, save_every=2, keep=2)
    return note("kept", [each.step for each in checkpoints_in(folder)])


def test_a_volume_with_room_for_just_keep_checkpoints_is_pruned_to_make_room(launch):
    attempt = on_small_volume(launch, keeping_all_that_fits)
    assert attempt.notes("kept") == [[7, 6]]
    assert "cannot save" not in attempt.log()


def filling_the_disk(folder):
    if not mount_small_volume(folder):
        return note("no mounts")

    def each_step(session, step):
        if step == 1:
            until(lambda: checkpoints_in(folder))
            (folder / "filler").write_bytes(bytes(1_200_000))

    train = partial(counting, folder, width=LARGE, save_every=1, keep=1)
    with pytest.raises(Exception, match=r"cannot save step 4 .* No space left on device") as caught:
        train(steps=4, each_step=each_step)
    note("failed", caught.typename)
    (folder / "filler").unlink()
    return train(steps=4)


def test_a_full_disk_warns_at_periodic_saves_fails_the_last_and_costs_no_checkpoint(launch):
    attempt = on_small_volume(launch, filling_the_disk)
    assert "No space left on device; training goes on" in attempt.log()
    assert attempt.notes("failed") == ["CheckpointFailed"]
    assert (attempt.notes("resumed"), attempt.notes("finished")) == ([0, 1], [4])


def pause(folder):
    (folder / "paused").touch()
    wait_until_exists(folder / "go")


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.soak)])
def test_an_older_attempt_paused_anywhere_in_a_save_cannot_touch_the_newer_ones(launch, tmp_path, stride):
    renames = [(number, {"os.rename"}) for number in range(3)]  # The metadata, the commit and the pruning.
    for index, (number, events) in enumerate(
        renames + [(each, FILE_EVENTS) for each in range(0, 24, stride)]
    ):
        folder = tmp_path / f"paused-{index}"
        launch(counting, steps=1, folder=folder).ends_with(0)
        stall = partial(at_file_operation, number=number, action=pause, events=events)
        older = launch(counting, save_every=50, keep=1, before=stall, folder=folder)
        wait_until_exists(folder / "paused")
        newer = launch(counting, steps=checkpoints_in(folder)[0].step + 1, folder=folder).ends_with(0)
        before = checkpoints_in(folder)
        (folder / "go").touch()

        assert older.errors() == [f"Superseded: {folder} was taken over by a newer attempt, or removed"]
        assert checkpoints_in(folder) == before
        assert [before[0].step] == newer.notes("finished")
        assert [each.name for each in folder.glob(".claim*")] == [".claim-0003"]


def test_a_cut_off_group_that_keeps_saving_is_stopped_on_every_rank(launch, folder):
    older = launch(counting, 2, save_every=1, keep=1)
    older.wait_for_step(3)
    newer = launch(counting, 2, save_every=1, keep=1)
    assert all(error.startswith("Superseded") for error in older.errors())
    newer.wait_for_step(until(lambda: newer.notes("resumed"))[0] + 1)
    newer.processes[0].terminate()
    newer.ends_with(143)
    assert "damaged" not in newer.log()
    assert resumed_step(launch) == newer.progress[0].read().step
