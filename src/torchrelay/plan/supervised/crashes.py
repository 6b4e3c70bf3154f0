"""What a rank's ending says: that it is at fault, or only that a peer has gone."""

import re

from torchrelay.model import supervision as kinds
from torchrelay.model.pod import Pod
from torchrelay.model.supervision import Cause
from torchrelay.plan.restarts import FIRST_SIGNAL_CODE
from torchrelay.plan.supervised.causes import of_rank, one_line
from torchrelay.wire.board import DIVERGED_TYPE
from torchrelay.wire.messages import Ending

# Only torch's own wording: a reset connection to a data store is the rank's own trouble.
_TRANSPORT = re.compile(
    r"gloo/transport|gloo::IoException|Gloo connectFullMesh|Connection closed by peer|monitoredBarrier"
    r"|Dist(Network|Store)Error|nccl(Remote|System)Error|NCCL communicator was aborted"
    r"|Watchdog caught collective|retrieving ncclUniqueId"
)
_KILLED_CODE = FIRST_SIGNAL_CODE + 9


def has_failed(ending: Ending) -> bool:
    return bool(ending.error or ending.signal or ending.exit_code)


def is_echo(ending: Ending) -> bool:
    """NCCL's watchdog answers a lost peer by aborting, so even a signal can be an echo."""
    if ending.error_type == DIVERGED_TYPE:
        return False
    could_be = bool(ending.error) or ending.signal in ("", "SIGABRT", "SIGPIPE")
    return could_be and has_failed(ending) and bool(_TRANSPORT.search(f"{ending.error}\n{ending.traceback}"))


def describe(ending: Ending) -> tuple[str, str]:
    """The kind of cause that it would be, and what the rank did."""
    error, signal = one_line(ending.error), one_line(ending.signal)
    killed = signal == "SIGKILL" or ending.exit_code == _KILLED_CODE or "killed by signal" in error
    if ending.error_type == DIVERGED_TYPE:
        kind, what = kinds.DIVERGED, f"diverged{error.removeprefix(DIVERGED_TYPE)}"
    elif is_echo(ending):
        kind, what = kinds.CONNECTION_LOST, f"lost its peers, and no rank is at fault{error and f': {error}'}"
    elif ending.out_of_memory and killed:
        kind, what = kinds.OUT_OF_MEMORY, "was killed for lack of memory"
    elif error:
        kind, what = kinds.EXCEPTION, f"raised {error}"
    elif signal:
        kind, what = kinds.SIGNAL, f"was killed by {signal}"
    else:
        kind, what = kinds.EXIT, f"exited with code {ending.exit_code}"
    return kind, what


def explain(ending: Ending, pod: Pod | None) -> Cause:
    """For an ending that has failed."""
    error, signal = one_line(ending.error), one_line(ending.signal)
    kind, what = describe(ending)
    return of_rank(
        kind,
        ending.rank,
        pod,
        what,
        ending.traceback,
        # A rank is killed as soon as it has reported an exception. Python would have exited 1.
        exit_code=1 if error and not ending.exit_code and not signal else ending.exit_code,
        signal=signal,
        error=error,
        place=one_line(ending.place),
    )


def explain_early_exit(ending: Ending, pod: Pod | None) -> Cause:
    return of_rank(kinds.EXIT, ending.rank, pod, "exited with code 0 while its peers needed it", exit_code=0)
