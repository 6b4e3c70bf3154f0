"""Run distributed PyTorch training on a laptop or on Kubernetes.

The names below load on first use: the agent imports this package too, with only the standard library.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchrelay.client import Client, Instance, JobInfo, LogOptions, NodeInfo, Progress, RankUsage
    from torchrelay.client.checkpoints.listing import Checkpoint
    from torchrelay.explain.diagnosis import Diagnosis
    from torchrelay.explain.history_view import JobHistory
    from torchrelay.jobspec.builder import BuiltJob, PyTorchJobBuilder
    from torchrelay.model.errors import (
        InvalidArguments,
        InvalidJob,
        JobExists,
        JobNotFound,
        NotFound,
        TorchrelayError,
        WaitTimeout,
    )

__all__ = [
    "BuiltJob",
    "Checkpoint",
    "Client",
    "Diagnosis",
    "Instance",
    "InvalidArguments",
    "InvalidJob",
    "JobExists",
    "JobHistory",
    "JobInfo",
    "JobNotFound",
    "LogOptions",
    "NodeInfo",
    "NotFound",
    "Progress",
    "PyTorchJobBuilder",
    "RankUsage",
    "TorchrelayError",
    "WaitTimeout",
]


_HOMES = (
    "model.errors",
    "client",
    "jobspec.builder",
    "explain.diagnosis",
    "explain.history_view",
    "client.checkpoints.listing",
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        if found := getattr(import_module(f"torchrelay.{home}"), name, None):
            return found
    raise AttributeError(f"module 'torchrelay' has no attribute {name!r}")
