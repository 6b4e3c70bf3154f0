"""Train with DDP and a Session, through the faults of `disturbances`."""

import torch
import torch.distributed as dist
from common import DEVICE, join_group
from disturbances import BATCH, EPOCHS, FROM_MEMORY, SAVE_EVERY, on_step, on_trained, prepare
from torch.nn.parallel import DistributedDataParallel

from torchrelay.train import Session

join_group()
layers, samples, directory = prepare()
model = DistributedDataParallel(layers.to(DEVICE))
optimizer = torch.optim.AdamW(model.parameters())
save_every, budget = (None, 1) if FROM_MEMORY else (SAVE_EVERY, 0)
with Session(
    directory, model=model, optimizer=optimizer, save_every=save_every, snapshot_budget=budget
) as session:
    for _ in session.epochs(EPOCHS):
        for batch in session.batches(samples, global_batch=BATCH):
            loss = torch.nn.functional.mse_loss(model(batch["inputs"].to(DEVICE)), batch["labels"].to(DEVICE))
            optimizer.zero_grad()
            session.weighted(loss).backward()
            optimizer.step()
            on_step(session.step + 1)
on_trained(model)
dist.destroy_process_group()
