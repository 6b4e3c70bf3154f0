"""A snapshot resumes at another world size, with the result that a checkpoint of its step gives."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.train.launcher import note
from tests.train.scripts import die_with_backups, regression
from tests.train.snapshots.test_tier import FROM_MEMORY, lose, placed
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.train import Session


def on_own_nodes(memory, size):
    return memory.env | placed("abcd"[:size], "0123"[:size])


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_three_two_and_three_ranks_train_as_they_do_through_storage(
    launch, memory, folder, tmp_path, sharded
):
    options = {"sharded": sharded, "dropout": 0.5}
    launch(regression, 3, die_in=7, env=on_own_nodes(memory, 3), **options).ends_with(-9)
    lose(memory, 2)
    shrunk = launch(regression, 2, die_in=12, env=on_own_nodes(memory, 2), **options).ends_with(-9)
    assert not checkpoints_in(folder)
    grown = launch(regression, 3, env=on_own_nodes(memory, 3), **options).ends_with(0)
    assert FROM_MEMORY.format(7) in shrunk.log()
    assert FROM_MEMORY.format(12) in grown.log()

    for size, stop_in in ((3, 6), (2, 11), (3, None)):
        stored = launch(regression, size, stop_in=stop_in, folder=tmp_path / "stored", **options)
        stored.ends_with(143 if stop_in else 0)
    assert grown.notes("weights") == stored.notes("weights")


def with_own_state(folder, **options):
    own, norm = {}, nn.BatchNorm1d(1)
    with Session(folder, own=own, norm=norm, snapshot_budget=1, **options) as session:
        note("restored", [session.step, dict(own), norm.running_mean.item()])
        for step in session.steps(9):
            if step == 6 and not options:
                die_with_backups(session)
            own["seen"] = 10 * dist.get_rank() + step
            norm.running_mean.fill_(dist.get_rank() + 1)
            dist.all_reduce(torch.ones(1))


def summed(states):
    return {"seen": sum(each["seen"] for each in states)}


def test_a_lost_ranks_own_state_reaches_the_scripts_reshard_function(launch, memory):
    launch(with_own_state, 3, env=on_own_nodes(memory, 3)).ends_with(-9)
    lose(memory, 2)
    resumed = launch(with_own_state, 2, reshard={"own": summed}, env=on_own_nodes(memory, 2)).ends_with(0)
    assert [resumed.notes("restored", rank) for rank in (0, 1)] == [[[6, {"seen": 45}, 1]]] * 2


def test_with_a_rank_and_its_backup_both_gone_it_goes_to_storage(launch, memory):
    launch(regression, 3, die_in=7, env=on_own_nodes(memory, 3)).ends_with(-9)
    resumed = launch(regression, 1, env=on_own_nodes(memory, 1)).ends_with(0)
    assert resumed.notes("resumed") == [0]
    assert "cannot resume from a snapshot in memory: no pod has rank" in resumed.log()
