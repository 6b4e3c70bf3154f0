"""Turn a rank's classified ending into a cause."""

from torchrelay.model import supervision as kinds
from torchrelay.model.pod import Pod
from torchrelay.model.supervision import Cause
from torchrelay.plan.restarts import FIRST_SIGNAL_CODE
from torchrelay.plan.supervised.causes import of_rank, one_line
from torchrelay.protocol import failures
from torchrelay.protocol.messages import RankExit
from torchrelay.protocol.shared_progress import DIVERGED_TYPE

_KILLED_CODE = FIRST_SIGNAL_CODE + 9


def describe(ending: RankExit) -> tuple[str, str]:
    """Return the kind of cause that it would be, and what the rank did."""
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
    """Return the cause for an ending that has failed."""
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
