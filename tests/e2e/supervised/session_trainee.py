"""Training under Session, slowly until the file `hurry` appears. Rank 0 notes every step."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import TensorDataset

from torchrelay.train import Session

folder = Path(sys.argv[1])
dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(103, 8)
dataset = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
replica = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.9)

with Session(folder / "checkpoints", model=replica, optimizer=optimizer, save_every="1h") as session:
    for _ in session.epochs(150):
        for batch, targets in session.batches(dataset, global_batch=11):
            optimizer.zero_grad()
            session.weighted(torch.nn.functional.mse_loss(replica(batch), targets)).backward()
            optimizer.step()
            if dist.get_rank() == 0:
                with (folder / "steps").open("a") as steps:
                    steps.write(f"{session.step} {dist.get_world_size()}\n")
            time.sleep(0 if (folder / "hurry").exists() else 0.3)

if dist.get_rank() == 0:
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    (folder / "weights").write_text(json.dumps(weights.tolist()))
dist.barrier()
dist.destroy_process_group()
