"""A script that reads its data in the way that it is told to, in a Session or with plain torch.save."""

import os
import sys
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

options = set(sys.argv[1:])
if "unseeded" not in options:
    torch.manual_seed(0)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
data = torch.rand(24 if "tiny" in options else 4000, 6, generator=torch.Generator().manual_seed(1))
net = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Linear(16, 1))
model = torch.nn.parallel.DistributedDataParallel(net)
if "compiled" in options:
    model = torch.compile(model, backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def stream(start):
    """This rank's share of global batches of 8."""
    for step in count(start):
        yield data[step * 8 % len(data) :][:8][rank::size]


def train(inputs):
    if "augments" in options:
        inputs = inputs * (1 + torch.rand(len(inputs), 1))
    model(data[-4:])  # An evaluation that forgot no_grad.
    optimizer.zero_grad()
    for piece in inputs.chunk(2):
        model(input=piece).square().mean().backward()
    optimizer.step()


if "epochs" in options:  # It saves at each epoch's end, and no random state.
    file, done = Path(os.environ["TORCHRELAY_OUTPUT"], "last.pt"), 0
    if file.exists():
        done, weights = torch.load(file)
        net.load_state_dict(weights)
    for epoch in count(done):
        for inputs in DataLoader(data, 4, shuffle=True):
            train(inputs)
        torch.save((epoch + 1, net.state_dict()), file.with_suffix(".new"))
        file.with_suffix(".new").replace(file)

from torchrelay.train import Session  # noqa: E402

with Session(
    model=model, optimizer=optimizer, save_every=50 if "saves-often" in options else None
) as session:
    start = {"restarts": 0, "repeats": max(session.step - 2, 0), "skips": session.step + bool(session.step)}
    batches = stream(next((start[each] for each in options & start.keys()), session.step))
    if "reshuffles" in options:
        batches = (each for _ in count() for each in DataLoader(data[:400], 8, shuffle=True))
    for _ in session.steps(10**6):
        train(next(batches))
