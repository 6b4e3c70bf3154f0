"""If an attempt can follow at once, a planned stop saves beside the training and ends on a snapshot."""

import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.support import until
from tests.train.launcher import note, signal_self
from tests.train.snapshots.test_tier import FROM_MEMORY, in_memory, lose, placed
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.protocol.shared_progress import SharedProgress
from torchrelay.train import Session
from torchrelay.train.checkpoint.manager import CheckpointManager
from torchrelay.train.errors import CheckpointFailed
from torchrelay.train.runtime.digests import digest
from torchrelay.train.snapshots.file import SnapshotFile

STEPS, WIDTH, STOP_IN, SAVE_ENDS_IN = 14, 1250, 3, 7


def train(folder, *, stops=False, trouble="", snapshot_budget=1, width=WIDTH):
    """With `stops` the ranks are told as by their agents, and the first save lasts until a later step."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(width, width), nn.Dropout(0.2)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    may_end, save, shared = threading.Event(), CheckpointManager.save, SharedProgress.of_this_rank()

    def slow_save(manager, step, payload):
        if stops and step == STOP_IN + 1 and width == WIDTH:
            assert may_end.wait(60), "the training waits for the save"
            if trouble == "the first save fails":
                raise CheckpointFailed("no space")
        return save(manager, step, payload)

    objects = {"model": model, "optimizer": optimizer}
    with (
        mock.patch.object(CheckpointManager, "save", slow_save),
        Session(folder, **objects, snapshot_budget=snapshot_budget) as session,
    ):
        for step in session.steps(STEPS):
            optimizer.zero_grad()
            model(torch.randn(2, width)).square().mean().backward()
            optimizer.step()
            note("step", step + 1)
            if stops and step == STOP_IN:
                shared.snapshot_suffices = True
                dist.barrier()
                signal_self()
                dist.barrier()
            elif stops and step == SAVE_ENDS_IN:
                if trouble == "no memory" and dist.get_rank() == 1:
                    session._saver._snapshots._background.wait()
                    SnapshotFile.write = mock.Mock(side_effect=MemoryError("it is used up"))
                shared.snapshot_suffices = False if trouble == "suspended" else shared.snapshot_suffices
                may_end.set()
                until(lambda: not session._saver._coordinator._is_working, "the save")
    note("weights", digest(model.state_dict()).hex())


@pytest.fixture
def start(launch, memory):
    return partial(launch, train, 2, env=memory.env | placed("ab", "01"))


@pytest.mark.parametrize("snapshot_budget", [1, 1e-9], ids=["a snapshot at each step", "hardly any"])
def test_the_pod_that_stays_has_the_last_step(start, memory, folder, tmp_path, snapshot_budget):
    stopped = start(stops=True, snapshot_budget=snapshot_budget).ends_with(143)
    last = SAVE_ENDS_IN + 1
    assert (stopped.notes("step")[-1], stopped.progress[0].read().snapshot_step) == (last, last)
    assert stopped.log() == f"torchrelay: stopping on request, with step {last} in memory\n"
    assert [each.step for each in checkpoints_in(folder)] == [STOP_IN + 1]
    lose(memory, 0)
    resumed = start().ends_with(0)
    assert FROM_MEMORY.format(last) in resumed.log()
    assert resumed.notes("weights") == start(folder=tmp_path / "calm").ends_with(0).notes("weights")


@pytest.mark.parametrize("trouble", ["suspended", "the first save fails", "no memory"])
def test_at_any_doubt_the_last_step_is_saved(start, memory, folder, trouble):
    stopped = start(stops=True, trouble=trouble).ends_with(143)
    assert checkpoints_in(folder)[0].step == stopped.notes("step")[-1] == SAVE_ENDS_IN + 1
    assert in_memory(memory) == 0
    assert ("cannot leave the state in memory" in stopped.log()) == (trouble == "no memory")


def test_a_small_state_is_saved_at_once(start, folder):
    stopped = start(stops=True, width=8).ends_with(143)
    assert checkpoints_in(folder)[0].step == stopped.notes("step")[-1] == STOP_IN + 1
