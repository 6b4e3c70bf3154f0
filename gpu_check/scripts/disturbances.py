"""The model, the data and the faults of the scripts that resume.

Attempt 1 trains undisturbed, to compare with. 2 starts anew and is killed, 3 is suspended, and 4 finishes.
"""

import hashlib
import os
import signal
import time
from pathlib import Path

import torch
from common import attempt, kill_self, record
from torch import Tensor, nn

EPOCHS, BATCH, SAVE_EVERY = 3, 8, 4
FROM_MEMORY = "GPU_CHECK_SNAPSHOTS" in os.environ
_SAMPLES, _KILL_AT, _STOP_AT = 80, 14, 23


def prepare() -> tuple[nn.Module, list[dict[str, Tensor]], str]:
    """Return the model, its samples and the checkpoint directory. Dropout draws on the device's generator."""
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))
    samples = [{"inputs": row, "labels": row.sum(0, keepdim=True)} for row in torch.randn(_SAMPLES, 16)]
    return model, samples, str(Path("undisturbed" if attempt() == 1 else "disturbed").absolute())


def on_step(step: int) -> None:
    """Record a step, counted from 1, whose optimizer has stepped, and bring on the fault that is due."""
    record("step", step=step)
    if (attempt(), step) == (2, _KILL_AT):
        # A Session commits in the background.
        while not (FROM_MEMORY or any(Path("disturbed").glob("checkpoint-*/*.json"))):
            time.sleep(0.01)
        kill_self()
    if (attempt(), step) == (3, _STOP_AT):
        _await_sigterm()


def on_trained(model: nn.Module) -> None:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    digest = hashlib.sha256(repr(weights.tolist()).encode()).hexdigest()
    record("trained", digest=digest, device=weights.device.type)
    if attempt() == 1:
        kill_self()


def _await_sigterm() -> None:
    """Hold the training in this step until the stop arrives, and then give the signal to its own handler."""
    received: list[int] = []
    handler = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    record("awaiting_stop")
    while not received:
        time.sleep(0.01)
    signal.signal(signal.SIGTERM, handler)
    signal.raise_signal(signal.SIGTERM)
