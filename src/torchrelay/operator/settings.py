"""How an operator is to run, beyond which jobs are its own."""

import socket
from dataclasses import dataclass
from typing import NamedTuple

from torchrelay import plan


class LeaseName(NamedTuple):
    namespace: str
    name: str


@dataclass(frozen=True, kw_only=True)
class OperatorOptions:
    planner_config: plan.PlannerConfig = plan.CLUSTER
    """The listener fills in its coordinator."""
    workers: int | None = None
    qps: float | None = None
    burst: int | None = None
    lease: LeaseName | None = None
    """With none, this is the only replica."""
    probes: socket.socket | None = None
    metrics: socket.socket | None = None
