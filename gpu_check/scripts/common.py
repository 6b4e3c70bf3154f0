"""What the checks' scripts share: the device, the attempt's number, and the events that a check reads."""

import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

ON_GPU = os.environ["GPU_CHECK_DEVICE"] == "cuda"
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


def attempt() -> int:
    return int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1


def record(kind: str, **facts: object) -> None:
    with Path("events.jsonl").open("a") as file:
        file.write(json.dumps({"kind": kind, "attempt": attempt(), "time": time.time(), **facts}) + "\n")


def kill_self() -> None:
    record("kill")
    os.kill(os.getpid(), signal.SIGKILL)


def join_group() -> None:
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
