"""The server end of the agents' connections, on a cluster and on this machine. It decides nothing."""

from torchrelay.coordinator.server import Coordinator, new_credential

__all__ = ["Coordinator", "new_credential"]
