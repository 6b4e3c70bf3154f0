"""The client for both backends. The command line and the Kubeflow SDK are thin layers over it."""

from torchrelay.client.backend import Applied, ClusterError, LogOptions, NodeInfo, SeenEvent
from torchrelay.client.client import Client
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.progress import Progress, RankUsage

__all__ = [
    "Applied",
    "Client",
    "ClusterError",
    "Instance",
    "JobInfo",
    "LogOptions",
    "NodeInfo",
    "Progress",
    "RankUsage",
    "SeenEvent",
]
