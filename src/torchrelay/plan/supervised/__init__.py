"""The policies of a supervised job: a series of attempts, each run by the agents of the pods that exist."""

from torchrelay.plan.supervised.advance import advance, suspend, watch
from torchrelay.plan.supervised.attempts import stop
from torchrelay.plan.supervised.group import Group
from torchrelay.plan.supervised.orders import orders
from torchrelay.plan.supervised.pods import stop_pods

__all__ = ["Group", "advance", "orders", "stop", "stop_pods", "suspend", "watch"]
