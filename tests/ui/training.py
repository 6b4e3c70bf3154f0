"""A DDP training whose rank 1 is slow, and crashes once. It holds still while the file `hold` exists."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

from torchrelay.train import Session

dist.init_process_group("gloo")
rank, words = dist.get_rank(), Path("words").read_text()
is_first_attempt = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def wait_for_release():
    print("holding still", flush=True)
    while Path("hold").exists():
        time.sleep(0.1)


with Session("checkpoints", model=model, optimizer=optimizer, save_every=10) as session:
    for step in session.steps(100_000):
        if is_first_attempt and (rank, step) == (1, 15):
            raise ValueError(words)
        if rank == 1 and Path("hold").exists():
            wait_for_release()
        loss = (model(torch.ones(2, 4)) - 1).square().mean()
        time.sleep(0.15 if rank == 1 else 0.01)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        session.log({words: step}, loss=loss)
        print(f"step {step} of rank {rank}: {words if step == 3 else 'fine'}", flush=True)
