"""A plain DDP, FSDP2 or tensor-parallel script that knows nothing of torchrelay, with a rank to slow down.

A sleep stands in for most of the GPU's work, so that ranks do not compete for the cores. The slow rank and
its cause are read at each step from the file that --fault names, as `RANK CAUSE SHARE`.
"""

import argparse
import gc
import io
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--tp", action="store_true")
parser.add_argument("--seconds", type=float, default=0.05, help="of a step")
parser.add_argument("--products", type=int, help="compute this many matrix products, instead of sleeping")
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--chores", action="store_true", help="rank 0 logs, evaluates and saves")
parser.add_argument("--fault", type=Path, default=Path("fault"))
parser.add_argument("--journal", type=Path, help="gets the time of each step, and the fault in it")
arguments = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.set_num_threads(1)
fault, extra, work = "", {}, arguments.seconds
MATRIX = torch.randn(256, 256)


class Samples(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(0.0005 + extra.get("data", 0) * work)
        return torch.randn(8, 16)


class Device(nn.Linear):
    def forward(self, batch):
        if arguments.products:
            for _ in range(round(arguments.products * (1 + extra.get("compute", 0)))):
                MATRIX @ MATRIX
        else:
            time.sleep(arguments.seconds * 0.9 + extra.get("compute", 0) * work)
        return super().forward(batch)


def collect_garbage(seconds):
    """Run real collections for that long. Each is short, since the heap is frozen."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        gc.collect()


def do_chores(step, loss):
    print(f"step {step} loss {loss.item():.4f}", flush=True)
    time.sleep(arguments.seconds * 0.1)  # An experiment tracker's call.
    if step % 20 == 0:
        with torch.no_grad():
            for batch in DataLoader(Samples(10)):
                evaluated(batch)
                time.sleep(arguments.seconds * 0.3)
    if step % 30 == 0:
        torch.save(evaluated.state_dict(), io.BytesIO())
        time.sleep(arguments.seconds * 4)


model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(8), Device(16, 16))
evaluated = nn.Linear(16, 16)
if arguments.fsdp:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model[2], model):
        fully_shard(module, mesh=mesh)
elif arguments.tp:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model.extend([nn.Linear(16, 16), nn.Linear(16, 16)])
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    parallelize_module(model, mesh, {"3": ColwiseParallel(), "4": RowwiseParallel()})
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
gc.freeze()
heap = [[] for _ in range(5000)]
journal = arguments.journal.open("a", buffering=1) if arguments.journal and rank == 0 else None

step = 0
while step < arguments.steps:
    for batch in DataLoader(Samples(min(500, arguments.steps - step))):
        loss = model(batch).square().mean()
        collect_garbage(extra.get("gc", 0) * work)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if arguments.chores and rank == 0:
            do_chores(step, loss)
        fault = arguments.fault.read_text() if arguments.fault.exists() else ""
        who, cause, share = fault.split() or ("", "", 0)
        extra = {cause: float(share)} if who in (str(rank), "all") else {}
        if journal:
            journal.write(f"{time.time()} {step} {fault}\n")
dist.destroy_process_group()
