"""Makes a training script from a kind of state, a kind of data and a shape of loop."""

import random
import signal
from types import SimpleNamespace

import datasets
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.train.launcher import note, signal_self
from tests.train.scripts import weights_of
from torchrelay.train import Session

SAMPLES, EPOCHS, WIDTH = 48, 3, 4
GLOBAL_BATCH = 11
OWN_BATCH = 12  # The script's own loaders need shares that are equal.
_TABLE = torch.randn(SAMPLES, 2, WIDTH, generator=torch.Generator().manual_seed(1))


class Training:
    """DDP. The subclasses are the other kinds of state."""

    sizes = (1, 2, 3)
    can_resize = True
    data_parallel = None

    def __init__(self, dropout):
        torch.manual_seed(0)
        layers = nn.Linear(WIDTH, 6), nn.Tanh(), nn.Linear(6, WIDTH), nn.Dropout(dropout)
        self.model = self.parallelize(nn.Sequential(*layers))
        self.optimizer = self.make_optimizer([each for each in self.model.parameters() if each.requires_grad])

    def parallelize(self, model):
        return DistributedDataParallel(model)

    def make_optimizer(self, parameters):
        return torch.optim.AdamW(parameters, lr=0.01, foreach=False)

    def begin_epoch(self, epoch):
        pass

    def backward(self, inputs, targets, weighted):
        weighted(mse_loss(self.model(inputs), targets)).backward()


class Sharded(Training):
    def parallelize(self, model):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model[0], mesh=mesh)
        return fully_shard(model, mesh=mesh)


class Zero(Training):
    def make_optimizer(self, parameters):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)


class Experts(Training):
    sizes, can_resize = (2, 3), False

    def parallelize(self, model):
        model[2].bias.data += dist.get_rank()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight", "2.bias"])
        return DistributedDataParallel(model)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


class Lora(Sharded):
    def parallelize(self, model):
        model[0], model[2] = LowRank(model[0]), LowRank(model[2])
        return super().parallelize(model)


class Unfreezing(Training):
    def make_optimizer(self, parameters):
        self.late = parameters[:2]
        return super().make_optimizer(parameters[2:])

    def begin_epoch(self, epoch):
        if epoch == 1:
            self.model.zero_grad()
            self.optimizer.add_param_group({"params": self.late, "lr": 0.003})


class TwoDimensional(Training):
    sizes = (2, 4)

    def __init__(self, dropout):
        self.mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "mp"))
        self.data_parallel = self.mesh["dp"]
        super().__init__(dropout)


class TensorParallel(TwoDimensional):
    def parallelize(self, model):
        parallelize_module(model, self.mesh["mp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=self.mesh["dp"])


class Pipeline(TwoDimensional):
    """Both stages call their layer `0`."""

    def parallelize(self, model):
        self.is_first, self.peer = dist.get_rank() % 2 == 0, dist.get_rank() ^ 1
        stage = nn.Sequential(*(model[:2] if self.is_first else model[2:]))
        return DistributedDataParallel(stage, process_group=self.mesh["dp"].get_group())

    def backward(self, inputs, targets, weighted):
        passed = torch.empty(len(inputs), 6)
        if self.is_first:
            hidden = self.model(inputs)
            dist.send(hidden.detach(), self.peer)
            dist.recv(passed, self.peer)
            hidden.backward(passed)
        else:
            dist.recv(passed, self.peer)
            super().backward(passed.requires_grad_(), targets, weighted)
            dist.send(passed.grad, self.peer)


STATES = {
    "ddp": Training,
    "fsdp2": Sharded,
    "zero": Zero,
    "experts": Experts,
    "lora": Lora,
    "unfreezing": Unfreezing,
    "tp+fsdp2": TensorParallel,
    "pp+ddp": Pipeline,
}


class Indexes:
    """A sample is its index and a random augmentation."""

    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return {"index": index, "noise": self.noise * torch.rand(())}


class Stream(IterableDataset):
    """It shuffles by a generator that lasts from epoch to epoch, or in workers by a seed."""

    def __init__(self, noise, rank=0, size=1):
        self.samples, self.rank, self.size = Indexes(noise), rank, size
        self.chance, self.epoch = random.Random(3), 0

    def __iter__(self):
        worker, order = get_worker_info(), list(range(self.rank, SAMPLES, self.size))
        (random.Random(self.epoch) if worker else self.chance).shuffle(order)
        return (self.samples[each] for each in (order[worker.id :: worker.num_workers] if worker else order))

    def set_epoch(self, epoch):
        self.epoch = epoch


def source(*arguments, set_epoch=lambda _: None, **options):
    return SimpleNamespace(arguments=arguments, options=options, set_epoch=set_epoch)


def a_dataset(noise, rank, size):
    return source(Indexes(noise), GLOBAL_BATCH)


def a_dataset_in_a_worker(noise, rank, size):
    return source(Indexes(noise), GLOBAL_BATCH, num_workers=1, persistent_workers=True)


def a_stream(noise, rank, size):
    return source(Stream(noise), GLOBAL_BATCH)


def a_stream_in_workers(noise, rank, size):
    stream = Stream(noise)
    return source(stream, GLOBAL_BATCH, num_workers=2, set_epoch=stream.set_epoch)


def a_hugging_face_stream(noise, rank, size):
    table = datasets.Dataset.from_dict({"index": range(SAMPLES), "noise": [noise] * SAMPLES})
    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=2, buffer_size=7)
    return source(stream, GLOBAL_BATCH, set_epoch=stream.set_epoch)


def own_sampler(noise, rank, size):
    sampler = RandomSampler(range(SAMPLES), generator=torch.Generator().manual_seed(4))
    return source(Indexes(noise), GLOBAL_BATCH, sampler=sampler)


def own_loader(noise, rank, size):
    sampler = DistributedSampler(range(SAMPLES), size, rank)
    return source(DataLoader(Indexes(noise), OWN_BATCH // size, sampler=sampler), set_epoch=sampler.set_epoch)


def torchdata_loader(noise, rank, size):
    return source(StatefulDataLoader(Stream(noise, rank, size), OWN_BATCH // size))


SHARED_DATA = [
    a_dataset,
    a_dataset_in_a_worker,
    a_stream,
    a_stream_in_workers,
    a_hugging_face_stream,
    own_sampler,
]
OWN_LOADERS = [own_loader, torchdata_loader]
DATA = {each.__name__: each for each in SHARED_DATA + OWN_LOADERS}
LOOPS = ("plain", "micro_batch", "accumulating", "prefetching", "own_epochs")


def one_ahead(batches):
    current = next(batches, None)
    while current is not None:
        following = next(batches, None)
        yield current
        current = following


def train(folder, state, data, loop, *, noise, save_every=None, interrupt=None, snapshot_budget=0):
    """`interrupt` is a signal, the rank that gets it, and after how many of this attempt's batches."""
    training = STATES[state](noise)
    model, optimizer, mesh = training.model, training.optimizer, training.data_parallel
    rank, size = (mesh.get_local_rank(), mesh.size()) if mesh else (dist.get_rank(), dist.get_world_size())
    read = DATA[data](noise, rank, size)
    options = {**read.options, **({"micro_batch": 2} if loop == "micro_batch" else {})}
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    torch.manual_seed(rank)
    random.seed(5)
    seen = {"times": torch.zeros(EPOCHS, SAMPLES), "batch": torch.zeros(EPOCHS, SAMPLES), "batches": 0}

    def learn(epoch, piece):
        inputs, targets = _TABLE[piece["index"]].unbind(1)
        training.backward(inputs + piece["noise"].float()[:, None], targets * scale, session.weighted)
        counts = torch.zeros(SAMPLES)
        if session.weighted(torch.ones(())):
            counts.index_add_(0, piece["index"], torch.ones(len(inputs)))
        dist.all_reduce(counts, group=mesh and mesh.get_group())
        seen["times"][epoch] += counts
        seen["batch"][epoch] += counts * seen["batches"]

    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "seen": seen}
    settings = {"save_every": save_every, "snapshot_budget": snapshot_budget, "data_parallel": mesh}
    with Session(folder, seed=6, **settings, **objects) as session:
        done = 0
        for epoch in range(EPOCHS) if loop == "own_epochs" else session.epochs(EPOCHS):
            if epoch:
                schedule.step()
            training.begin_epoch(epoch)
            read.set_epoch(epoch)
            batches = session.batches(*read.arguments, **options)
            for index, batch in enumerate(one_ahead(batches) if loop == "prefetching" else batches):
                note("batch")
                if interrupt and interrupt[1:] == (dist.get_rank(), done):
                    signal_self(signal.Signals[interrupt[0]])
                scale = 1 + random.random()  # The same on every rank.
                for piece in batch if loop == "micro_batch" else [batch]:
                    learn(epoch, piece)
                if loop != "accumulating" or index % 3 == 2:  # What is left over goes into the next epoch.
                    optimizer.step()
                    optimizer.zero_grad()
                seen["batches"], done = seen["batches"] + 1, done + 1
    result = {"times": seen["times"].tolist(), "batch": seen["batch"].tolist(), "step": session.step}
    note("result", {**result, "weights": weights_of(model)})
