"""Finish two collectives, wait until the file `release` exists, and then hang, in the first attempt."""

import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import DEVICE, attempt, join_group, record

from torchrelay.train import phase, progress

with phase("checks", hang_after="5m"):
    join_group()
    value = torch.ones(1, device=DEVICE)
    for step in (1, 2):
        dist.all_reduce(value)
        value.item()
        progress(step)
    record("reduced")
    while not Path("release").exists():
        time.sleep(0.05)
while attempt() == 1:
    signal.pause()
dist.destroy_process_group()
