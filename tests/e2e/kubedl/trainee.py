"""A trainer of KubeDL's kind: it meets its peers by KubeDL's variables, and saves when its AIMaster asks."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
checkpoint = Path("checkpoint")
state = torch.load(checkpoint) if checkpoint.exists() else {"step": 0, "model": model.state_dict()}
model.load_state_dict(state["model"])
replica = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with Path("starts").open("a") as starts:
    told = [os.environ["RANK"], os.environ["WORLD_SIZE"], sys.argv[1], os.environ["MASTER_ADDR"]]
    starts.write(f"{' '.join(told)} {state['step']}\n")

step, finished = state["step"], torch.zeros(1)
while not finished:
    optimizer.zero_grad()
    replica(torch.ones(2, 4)).square().mean().backward()
    optimizer.step()
    step += 1
    if dist.get_rank() == 0:
        with Path("steps").open("a") as steps:
            steps.write(f"{step}\n")
        for request in Path().glob("save-*"):
            if not (answer := Path(request.name.replace("save", "saved"))).exists():
                torch.save({"step": step, "model": model.state_dict()}, checkpoint)
                answer.write_text(str(step))
    finished.fill_(Path("finish").exists())
    dist.all_reduce(finished)
    time.sleep(0.2)
dist.destroy_process_group()
