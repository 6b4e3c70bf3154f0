"""The kinds of cause that end an attempt, their precedence, and the cause for a rank's exit."""

from typing import Any

from torchrelay.model import supervision as kinds
from torchrelay.model.pod import FIRST_SIGNAL_CODE, Pod
from torchrelay.model.supervision import Cause
from torchrelay.protocol import failures
from torchrelay.protocol.failures import DIVERGED_TYPE
from torchrelay.protocol.messages import RankExit

PLANNED = kinds.PLANNED_CAUSES
_ANNOUNCED = (
    kinds.PREEMPTED,
    kinds.EVICTED,
    kinds.DELETED,
    kinds.NODE_UNHEALTHY,
    kinds.NODE_PRESSURE,
    kinds.REJECTED,
)

FREE = (*PLANNED, *_ANNOUNCED, kinds.DEVICE_FAULT, kinds.NODE_LOST, kinds.UNREACHABLE)
"""The causes that use no retry, as the training is not at fault."""

NODE_FAULTS = (kinds.DEVICE_FAULT, kinds.REJECTED, kinds.NODE_PRESSURE)
"""The causes that are free only a few times, since the job itself may bring them about on any node."""

GRACEFUL = (*PLANNED, *_ANNOUNCED, kinds.TERMINATED)
"""The causes that leave every rank alive, so that the ranks get SIGTERM and time to save."""

SAVED_FOR = (kinds.RESIZED, *_ANNOUNCED)
"""The graceful causes after which the job restarts at once."""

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
_PRECEDENCE = {kind: index for index, kind in enumerate(_BLAME_ORDER)}

_MAX_LINE = 300
_MAX_TRACEBACK = 4000


def root_cause(*causes: Cause | None) -> Cause | None:
    """Return the most likely of the causes, or the first among equals.

    The kind decides and never the time, since a peer's error often arrives before the culprit's.
    """
    return min(filter(None, causes), key=lambda each: _PRECEDENCE.get(each.kind, 0), default=None)


def of_pod(kind: str, pod: Pod, what: str, **fields: Any) -> Cause:
    """Return a cause whose message names the pod and its node, followed by `what`."""
    node = pod.spec.node_name
    message = f"pod {pod.name}{f' on {node}' if node else ''} {what}"
    return Cause(kind=kind, message=message, pod=pod.name, node=node, **fields)


def of_rank(kind: str, rank: int, pod: Pod | None, what: str, traceback: str = "", **fields: Any) -> Cause:
    """Return a cause whose message names the rank and its node, followed by `what`."""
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


_KILLED_CODE = FIRST_SIGNAL_CODE + 9


def describe(ending: RankExit) -> tuple[str, str]:
    """Return the kind of cause for a rank's exit, and a phrase for what the rank did."""
    ending = failures.classified(ending)
    error, signal = one_line(failures.summary(ending)), one_line(ending.signal)
    quoted = error and f": {error}"
    killed = signal == "SIGKILL" or ending.exit_code == _KILLED_CODE or "killed by signal" in error
    if ending.reason == failures.DIVERGED:
        kind, what = kinds.DIVERGED, f"diverged{error.removeprefix(DIVERGED_TYPE)}"
    elif ending.reason == failures.DEVICE_FAULT:
        kind, what = kinds.DEVICE_FAULT, f"had a device fault{quoted}"
    elif ending.reason in failures.SECONDARY:
        kind, what = kinds.CONNECTION_LOST, f"lost its peers, and no rank is at fault{quoted}"
    elif ending.out_of_memory and killed:
        kind, what = kinds.OUT_OF_MEMORY, "was killed for lack of memory"
    elif ending.error:
        kind, what = kinds.EXCEPTION, f"raised {error}"
    elif signal:
        kind, what = kinds.SIGNAL, f"was killed by {signal}{quoted}"
    else:
        kind, what = kinds.EXIT, f"exited with code {ending.exit_code}{quoted}"
    return kind, what


def explain(ending: RankExit, pod: Pod | None) -> Cause:
    """Return the cause for a rank that has failed."""
    ending = failures.classified(ending)
    signal = one_line(ending.signal)
    kind, what = describe(ending)
    return of_rank(
        kind,
        ending.rank,
        pod,
        what,
        ending.traceback,
        # A rank is killed as soon as it has reported an exception. Python would have exited 1.
        exit_code=1 if ending.error and not ending.exit_code and not signal else ending.exit_code,
        signal=signal,
        error=one_line(failures.summary(ending)),
        place=one_line(ending.place),
    )


def explain_early_exit(ending: RankExit, pod: Pod | None) -> Cause:
    return of_rank(kinds.EXIT, ending.rank, pod, "exited with code 0 while its peers needed it", exit_code=0)


def explain_timeout(timeouts: list[RankExit], world_size: int) -> Cause:
    """Return the cause for an attempt in which these ranks timed out, and none has a failure of its own.

    The first to time out closes its connections, so the others may report that instead.
    """
    error = one_line(failures.summary(timeouts[0]))
    if len(timeouts) == world_size:
        what = "every rank timed out in a collective, so their calls differ or the network failed"
    else:
        what = f"{len(timeouts)} of {world_size} ranks timed out in a collective, and no rank stands out"
    return Cause(kind=kinds.CONNECTION_LOST, message=f"{what}: {error}", error=error)
