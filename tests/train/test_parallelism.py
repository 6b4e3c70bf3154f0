"""State that differs by rank: kept for each at one size, and shared out or refused at another."""

import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.train import grid
from tests.train.launcher import note
from tests.train.scripts import assert_stops_change_nothing, dataset, network, refusal_of, weights_of
from torchrelay.protocol.variables import ELASTIC_VARIABLE
from torchrelay.train import Session
from torchrelay.train.checkpoint.deduplication import Shard, assign_writers


def whole(content, size=1):
    return Shard("float32 (2,)", (), content, size)


def half(offset, content):
    return Shard("float32 (2,) sharded", (offset,), content, 1, mesh=0)


@pytest.mark.parametrize(
    ("shards", "partitions", "stored"),
    [
        pytest.param([whole(b"a")] * 3, [0] * 3, ["w", None, None], id="replicas are written once"),
        pytest.param([whole(b"a"), whole(b"b")], [0, 0], ["w", "w@rank1"], id="a rank's own is kept"),
        pytest.param(
            [whole(b"a"), whole(b"b")] * 2, [0, 1] * 2, ["w", "w@partition1", None, None], id="stages"
        ),
        pytest.param([half(0, b"a"), half(1, b"b")], [0, 0], ["w", "w"], id="shards make one tensor"),
        pytest.param([half(0, b"a"), half(0, b"b")], [0, 0], ["w", "w@replica1"], id="a replica has drifted"),
    ],
)
def test_where_a_tensor_is_stored(shards, partitions, stored):
    assert [
        each.get("w") for each in assign_writers([{"w": shard} for shard in shards], partitions)
    ] == stored


def test_replicas_share_the_writing_out_evenly():
    chance = random.Random(0)
    for _ in range(200):
        tensors, ranks = (
            {str(key): whole(b"", chance.randint(1, 9)) for key in range(20)},
            chance.randint(1, 6),
        )
        written = assign_writers([tensors] * ranks, [0] * ranks)
        loads = [sum(tensors[key].size for key in each) for each in written]
        assert sorted(key for each in written for key in each) == sorted(tensors)
        assert max(loads) - min(loads) <= 9


def with_experts(folder):
    training = grid.Experts(0.0)
    with Session(folder, model=training.model, optimizer=training.optimizer):
        note("entered")


def test_an_elastic_job_hears_on_entry_that_experts_cannot_be_shared_out(launch):
    attempt = launch(with_experts, 2, env={ELASTIC_VARIABLE: "1"})
    assert "each rank has its own model.2.bias" in refusal_of(attempt)
    assert attempt.notes("entered") == []


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 3), (1, 2)])
def test_experts_are_refused_at_another_size_and_open_again_at_their_own(launch, before, after):
    launch(with_experts, before).ends_with(0)
    assert f"run it as it was saved, on {before}" in refusal_of(launch(with_experts, after))
    launch(with_experts, before).ends_with(0)


def tensor_parallel(folder, epochs, *, tells=True):
    """On all ranks, with no data parallelism."""
    mesh = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with Session(folder, model=model, optimizer=optimizer) as session:
        for _ in session.epochs(epochs):
            for indexes, inputs, _ in session.batches(
                dataset(), 15, data_parallel=mesh["dp"] if tells else None
            ):
                note("samples", indexes.tolist())
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
    note("weights", weights_of(model))


def test_a_tensor_parallel_group_gets_the_same_samples_and_can_change_its_size(launch, tmp_path):
    undisturbed = launch(tensor_parallel, epochs=2, folder=tmp_path / "undisturbed").ends_with(0)
    first, second = (launch(tensor_parallel, size, epochs=size - 1).ends_with(0) for size in (2, 3))
    assert first.notes("samples", 1) + second.notes("samples", 2) == undisturbed.notes("samples")
    assert second.notes("weights")[0] == pytest.approx(undisturbed.notes("weights")[0], abs=1e-5)


def test_batches_refuses_a_layout_that_ddp_and_fsdp2_do_not_explain(launch):
    attempt = launch(tensor_parallel, 2, epochs=1, tells=False)
    assert "data_parallel=" in refusal_of(attempt, "SessionError")
    assert attempt.notes("samples") == []


def pipeline(folder, steps):
    """Six layers, which keep their names however many stages they are cut into."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    layers, model = [nn.Linear(3, 3) for _ in range(6)], nn.Sequential()
    for index in range(rank * 6 // size, (rank + 1) * 6 // size):
        model.add_module(str(index), layers[index])
    stage = PipelineStage(model, rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 3, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with Session(folder, model=model, optimizer=optimizer) as session:
        for _ in session.steps(steps):
            inputs = torch.randn(6, 3)
            optimizer.zero_grad()
            schedule.step(*[inputs][rank:], target=inputs if rank == size - 1 else None)
            optimizer.step()
    note("weights", weights_of(model))


def test_a_pipeline_resumes_with_another_number_of_stages(launch, tmp_path):
    def weights(attempt):
        return [each for rank in range(3) for each in attempt.ends_with(0).notes("weights", rank)[0]]

    undisturbed = launch(pipeline, 3, steps=4, folder=tmp_path / "undisturbed")
    launch(pipeline, 2, steps=2).ends_with(0)
    assert weights(launch(pipeline, 3, steps=4)) == pytest.approx(weights(undisturbed), abs=1e-6)


def drawing(folder, steps):
    """Python's generator is the same on all ranks, as for LayerDrop, and torch's is not."""
    random.seed(1)
    torch.manual_seed(dist.get_rank())
    with Session(folder) as session:
        for _ in session.steps(steps):
            note("shared", random.random())
            note("own", torch.rand(()).item())


@pytest.mark.parametrize("before", [1, 2])
def test_a_resize_restores_generators_that_were_equal_and_reseeds_the_others(launch, before):
    launch(drawing, before, steps=1).ends_with(0)
    resized, chance = launch(drawing, 3, steps=2).ends_with(0), random.Random(1)
    assert [resized.notes("shared", rank) for rank in range(3)] == [
        [chance.random(), chance.random()][1:]
    ] * 3
    assert len({resized.notes("own", rank)[0] for rank in range(3)}) == 3


class Reused(nn.Module):
    """Its gradients come in another order than its parameters, and in two reentrant passes for one layer."""

    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.last, self.words = nn.Linear(40, 40), nn.Embedding(9, 40, sparse=not reentrant)
        self.middle, self.reentrant = nn.Linear(40, 40), reentrant

    def forward(self, words):
        hidden = self.words(words)
        for _ in range(2):
            hidden = checkpoint(self.middle, hidden, use_reentrant=self.reentrant)
        return self.last(hidden)


def replicating(folder, stop, **options):
    model = DistributedDataParallel(Reused(options.get("static_graph", False)), **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    with Session(folder, model=model, optimizer=optimizer, save_every=1) as session:
        for _ in session.steps(5):
            stop()
            optimizer.zero_grad()
            model(torch.randint(9, (4,))).square().mean().backward()
            optimizer.step()
    return weights_of(model)


@pytest.mark.parametrize(
    "options",
    [{"bucket_cap_mb": 0.001}, {"gradient_as_bucket_view": True}, {"static_graph": True}],
    ids=lambda options: next(iter(options)),
)
def test_three_ddp_ranks_round_their_sums_as_they_would_have(launch, options):
    assert_stops_change_nothing(launch, replicating, 3, **options)


def accumulating_unreduced(folder, stop, sharded):
    model = network()
    model = fully_shard(model) if sharded else DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    with Session(folder, model=model, optimizer=optimizer, seed=0) as session:
        for _ in session.epochs(2):
            for index, (_, inputs, _) in enumerate(session.batches(dataset(), 6, drop_last=True)):
                stop()
                is_last = index % 3 == 2
                if sharded:
                    model.set_requires_gradient_sync(is_last)
                else:
                    model.require_backward_grad_sync = is_last
                model(inputs).square().mean().backward()
                if is_last:
                    optimizer.step()
                    optimizer.zero_grad()
    return weights_of(model)


@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_that_the_ranks_have_not_exchanged_are_not_lost(launch, sharded):
    assert_stops_change_nothing(launch, accumulating_unreduced, 2, sharded=sharded)
