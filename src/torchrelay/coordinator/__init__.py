"""The server end of the agents' connections, on a cluster and on this machine. It decides nothing."""

from torchrelay.coordinator.credentials import new_credential
from torchrelay.coordinator.server import Coordinator

__all__ = ["Coordinator", "new_credential"]
