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
from torchrelay.protocol.variables import JOB_UID_VARIABLE, NODE_VARIABLE
from torchrelay.train import Session
from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.snapshots.file import SnapshotFile

WIDTH, WIDE = 20_000, 200_000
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
            return next(file.records()).snapshot.checkpoint.step
        finally:
            file.close()

    return max(memory.files[2:4], key=step)


def lose(memory, *ranks):
    for rank in ranks:
        for path in memory.files[2 * rank : 2 * rank + 2]:
            path.write_bytes(b"")


def placed(nodes, pods):
    return {NODE_VARIABLE: list(nodes), "GROUP_RANK": list(pods)}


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
        pytest.param(partial(flip, offset=50_000), id="a bit of a tensor"),
        pytest.param(partial(flip, offset=99), id="a bit of the index"),
        pytest.param(partial(flip, offset=6), id="a bit of the header"),
        pytest.param(lambda path: path.write_bytes(path.read_bytes()[:9000]), id="cut short"),
    ],
)
def test_a_damaged_snapshot_gives_way_to_the_one_before(crashed, start, memory, damage):
    damage(newest_of_rank_1(memory))
    assert resumed_step(start()) == 11


def test_with_both_damaged_it_goes_to_storage_and_says_why(crashed, start, memory):
    for path in memory.files[2:4]:
        flip(path, 50_000)
    resumed = start()
    assert resumed_step(resumed) == 3
    assert "cannot resume from a snapshot in memory: rank 1's is damaged: model.1 fails its" in resumed.log()


def test_with_a_share_missing_all_go_to_storage(crashed, start, memory):
    lose(memory, 1)
    resumed = start()
    assert resumed_step(resumed) == 3
    assert "no pod has rank 1's part of step 12" in resumed.log()


def test_the_ranks_of_a_pod_keep_one_copy_of_their_replicas_between_them(start, memory):
    start(3, width=WIDE, each_step=partial(die_in, 9)).ends_with(-9)
    assert all(each.stat().st_size == pytest.approx(4 * WIDE, rel=0.1) for each in memory.files[:6])
    assert resumed_step(start(3, width=WIDE)) == 9


class Own:
    """A large tensor that the ranks have in common until step `apart_from`, and that checks its restore."""

    def __init__(self, apart_from):
        self.apart_from, self.step = apart_from, 0

    def tensor(self):
        return torch.full([WIDE], self.step + 100 * dist.get_rank() * (self.step >= self.apart_from))

    def state_dict(self):
        return {"step": self.step, "tensor": self.tensor()}

    def load_state_dict(self, state):
        self.step = state["step"]
        assert torch.equal(state["tensor"], self.tensor())


def with_own_tensor(folder, apart_from=0, dies_in=None, **options):
    own = Own(apart_from)

    def each_step(session, step):
        if step == dies_in:
            until(lambda: not session._saver._memory.is_backing_up(), "the backups")
        die_in(dies_in, session, step)
        own.step = step + 1

    counting(folder, own=own, each_step=each_step, **options)


@pytest.mark.parametrize(
    ("nodes", "pods", "lost"),
    [
        pytest.param("aa", "01", [0], id="rank 0's pod, on one node"),
        pytest.param("aabb", "0011", [2, 3], id="a pod of two ranks"),
        pytest.param("aab", "012", [0, 1], id="the node with most of the pods"),
        pytest.param("abc", "012", [1], id="one node of three"),
    ],
)
def test_a_lost_pod_or_node_needs_no_storage(start, memory, nodes, pods, lost):
    start = partial(start, len(pods), script=with_own_tensor, env=placed(nodes, pods))
    start(dies_in=7).ends_with(-9)
    lose(memory, *lost)
    second = start(dies_in=9).ends_with(-9)
    assert second.notes("resumed") == [7]
    lose(memory, next(rank for rank in range(len(pods)) if rank not in lost))
    assert resumed_step(start()) == 9, "the backups are made anew"


def test_pods_may_come_back_in_another_order(start, memory):
    start = partial(start, script=with_own_tensor)
    start(dies_in=7, env=placed("ab", "01")).ends_with(-9)
    assert resumed_step(start(env=placed("ba", "01") | {"LOCAL_RANK": [1, 0]})) == 7


def test_a_damaged_tensor_is_read_from_another_pod(start, memory):
    start = partial(start, script=with_own_tensor, env=placed("ab", "01"))
    start(dies_in=7).ends_with(-9)
    flip(newest_of_rank_1(memory), 50_000)
    assert resumed_step(start()) == 7


@pytest.mark.parametrize(("dies_in", "step"), [(6, 5), (7, 5), (8, 8)])
@pytest.mark.parametrize("pods", ["00", "01"])
def test_replicas_that_come_to_differ_are_compared_again(start, pods, dies_in, step):
    start = partial(start, script=with_own_tensor, apart_from=6, env=placed("aa", pods))
    start(dies_in=dies_in).ends_with(-9)
    assert resumed_step(start()) == step


class Growing:
    """Like an optimizer whose first steps were skipped."""

    state = ()

    def state_dict(self):
        return dict(enumerate(self.state))

    def load_state_dict(self, _):
        pass


def growing_in_step_4(folder, **options):
    late = Growing()

    def each_step(session, step):
        late.state = [torch.ones(WIDE), torch.zeros(WIDE)] if step >= 4 else ()
        die_in(9, session, step)

    counting(folder, late=late, each_step=each_step, **options)


def test_state_that_appears_late_is_shared_out_too(start, memory):
    start(script=growing_in_step_4, width=4).ends_with(-9)
    assert in_memory(memory) == pytest.approx(2 * 8 * WIDE, rel=0.1), "one copy in each of two slots"


@pytest.mark.parametrize(
    ("change", "step"),
    [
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
