"""What the coordinator tells the planner about an agent."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import NamedTuple, Sequence

from torchrelay.protocol.messages import Report


class Contact(NamedTuple):
    report: Report
    """Its last."""
    heard_at: datetime
    connected: bool = True

    def moment(self, seconds: float) -> datetime:
        """An agent's times count from its own start of the attempt, so no two clocks need agree."""
        return self.heard_at - timedelta(seconds=self.report.progress.elapsed - seconds)


def last_advance(members: Sequence[Contact]) -> datetime:
    """An attempt's last step, or its start. Output counts too, unless some rank reports steps."""
    counts_output = all(each.report.progress.step is None for each in members)

    def moment(contact: Contact) -> datetime:
        progress = contact.report.progress
        latest = max(progress.stepped_at or 0, (progress.output_at or 0) if counts_output else 0)
        return contact.moment(latest)

    return max(map(moment, members))
