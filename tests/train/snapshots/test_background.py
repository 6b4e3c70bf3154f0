"""A large state is copied beside the next step, and a resume from that copy is still exact."""

import signal
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.train.launcher import note, signal_self
from torchrelay.train import Session
from torchrelay.train.runtime.digests import digest
from torchrelay.train.snapshots import background
from torchrelay.train.snapshots.file import SnapshotFile

STEPS, WIDTH, CHANGED_STEP = 14, 512, 8


def train(folder, change=None, dies_in=None):
    """A copy in the background is held until it is waited for. So it meets the forward pass and `change`."""
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    is_awaited, write, wait, undo = (
        threading.Event(),
        SnapshotFile.write,
        background.BackgroundCopy.wait,
        None,
    )

    optimizer.register_step_pre_hook(lambda *_: undo and undo())  # It runs after the global hooks.

    def held_write(*arguments):
        is_late = threading.current_thread() is not threading.main_thread()
        note("is late", is_late)
        if is_late:
            is_awaited.wait()
        write(*arguments)
        if undo:
            undo()

    def releasing_wait(copy):
        is_awaited.set()
        wait(copy)
        is_awaited.clear()

    with (
        mock.patch.object(background, "SMALLEST_COPY_BYTES", 1),
        mock.patch.object(background.BackgroundCopy, "wait", releasing_wait),
        mock.patch.object(SnapshotFile, "write", held_write),
        Session(folder, model=model, optimizer=optimizer, snapshot_budget=1) as session,
    ):
        note("resumed", session.step)
        for step in session.steps(STEPS):
            optimizer.zero_grad()
            model(torch.randn(4, WIDTH)).square().mean().backward()
            undo = change(layers[0].weight, optimizer) if change and step == CHANGED_STEP else None
            optimizer.step()
            dist.barrier()  # Both ranks have finished the snapshot, and so hear of the next in time.
            if step == dies_in:
                signal_self(signal.SIGKILL)
    note("weights", digest(model.state_dict()).hex())


def halve_a_weight(weight, _):
    weight.data[5, 7] *= 0.5


def halve_a_moment(weight, optimizer):
    optimizer.state[weight]["exp_avg"].data[5, 7] *= 0.5


def perturb_until_copied(weight, _):
    before = weight.detach().clone()
    weight.data += 1

    def undo():
        weight.data.copy_(before)

    return undo


@pytest.mark.parametrize(
    ("change", "dies_in", "step", "is_last_late"),
    [
        pytest.param(None, 8, 8, True, id="the optimizer waits, and buffers are copied at once"),
        pytest.param(halve_a_weight, 8, 7, True, id="a weight that is changed by hand"),
        pytest.param(halve_a_moment, 8, 7, True, id="optimizer state that is changed by hand"),
        pytest.param(perturb_until_copied, 8, 7, True, id="a change that is undone"),
        pytest.param(halve_a_weight, 11, 11, False, id="after a change, copies are made at once"),
    ],
)
def test_only_a_copy_of_the_boundary_is_loaded(launch, memory, tmp_path, change, dies_in, step, is_last_late):
    calm = launch(train, 2, job="calm", folder=tmp_path / "calm", change=change).ends_with(0)
    crashed = launch(train, 2, env=memory.env, change=change, dies_in=dies_in).ends_with(-9)
    assert crashed.notes("is late")[-1] == is_last_late
    resumed = launch(train, 2, env=memory.env, change=change).ends_with(0)
    assert resumed.notes("resumed") == [step]
    assert resumed.notes("weights") == calm.notes("weights")
