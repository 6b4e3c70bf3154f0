"""What the coordinator tells the planner about an agent."""

from __future__ import annotations

from datetime import datetime
from typing import NamedTuple

from torchrelay.wire.messages import Report


class Contact(NamedTuple):
    report: Report
    """Its last."""
    heard_at: datetime
    connected: bool = True
