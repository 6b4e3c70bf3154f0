"""What each kind of cause means for the job, and how one is written down."""

from typing import Any

from torchrelay.model import supervision as kinds
from torchrelay.model.pod import Pod
from torchrelay.model.supervision import Cause

PLANNED = (kinds.DEADLINE, kinds.SUSPENDED, kinds.RESIZED)
_ANNOUNCED = (
    kinds.PREEMPTED,
    kinds.EVICTED,
    kinds.DELETED,
    kinds.NODE_UNHEALTHY,
    kinds.NODE_PRESSURE,
    kinds.REJECTED,
)

FREE = (*PLANNED, *_ANNOUNCED, kinds.DEVICE_FAULT, kinds.NODE_LOST, kinds.UNREACHABLE)
"""Nothing that the training did, so they cost no retry."""

NODE_FAULTS = (kinds.DEVICE_FAULT, kinds.REJECTED, kinds.NODE_PRESSURE)
"""Of those, the ones that the job may bring about on any node, and that are free only a few times."""

GRACEFUL = (*PLANNED, *_ANNOUNCED, kinds.TERMINATED)
"""Every rank is still there, so they get SIGTERM and the time to save."""

SAVED_FOR = (kinds.RESIZED, *_ANNOUNCED)
"""The graceful ones after which the job goes straight on."""

_BLAME_ORDER = (
    *PLANNED,
    *_ANNOUNCED,
    kinds.DEVICE_FAULT,
    kinds.DIVERGED,
    kinds.OUT_OF_MEMORY,
    kinds.SIGNAL,
    kinds.EXCEPTION,
    kinds.SETUP_FAILED,
    kinds.POD_FAILED,
    kinds.EXIT,
    kinds.NODE_LOST,  # A node that powers off sends SIGTERM first.
    kinds.TERMINATED,
    kinds.UNREACHABLE,
    kinds.HANG,
    kinds.CONNECTION_LOST,
)
_PRECEDENCE = {kind: place for place, kind in enumerate(_BLAME_ORDER)}

_MAX_LINE = 300
_MAX_TRACEBACK = 4000


def likeliest(*causes: Cause | None) -> Cause | None:
    """By kind and never by time: a peer's error often arrives before the culprit's. Of equals, the first."""
    return min(filter(None, causes), key=lambda each: _PRECEDENCE.get(each.kind, 0), default=None)


def of_pod(kind: str, pod: Pod, what: str, **fields: Any) -> Cause:
    node = pod.spec.node_name
    message = f"pod {pod.name}{f' on {node}' if node else ''} {what}"
    return Cause(kind=kind, message=message, pod=pod.name, node=node, **fields)


def of_rank(kind: str, rank: int, pod: Pod | None, what: str, traceback: str = "", **fields: Any) -> Cause:
    name, node = (pod.name, pod.spec.node_name) if pod else ("", "")
    return Cause(
        kind=kind,
        message=f"rank {rank}{f' on {node}' if node else ''} {what}",
        rank=rank,
        pod=name,
        node=node,
        traceback=traceback[-_MAX_TRACEBACK:],
        **fields,
    )


def one_line(text: str) -> str:
    line = " ".join(text[: 4 * _MAX_LINE].split())
    return line if len(line) <= _MAX_LINE else f"{line[: _MAX_LINE - 3]}..."
