"""Run distributed PyTorch training on a laptop or on Kubernetes.

The names below load on first use: the agent imports this package too, with only the standard library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchrelay.client import Client, Instance, JobInfo, LogOptions
    from torchrelay.model.errors import (
        InvalidJob,
        JobExists,
        JobNotFound,
        NotFound,
        TorchrelayError,
        WaitTimeout,
    )

__all__ = [
    "Client",
    "Instance",
    "InvalidJob",
    "JobExists",
    "JobInfo",
    "JobNotFound",
    "LogOptions",
    "NotFound",
    "TorchrelayError",
    "WaitTimeout",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'torchrelay' has no attribute {name!r}")
    errors = import_module("torchrelay.model.errors")
    return getattr(errors if hasattr(errors, name) else import_module("torchrelay.client"), name)
