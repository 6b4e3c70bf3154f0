"""Checkpoints in memory that outlives the ranks. `tier` has the entry point."""
