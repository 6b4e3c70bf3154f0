"""The asyncio side of the Kubernetes client."""

from torchrelay.kube.aio.cache import Cache
from torchrelay.kube.aio.client import AsyncApi

__all__ = ["AsyncApi", "Cache"]
