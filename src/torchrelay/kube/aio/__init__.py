"""The asyncio side of the Kubernetes client."""

from torchrelay.kube.aio.client import AsyncApi
from torchrelay.kube.aio.informer import Cache

__all__ = ["AsyncApi", "Cache"]
