"""A job's checkpoints as the client sees them: by their records, and never their tensors."""

from torchrelay.client.checkpoints.listing import Checkpoint

__all__ = ["Checkpoint"]
