"""FSDP2 in a Session."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from torchrelay.train import Session

dist.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(8, 8), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())
with Session(model=model, optimizer=optimizer) as session:
    for _ in session.steps(1000):
        optimizer.zero_grad()
        (model(torch.randn(4, 8)) - 1).square().mean().backward()
        optimizer.step()
