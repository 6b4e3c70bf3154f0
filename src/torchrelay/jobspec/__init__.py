"""Arena's `submit pytorch` arguments, and the PyTorchJob that Arena makes of them."""
