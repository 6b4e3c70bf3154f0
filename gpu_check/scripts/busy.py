"""Spend nearly all the time waiting for the device, in C code, until the file `release` exists."""

from pathlib import Path

import torch
from common import DEVICE, ON_GPU, record


def wait_for_device() -> None:
    square = torch.ones(256, 256, device=DEVICE)
    record("busy")
    while not Path("release").exists():
        if ON_GPU:
            torch.cuda._sleep(10**9)  # A kernel that spins for so many cycles: about half a second.
        (square @ square).sum().item()


wait_for_device()
