"""A thin Kubernetes client.

`client` blocks, and is what commands use. `async_client` and `informer` serve the operator, and load aiohttp.
`config` finds the cluster and its credentials.
"""

from torchrelay.kube.client import Api
from torchrelay.kube.config import Config
from torchrelay.kube.config.loader import find_config, static_config
from torchrelay.kube.errors import ApiError, ConfigError, KubeError, Unreachable
from torchrelay.kube.resources import Resource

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
