"""DDP training that knows nothing of torchrelay. It saves once, at step 10, and runs until told to finish.

A rank suffers the fault that the test writes to the file `fault-RANK`.
"""

import ctypes
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

SAVED_STEP = 10


def note(text):
    with Path("journal").open("a") as journal:
        journal.write(f"{attempt} {rank} {text}\n")


def suffer(fault):
    if fault == "exception":
        raise ValueError("a bad batch")
    if fault == "ecc":
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if fault == "segfault":
        ctypes.string_at(0)
    hoard = []
    if fault == "oom":
        print("caching the whole data set", flush=True)
    while fault == "oom":
        hoard.append(b"x" * (64 << 20))
    while fault == "stall":
        time.sleep(1)


attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1, int(os.environ["RANK"])
dist.init_process_group("gloo")
try:
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    step = 0
    if Path("checkpoint").exists():
        step, weights = torch.load("checkpoint")
        model.load_state_dict(weights)
    replica, optimizer = (
        torch.nn.parallel.DistributedDataParallel(model),
        torch.optim.SGD(model.parameters(), 1),
    )
    note(f"from {step} as {os.getpid()}")

    finished = torch.zeros(())
    while not finished:
        optimizer.zero_grad()
        replica(-torch.ones(1)).sum().backward()  # Each step adds one to the weight.
        optimizer.step()
        step += 1
        if step == SAVED_STEP and rank == 0:
            torch.save((step, model.state_dict()), "draft")
            Path("draft").replace("checkpoint")
        if step == SAVED_STEP + 2:
            note("trains")
        if (order := Path(f"fault-{rank}")).exists():
            fault = order.read_text()
            order.unlink()
            suffer(fault)
        finished += Path("finish").exists()
        dist.all_reduce(finished)
        time.sleep(0.1 if step > SAVED_STEP else 0)
    assert model.weight.item() == step
    note("finished")
    dist.barrier()
finally:
    # As many scripts do. The peers then fail before this rank's own error is out.
    dist.destroy_process_group()
