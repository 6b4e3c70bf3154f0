"""One client for both places. The command line and the Kubeflow SDK are thin layers over it."""

from torchrelay.client.applying import Applied
from torchrelay.client.client import Client
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.place import ClusterError, LogOptions, NodeInfo, SeenEvent

__all__ = ["Applied", "Client", "ClusterError", "Instance", "JobInfo", "LogOptions", "NodeInfo", "SeenEvent"]
