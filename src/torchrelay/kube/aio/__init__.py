"""The asyncio side of the Kubernetes client. Importing it loads aiohttp, which is slow."""

from .cache import Cache
from .client import AsyncApi

__all__ = ["AsyncApi", "Cache"]
