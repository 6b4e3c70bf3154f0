"""The manifest of every child that a job has."""

from torchrelay.plan.objects.pod import render_pod
from torchrelay.plan.objects.service import render_service
from torchrelay.plan.objects.supervised import render_secret
from torchrelay.plan.objects.tensorboard import render_tensorboard, render_tensorboard_service

__all__ = [
    "render_pod",
    "render_secret",
    "render_service",
    "render_tensorboard",
    "render_tensorboard_service",
]
