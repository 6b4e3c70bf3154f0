"""Directories and buckets that hold checkpoints, and the lease that one attempt has on each."""
