"""A model whose state is spread over the ranks in the way that it is told to."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from torchrelay.train import Session

kind, *flaws = sys.argv[1:]
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = dist.init_device_mesh("cpu", (size,))
torch.manual_seed(rank if kind == "experts" else 0)
model = net = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 7))
if kind == "fsdp":
    fully_shard(net, mesh=mesh)
elif kind == "tensor":
    parallelize_module(net, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
elif kind == "stages":  # Each stage trains by itself: only who holds which layer matters here.
    model = nn.ModuleDict({name: layer for name, layer in net.named_children() if int(name) % size == rank})
else:
    if kind == "experts":
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            net, ["1.weight", "1.bias"]
        )
    model = nn.parallel.DistributedDataParallel(net)
if kind == "zero":
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
else:
    optimizer = torch.optim.AdamW(model.parameters())


target = 1 + rank * (kind == "experts")


def train(step):
    optimizer.zero_grad()
    inputs = torch.arange(32.0).reshape(4, 8).add(32 * step).sin()
    for part in model.values() if kind == "stages" else [model]:
        (part(inputs[:, : getattr(part, "in_features", 8)]) - target).square().mean().backward()
    optimizer.step()


if "saves-rank-0" in flaws:
    file, done = Path(os.environ["TORCHRELAY_OUTPUT"], "last.pt"), 0
    if file.exists():
        done, weights = torch.load(file)
        model.load_state_dict(weights)
    for step in range(done, 10**6):
        train(step)
        if step == 20 and rank == 0:
            torch.save((step + 1, model.state_dict()), file)

with Session(model=model, optimizer=optimizer) as session:
    for step in session.steps(10**6):
        train(step)
