"""Build a PyTorchJob from the options of `submit`, `run` or `PyTorchJobBuilder`. Start at `options`."""
