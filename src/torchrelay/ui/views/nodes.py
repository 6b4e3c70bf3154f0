"""The nodes: their free GPUs, and the faults that jobs have had on them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from torchrelay.client import NodeInfo
from torchrelay.model.history import Cause
from torchrelay.model.safe_text import count
from torchrelay.model.supervision import PLANNED_CAUSES
from torchrelay.ui.dashboard import Dashboard, Page, Parameters
from torchrelay.ui.history_page import Headline
from torchrelay.ui.job_cache import CachedJob

_MOST_FAULTS = 20


class Fault(NamedTuple):
    time: datetime
    job: CachedJob
    cause: Cause


class NodeRow(NamedTuple):
    name: str
    node: NodeInfo | None
    """None if it has left the cluster, or may not be read."""
    faults: list[Fault]

    @property
    def free_gpus(self) -> int:
        """Those that a new pod could get."""
        if not (self.node and self.node.status == "Ready"):
            return 0
        return max(0, self.node.total_gpus - self.node.unhealthy_gpus - self.node.allocated_gpus)

    @property
    def jobs(self) -> int:
        return len({fault.job.uid for fault in self.faults})

    @property
    def kinds(self) -> list[tuple[str, int]]:
        return Counter(fault.cause.kind for fault in self.faults).most_common()


def view(dashboard: Dashboard, parameters: Parameters) -> Page:
    jobs = {job.uid: job for job in (*(dashboard.deleted_jobs().value or ()), *dashboard.jobs())}
    result = dashboard.queries.get("nodes", dashboard.client.nodes, max_age=5)
    nodes, faults = {node.name: node for node in result.value or ()}, _faults(jobs.values())
    by_node: dict[str, list[Fault]] = defaultdict(list)
    for fault in faults:
        by_node[fault.cause.node].append(fault)
    rows = [NodeRow(name, nodes.get(name), by_node[name]) for name in {*nodes, *by_node}]
    # A node that fails several jobs is a likelier culprit than one on which a single job keeps failing.
    rows.sort(key=lambda row: (-row.jobs, -len(row.faults), row.name))
    total = sum(node.total_gpus for node in nodes.values())
    ready = sum(node.status == "Ready" for node in nodes.values())
    known = [
        Headline("Nodes", f"{len(nodes):,}", f"{ready:,} ready for new pods"),
        Headline(
            "Free GPUs",
            f"{sum(row.free_gpus for row in rows):,}",
            f"of {total:,}" if total else "no node has any",
        ),
    ]
    hit = count(len({fault.job.uid for fault in faults}), "job")
    values = {
        "result": result,
        "headlines": [*known * bool(nodes), Headline("Faults", f"{len(faults):,}", f"in {hit}")],
        "rows": rows,
        "faults": faults[:_MOST_FAULTS],
    }
    return Page("nodes.html", values)


def _faults(jobs: Iterable[CachedJob]) -> list[Fault]:
    """Return the faults in the jobs' histories that name a node, newest first."""
    faults = [
        Fault(record.ended_at or record.started_at, job, record.cause)
        for job in jobs
        if (history := job.status.supervision_state.history)
        for record in history.attempts
        if record.cause and record.cause.node and record.cause.kind not in PLANNED_CAUSES
    ]
    return sorted(faults, key=lambda fault: fault.time, reverse=True)
