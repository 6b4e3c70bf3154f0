"""Carries plans out on Kubernetes. It watches and never polls, and keeps no state of its own."""

from torchrelay.operator.controller import check_access, serve
from torchrelay.operator.listener import listen

__all__ = ["check_access", "listen", "serve"]
