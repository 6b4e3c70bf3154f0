"""Take one step of DDP in each attempt, and die after it as often as the argument says."""

import sys

import torch
import torch.distributed as dist
from common import DEVICE, attempt, join_group, kill_self, record
from torch.nn.parallel import DistributedDataParallel

join_group()
model = DistributedDataParallel(torch.nn.Linear(64, 64).to(DEVICE))
optimizer = torch.optim.AdamW(model.parameters())
loss = model(torch.randn(8, 64, device=DEVICE)).square().mean()
loss.backward()
optimizer.step()
record("step", loss=loss.item())  # `item` waits for the device.
if attempt() <= int(sys.argv[1]):
    kill_self()
dist.destroy_process_group()
