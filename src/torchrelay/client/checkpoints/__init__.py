"""Inspect a job's checkpoints by their metadata. Tensors are never read."""
