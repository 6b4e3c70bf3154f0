"""A thin Kubernetes client. Everything here blocks; `torchrelay.kube.aio` has the asyncio side."""

from .client import Api
from .config import Config, static_config
from .discovery import find_config
from .errors import ApiError, ConfigError, KubeError, Unreachable
from .paths import Resource

__all__ = [
    "Api",
    "ApiError",
    "Config",
    "ConfigError",
    "KubeError",
    "Resource",
    "Unreachable",
    "find_config",
    "static_config",
]
