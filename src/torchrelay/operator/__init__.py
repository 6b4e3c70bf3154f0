"""Carries plans out on Kubernetes. It watches and never polls, and keeps no state of its own."""

from torchrelay.operator.listener import listen
from torchrelay.operator.server import check_access, serve

__all__ = ["check_access", "listen", "serve"]
