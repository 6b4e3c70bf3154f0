"""Let a collective time out in the first attempt.

NCCL refuses two ranks on one GPU, so there the only rank queues its collective behind a long kernel. The
watchdog counts from when a collective is queued until its CUDA event completes, whatever the group's size.
gloo has no watchdog, so on the CPU a second rank stays away.
"""

import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from common import DEVICE, ON_GPU, attempt, join_group

# 15 s at 2 GHz. The kernel must end by itself, as the watchdog's abort of the communicator may wait for it.
SPIN_CYCLES = 30 * 10**9

join_group()
value = torch.ones(1, device=DEVICE)
dist.all_reduce(value)  # Sets up the communicator, which would otherwise wait for the kernel.
value.item()
if attempt() == 1:
    if dist.get_rank() == 0:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        if ON_GPU:
            torch.cuda._sleep(SPIN_CYCLES)
        dist.all_reduce(value)
    while True:  # A wait inside CUDA could hold a lock that the watchdog needs.
        signal.pause()
dist.destroy_process_group()
