"""What a Session resumes from when its ranks have snapshots in memory, and when it takes none."""

import signal
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import until
from tests.train.launcher import note, signal_self
from tests.train.scripts import counting
from torchrelay.protocol import resources
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.protocol.variables import JOB_UID_VARIABLE
from torchrelay.train import Session
from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.checkpoint.snapshot_file import SnapshotFile

WIDTH = 20_000
FROM_MEMORY = "resuming from step {}: a snapshot in memory\n"


def die_in(last, session, step):
    """All ranks have the snapshot of `last` by then, as each has passed its boundary."""
    if step == last:
        dist.barrier()
        signal_self(signal.SIGKILL)


def save_and_die(session, step):
    if step == 2:
        session.save()
    elif step == 3:
        until(lambda: SharedProgress.of_this_rank().read().saved_step == 3, "the save")
        dist.barrier()
    die_in(12, session, step)


@pytest.fixture
def start(launch, memory):
    def start(size=2, *, script=counting, env=(), **options):
        options = {"steps": 14, "width": WIDTH, "snapshot_budget": 1, **options}
        return launch(script, size, env=memory.env | dict(env), **options)

    return start


@pytest.fixture
def crashed(start):
    """Storage has step 3, and memory has steps 11 and 12."""
    return start(each_step=save_and_die).ends_with(-9)


def resumed_step(attempt):
    return attempt.ends_with(0).notes("resumed")[0]


def in_memory(memory):
    return sum(each.stat().st_size for each in memory.files)


def newest_of_rank_1(memory):
    def step(path):
        file = SnapshotFile(path)
        try:
            return file.index().checkpoint.step
        finally:
            file.close()

    return max(memory.files[2:4], key=step)


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 1]))


def test_a_crash_loses_no_finished_step_and_reads_no_checkpoint(crashed, start, folder, memory):
    for file in folder.glob("checkpoint-*/*.distcp"):
        file.write_bytes(b"")
    resumed = start()
    assert resumed_step(resumed) == 12
    assert resumed.log() == f"torchrelay: {FROM_MEMORY.format(12)}"
    assert resumed.progress[0].read().from_snapshot
    assert [each.step for each in checkpoints_in(folder)] == [14, 3]
    assert in_memory(memory) == 0, "storage has it all"


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(partial(flip, offset=5000), id="a bit of a tensor"),
        pytest.param(partial(flip, offset=-9), id="a bit of the index"),
        pytest.param(partial(flip, offset=6), id="a bit of the header"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:9000]), id="cut short"),
    ],
)
def test_a_damaged_snapshot_gives_way_to_the_one_before(crashed, start, memory, damage):
    damage(newest_of_rank_1(memory))
    assert resumed_step(start()) == 11


def test_with_both_damaged_it_goes_to_storage_and_says_why(crashed, start, memory):
    for path in memory.files[2:4]:
        flip(path, 5000)
    resumed = start()
    assert resumed_step(resumed) == 3
    assert "cannot resume from a snapshot in memory: rank 1's is damaged: model.0 fails its" in resumed.log()


def test_a_new_pod_has_none_so_all_go_to_storage(crashed, start, memory):
    for path in memory.files[2:4]:
        path.write_bytes(b"")
    resumed = start()
    assert resumed_step(resumed) == 3
    assert "rank 1 has none of step 12" in resumed.log()


@pytest.mark.parametrize(
    ("change", "step"),
    [
        pytest.param({"size": 1}, 3, id="another size"),
        pytest.param({"env": {JOB_UID_VARIABLE: "another"}}, 3, id="another job"),
        pytest.param({"snapshot_budget": 0}, 3, id="turned off"),
    ],
)
def test_snapshots_are_for_the_same_training_only(crashed, start, change, step):
    assert resumed_step(start(**change)) == step


def test_another_session_of_the_script_leaves_them_alone(crashed, start, tmp_path):
    assert resumed_step(start(folder=tmp_path / "other", steps=0)) == 0
    assert resumed_step(start()) == 12


def test_a_later_attempts_checkpoint_wins_even_at_a_lower_step(crashed, launch, start):
    launch(counting, 2, steps=5, width=WIDTH).ends_with(0)
    assert resumed_step(start()) == 5


def dying_in_mid_copy(folder, **options):
    write = SnapshotFile._write

    def each_step(_, step):
        if step == 9 and dist.get_rank() == 1:
            writes = iter(range(9))
            SnapshotFile._write = lambda *each: (
                write(*each) if next(writes) < 2 else signal_self(signal.SIGKILL)
            )

    counting(folder, each_step=each_step, **options)


def test_a_kill_in_the_middle_of_a_copy_leaves_the_one_before(start):
    assert start(script=dying_in_mid_copy).exit_codes()[1] == -9
    assert resumed_step(start()) == 9


def never_committing(folder, **options):
    with mock.patch.object(CheckpointManager, "save", side_effect=lambda *_: time.sleep(600)):
        counting(folder, each_step=partial(die_in, 9), **options)


def test_a_milestone_that_a_crash_cut_off_is_saved_after_the_resume(start, folder):
    start(script=never_committing, keep_every=7).ends_with(-9)
    assert resumed_step(start(keep_every=7)) == 6
    assert [each.step for each in checkpoints_in(folder)] == [14, 7]


def stop_at_once(folder, **options):
    with Session(folder, model=torch.nn.ParameterList(torch.zeros(WIDTH) for _ in range(3))) as session:
        signal_self()
        list(session.steps(14))


def test_a_stop_straight_after_the_resume_saves_what_only_memory_had(crashed, start, folder):
    start(script=stop_at_once).ends_with(143)
    assert checkpoints_in(folder)[0].step == 12


def an_hour_later(folder, **options):
    """The clock jumps in step 3, in an attempt that would save only after two hours."""
    clock = time.monotonic

    def each_step(session, step):
        if step == 3:
            time.monotonic = lambda: clock() + 3600
        die_in(12, session, step)

    counting(folder, each_step=each_step, save_every="2h", **options)


def until_saved(folder, **options):
    def each_step(*_):
        if dist.get_rank() == 0 and checkpoints_in(folder):
            note("saved", True)
            signal_self()

    counting(folder, each_step=each_step, save_every="1h", **options)


def test_crashes_do_not_put_off_the_periodic_save(start):
    start(script=an_hour_later).ends_with(-9)
    assert start(script=until_saved, steps=10**9).ends_with(143).notes("saved")


class Gathering:
    def state_dict(self):
        dist.all_reduce(torch.zeros(1))
        return {}

    def load_state_dict(self, _):
        pass


class Unpicklable:
    value = 0

    def state_dict(self):
        return {"value": Unpicklable.value}

    def load_state_dict(self, _):
        pass


def spoil_for_a_while(_, step):
    Unpicklable.value = (lambda: 0) if 5 <= step < 9 and dist.get_rank() == 1 else 0


def little_memory(_):
    resources.memory_left = lambda: resources.SPARE_BYTES + 1000


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        pytest.param({"before": little_memory}, "MiB of free memory", id="no room"),
        pytest.param({"other": Gathering()}, "state_dict runs a collective", id="a collective"),
        pytest.param(
            {"other": Unpicklable(), "each_step": spoil_for_a_while},
            "rank 1 cannot take one: the state of other cannot be saved",
            id="an error on one rank",
        ),
    ],
)
def test_a_training_that_can_have_no_snapshots_goes_on_and_says_why(start, options, reason):
    attempt = start(**options).ends_with(0)
    [line] = attempt.log().splitlines()
    assert line.startswith("torchrelay: no snapshots in memory, so a crash goes back to the last save: ")
    assert reason in line
    assert attempt.notes("finished") == [14]


@pytest.mark.parametrize("budget", [-0.1, 3, "3%", True, None])
def test_a_budget_is_a_share(folder, budget):
    with pytest.raises(ValueError, match="is not a share from 0 to 1"):
        Session(folder, snapshot_budget=budget)
