"""Render the manifests of a job's children."""

from torchrelay.plan.render.replica import render_pod, render_service
from torchrelay.plan.render.supervised import render_secret
from torchrelay.plan.render.tensorboard import render_tensorboard, render_tensorboard_service

__all__ = [
    "render_pod",
    "render_secret",
    "render_service",
    "render_tensorboard",
    "render_tensorboard_service",
]
