"""Trains reference_model.py in a Session. Its steps also wait as for a GPU.

Each rank notes its attempt and pid in `ranks`, and each step that it finishes in `steps`. A file `fault-RANK`
names a moment at which that rank kills itself. It ends at `--steps`, or at the step in the file `until`.
It does not start while there is a file `slow-start`.
"""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from reference_model import GLOBAL_BATCH, WAIT_SECONDS, WIDTH, build_model, build_optimizer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from torchrelay.train import Session

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--width", type=int, default=WIDTH)
parser.add_argument("--wait", type=float, default=WAIT_SECONDS)
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--budget", type=float)
parser.add_argument("--fsdp", action="store_true")
options = parser.parse_args()


def note(file, *fields):
    with (options.folder / file).open("a") as notes:
        notes.write(" ".join(map(str, (os.environ.get("TORCHRELAY_ATTEMPT"), rank, *fields))) + "\n")


def die_if_asked(moment):
    request = options.folder / f"fault-{rank}"
    if request.exists() and request.read_text() == moment:
        request.unlink()
        os.kill(os.getpid(), signal.SIGKILL)


def write_half(file, data, offset, write=os.pwrite):
    die_if_asked("copy" if offset > 4 * options.width**2 else "")
    return write(file, data, offset)


def between_groups(*arguments, update=torch._fused_adamw_, **keywords):
    update(*arguments, **keywords)
    die_if_asked("optimizer")


while (options.folder / "slow-start").exists():
    time.sleep(0.05)
torch.set_num_threads(1)
dist.init_process_group("gloo")
rank = dist.get_rank()
model = build_model(options.width)
if options.fsdp:
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer, schedule = build_optimizer(model)
data = torch.utils.data.TensorDataset(torch.randn(1000, options.width))
torch.manual_seed(rank)
os.pwrite, torch._fused_adamw_ = write_half, between_groups

settings = {} if options.budget is None else {"snapshot_budget": options.budget}
last = options.folder / "until"
with Session(
    options.folder / "saves", model=model, optimizer=optimizer, schedule=schedule, **settings
) as session:
    note("ranks", os.getpid(), session.step)
    for _ in session.epochs(10**9):
        for (inputs,) in session.batches(data, global_batch=GLOBAL_BATCH):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), inputs)
            time.sleep(options.wait)
            session.weighted(loss).backward()
            optimizer.step()
            schedule.step()
            note("steps", session.step + 1, time.time())
            if is_last := session.step + 1 >= (int(last.read_text()) if last.exists() else options.steps):
                break
        if is_last:
            break

weights = [each.detach().to_local() if options.fsdp else each.detach() for each in model.parameters()]
note("weights", hashlib.sha256(b"".join(each.numpy().tobytes() for each in weights)).hexdigest())
dist.barrier()
dist.destroy_process_group()
