"""Imported first, so that an old torch gives this error and not one from deep inside another module."""

import torch

if tuple(int(number) for number in torch.__version__.split(".")[:2]) < (2, 3):
    raise ImportError(f"torchrelay.train needs torch 2.3 or later, and this is {torch.__version__}")
