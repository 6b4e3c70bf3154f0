"""Inspect a job's checkpoints by their metadata. Tensors are never read."""

from torchrelay.client.checkpoints.listing import Checkpoint

__all__ = ["Checkpoint"]
