"""What a training script may import: `Session`, and the functions underneath it for other loops.

This runs on the image's Python, 3.8 or later. Importing it reads no rank, starts no thread and leaves CUDA
alone, so a process may import it and fork ranks later.
"""

from torchrelay.train import torch_version  # noqa: F401
from torchrelay.train.errors import CheckpointFailed, FolderRefused, SessionError, Superseded
from torchrelay.train.own_loop import save_requested, saved
from torchrelay.train.reporting import phase, progress
from torchrelay.train.session import Session

__all__ = [
    "CheckpointFailed",
    "FolderRefused",
    "Session",
    "SessionError",
    "Superseded",
    "phase",
    "progress",
    "save_requested",
    "saved",
]
