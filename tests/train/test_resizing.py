"""Planned stops and new sizes change nothing about the result."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.train.launcher import note
from tests.train.scripts import (
    EPOCHS,
    GLOBAL_BATCH,
    SAMPLES,
    STEPS_AN_EPOCH,
    dataset,
    joined,
    network,
    regression,
    weights_of,
)
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.train import Session


def difference(one, other):
    return (torch.tensor(one) - torch.tensor(other)).abs().max().item()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([{}] * 4, id="DDP"),
        pytest.param([{"sharded": True}] * 4, id="FSDP2"),
        pytest.param([{"micro_batch": 2, "save_every": 2}] * 4, id="micro-batches and periodic saves"),
        pytest.param([{"num_workers": 2, "persistent_workers": True}] * 4, id="loader workers run ahead"),
        pytest.param([{}, {"sharded": True, "micro_batch": 3}] * 2, id="DDP and FSDP2 by turns"),
    ],
)
def test_two_three_one_two_ranks_train_as_one_does(launch, tmp_path, options):
    undisturbed = launch(regression, folder=tmp_path / "undisturbed")
    attempts = [
        launch(regression, size, stop_in=stop_in, **each).ends_with(143 if stop_in else 0)
        for size, stop_in, each in zip((2, 3, 1, 2), (1, 6, 9, None), options, strict=True)
    ]

    assert joined(each.notes("step") for each in attempts) == list(range(EPOCHS * STEPS_AN_EPOCH))
    seen = joined(each.notes("samples", rank) for each in attempts for rank in range(len(each.processes)))
    for epoch in range(EPOCHS):
        assert sorted(joined(indexes for when, indexes in seen if when == epoch)) == list(range(SAMPLES))
    assert [each.notes("weights") for each in attempts[:-1]] == [[], [], []]
    assert difference(*attempts[-1].notes("weights"), *undisturbed.ends_with(0).notes("weights")) < 1e-5


def test_at_one_size_a_model_with_dropout_resumes_bit_for_bit(launch, tmp_path):
    undisturbed = launch(regression, 2, dropout=0.5, folder=tmp_path / "undisturbed")
    launch(regression, 2, dropout=0.5, stop_in=6).ends_with(143)
    resumed = launch(regression, 2, dropout=0.5).ends_with(0)
    assert resumed.notes("weights") == undisturbed.ends_with(0).notes("weights")


def draw():
    return [random.random(), numpy.random.random(), torch.rand(()).item()]


def own_state(folder, **options):
    own, common, generator = {}, [], torch.Generator()
    with Session(
        folder, own=own, common=common, generator=generator, absent=None, seed=5, **options
    ) as session:
        restored = [own.get("rank"), list(common), generator.initial_seed()]
        for _ in session.steps(1):
            own.update(rank=dist.get_rank(), tensor=torch.ones(2))
            common.append("same")
            generator.manual_seed(7)
            for seed in (random.seed, numpy.random.seed, torch.manual_seed):
                seed(dist.get_rank())
    note("restored", [*restored, draw()])


def summed(states):
    return {"rank": sum(each["rank"] for each in states)}


def test_each_rank_gets_its_own_state_back_and_another_size_needs_reshard(launch):
    first = launch(own_state, 2).ends_with(0)
    same_size = launch(own_state, 2).ends_with(0)
    for rank in range(2):
        assert same_size.notes("restored", rank) == [[rank, ["same"], 7, first.notes("restored", rank)[0][3]]]

    for error in launch(own_state, 3).errors():
        assert error.startswith("FolderRefused: each rank has its own own")
        assert "reshard={'own': function}" in error

    resized, again = (launch(own_state, 3, reshard={"own": summed}).ends_with(0) for _ in range(2))
    restored = joined(resized.notes("restored", rank) for rank in range(3))
    assert [each[:3] for each in restored] == [[1, ["same"], 7]] * 3
    assert len(set(joined(each[3] for each in restored))) == 9
    assert restored == joined(again.notes("restored", rank) for rank in range(3))


class RowWise(torch.optim.SGD):
    """Its state is sharded, and has another shape than its parameter."""

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None and each.ndim == 2:
                state = self.state[each]
                state["rows"] = state.get("rows", 1) + each.grad.square().sum(dim=1, keepdim=True)
                each -= 0.1 * each.grad / state["rows"].sqrt()


def optimizing(folder, steps, optimizer):
    """The second layer is used only from step 2 on, so it has no optimizer state in an early checkpoint."""
    model, mesh = network(), init_device_mesh("cpu", (dist.get_world_size(),))
    first, second = fully_shard(model[0], mesh=mesh), fully_shard(model[3], mesh=mesh)
    optimizer = optimizer(model.parameters(), lr=0.1)
    with Session(folder, model=model, optimizer=optimizer) as session:
        for step in session.steps(steps):
            optimizer.zero_grad()
            hidden = first(torch.arange(6.0))
            (hidden if step < 2 else second(hidden)).square().sum().backward()
            optimizer.step()
    note("weights", weights_of(model))


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, RowWise])
def test_an_optimizer_resumes_with_just_the_state_that_it_had(launch, tmp_path, optimizer):
    undisturbed = launch(optimizing, steps=4, optimizer=optimizer, folder=tmp_path / "undisturbed")
    for size, steps in ((1, 0), (2, 1), (1, 4)):
        resumed = launch(optimizing, size, steps=steps, optimizer=optimizer).ends_with(0)
    assert difference(*resumed.notes("weights"), *undisturbed.ends_with(0).notes("weights")) < 1e-5


def normalising(folder):
    model = nn.BatchNorm1d(2)
    replica = nn.parallel.DistributedDataParallel(model)
    with Session(folder, model=replica) as session:
        for _ in session.steps(1):
            replica(torch.rand(4, 2) + dist.get_rank()).sum().backward()
    note("buffers", [each.tolist() for each in model.buffers()])


def test_buffers_are_rank_zeros_as_ddp_would_have_them(launch):
    first = launch(normalising, 3).ends_with(0)
    assert launch(normalising, 2).ends_with(0).notes("buffers", 1) == first.notes("buffers")


def accumulating(folder):
    model, exchanges = nn.parallel.DistributedDataParallel(network()), []

    def counted(_, bucket):
        exchanges.append(None)
        return default_hooks.allreduce_hook(None, bucket)

    model.register_comm_hook(None, counted)
    with Session(folder, model=model) as session:
        for pieces in session.batches(dataset(), GLOBAL_BATCH, micro_batch=2):
            for _, inputs, _ in pieces:
                session.weighted(model(inputs).mean()).backward()
    note("exchanges", len(exchanges))


def test_ddp_exchanges_gradients_once_a_step_however_many_pieces_it_has(launch):
    assert launch(accumulating, 2).ends_with(0).notes("exchanges") == [STEPS_AN_EPOCH]


def unweighted(folder):
    with Session(folder) as session:
        for _ in session.batches(dataset(), GLOBAL_BATCH):
            pass


def test_unequal_shares_with_no_weighting_are_pointed_out_once(launch):
    assert launch(unweighted, 2).ends_with(0).log().count("session.weighted(loss)") == 1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_alone_can_read_the_model_from_a_checkpoint(launch, folder):
    trained = launch(regression, 2, sharded=True, epochs=1).ends_with(0)
    model = network()
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder / str(checkpoints_in(folder)[0]))
    assert [weights_of(model)] == trained.notes("weights")
