"""What a training script may import: `Session`, and the functions underneath it for other loops.

This runs on the image's Python, 3.8 or later. Importing it reads no rank, starts no thread and leaves CUDA
alone, so a process may import it and fork ranks later.
"""

import torch

# First, so that an old torch gives this error and not one from deep inside another module.
if tuple(int(number) for number in torch.__version__.split(".")[:2]) < (2, 3):
    raise ImportError(f"torchrelay.train needs torch 2.3 or later, and this is {torch.__version__}")

from torchrelay.train.errors import CheckpointFailed, Diverged, FolderRefused, SessionError, Superseded
from torchrelay.train.runtime.metrics import log
from torchrelay.train.runtime.reporting import phase, progress
from torchrelay.train.runtime.save_coordinator import save_requested, saved
from torchrelay.train.session import Session

__all__ = [
    "CheckpointFailed",
    "Diverged",
    "FolderRefused",
    "Session",
    "SessionError",
    "Superseded",
    "log",
    "phase",
    "progress",
    "save_requested",
    "saved",
]
