"""The trainings that the tests run as ranks."""

import itertools
import signal
from contextlib import suppress
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from tests.support import until
from tests.train.launcher import note, signal_self
from torchrelay.train import Session

SAMPLES = 45
GLOBAL_BATCH = 11  # Neither 2 nor 3 divides it, and the last batch has one sample: less than one a rank.
STEPS_AN_EPOCH = 5
EPOCHS = 3
FOREVER = 10**9


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, 2))


def dataset():
    generator = torch.Generator().manual_seed(1)
    inputs, targets = (torch.randn(SAMPLES, width, generator=generator) for width in (6, 2))
    return TensorDataset(torch.arange(SAMPLES), inputs, targets)


def weights_of(model):
    whole = (each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole]).tolist()


def die_with_backups(session):
    until(lambda: not session._saver._memory.is_backing_up(), "the backups")
    dist.barrier()
    signal_self(signal.SIGKILL)


def regression(
    folder,
    *,
    sharded=False,
    stop_in=None,
    die_in=None,
    dropout=0.0,
    epochs=EPOCHS,
    save_every=None,
    **batch_options,
):
    """The last rank alone gets SIGTERM, in step `stop_in`. All are killed in `die_in`, after its snapshot."""
    model = network(dropout)
    if sharded:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=4, gamma=0.7)
    torch.manual_seed(dist.get_rank())
    data = dataset()
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule}
    with Session(folder, **objects, save_every=save_every, snapshot_budget=1) as session:
        note("resumed", session.step)
        for epoch in session.epochs(epochs):
            for batch in session.batches(data, GLOBAL_BATCH, **batch_options):
                if session.step == stop_in and dist.get_rank() == dist.get_world_size() - 1:
                    signal_self()
                if session.step == die_in:
                    die_with_backups(session)
                optimizer.zero_grad()
                for indexes, inputs, targets in batch if "micro_batch" in batch_options else [batch]:
                    session.weighted(nn.functional.mse_loss(model(inputs), targets)).backward()
                    if session.weighted(torch.ones(())):
                        note("samples", [epoch, indexes.tolist()])
                optimizer.step()
                schedule.step()
                note("step", session.step)
    note("weights", weights_of(model))


def counting(folder, *, steps=FOREVER, width=4, each_step=None, before=None, collective=True, **options):
    """Every weight is the number of steps done, so a checkpoint that mixes two moments shows."""
    if before:
        before(folder)
    model = nn.ParameterList(nn.Parameter(torch.zeros(width)) for _ in range(3))
    with Session(folder, model=DistributedDataParallel(model), **{"save_every": None, **options}) as session:
        assert all(bool((each == session.step).all()) for each in model), "the checkpoint is inconsistent"
        note("resumed", session.step)
        for step in session.steps(steps):
            if each_step:
                each_step(session, step)
            if collective:
                dist.all_reduce(torch.ones(1))
            for each in model:
                each.data += 1
    note("finished", session.step)


def undisturbed_and_stopped(folder, script, **options):
    """Run `script` once whole, and then anew with a planned stop wherever it calls its second argument."""
    note("result", script(folder / "undisturbed", lambda: None, **options))
    for stops in itertools.count():
        with suppress(SystemExit):
            note("result", script(folder / "stopped", signal_self, **options))
            return note("stops", stops)
    return None


def assert_stops_change_nothing(launch, script, size=1, **options):
    """Return rank 0's result."""
    attempt = launch(partial(undisturbed_and_stopped, script=script), size, **options).ends_with(0)
    for rank in reversed(range(size)):
        undisturbed, stopped = attempt.notes("result", rank)
        assert stopped == undisturbed
    assert attempt.notes("stops")[0] > 1
    return undisturbed


def refusal_of(attempt, kind="FolderRefused"):
    """Return the one line that every rank has raised."""
    (error,) = set(attempt.errors())
    assert error.startswith(f"{kind}: "), attempt.log()
    assert "\n" not in error
    return error


def joined(lists):
    return list(itertools.chain.from_iterable(lists))
