"""Train with slow data and a busy device, and log the loss, until the file `release` exists."""

import time
from pathlib import Path

import torch
from common import DEVICE, ON_GPU, join_group
from torch.utils.data import DataLoader

from torchrelay import train


def load_slowly(samples: list[int]) -> torch.Tensor:
    time.sleep(0.1)
    return torch.ones(4)


join_group()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(DEVICE))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
held = torch.ones(2**30 if ON_GPU else 1, dtype=torch.uint8, device=DEVICE)
for step, batch in enumerate(DataLoader(range(10**6), collate_fn=load_slowly), 1):
    batch = batch.to(DEVICE)
    if ON_GPU:
        torch.cuda._sleep(4 * 10**7)  # About 20 ms, during which the host runs ahead.
        torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")  # DDP's first steps synchronize.
    else:
        time.sleep(0.02)
    loss = model(batch).sum()
    loss.backward()
    optimizer.step()
    train.log(seven=loss * 0 + 7, step=step)
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("default")
    if Path("release").exists():
        break
