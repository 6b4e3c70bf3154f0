"""Classify a rank's failure: its own, its device's, or only the result of a peer's.

The agent does this with all that the rank wrote, and reports a reason code. The planner does it for
older agents, with the text that they send. The phrases are those of torch, gloo, NCCL and the CUDA runtime.
"""

from __future__ import annotations

import re
import threading
from dataclasses import replace

from torchrelay.protocol.messages import RankExit

# The values of `RankExit.reason`.
DIVERGED = "Diverged"
DEVICE_FAULT = "DeviceFault"
PEER_LOST = "PeerLost"
COLLECTIVE_TIMEOUT = "CollectiveTimeout"
OWN = "Own"

DIVERGED_TYPE = "torchrelay.train.errors.Diverged"
"""The exception that a rank raises when its parameters are no longer finite."""
PEER_EXITED_TYPE = "torchrelay.train.errors.PeerExited"
"""The exception that a rank raises when another has left the training loop."""

SECONDARY = (PEER_LOST, COLLECTIVE_TIMEOUT)
"""The reasons that point at another rank."""

_PHRASES = {
    # The first reason with a phrase in the text applies: a rank with a fault of its own then loses its peers.
    DEVICE_FAULT: (
        "uncorrectable ECC error encountered",
        "uncorrectable NVLink error detected",
        "device(s) is/are busy or unavailable",
        "CUDA-capable devices are busy or unavailable",
        "system not yet initialized",
        "system has unsupported display driver / cuda driver combination",
        "CUDA error: unknown error",
        "CUDA unknown error",
        "GPU has fallen off the bus",
        "GPU is lost",
    ),
    OWN: (
        "device-side assert triggered",
        "an illegal memory access was encountered",
        "an illegal instruction was encountered",
        "CUDA error: misaligned address",
        "CUDA error: out of memory",
        "CUDA out of memory",
    ),
    COLLECTIVE_TIMEOUT: (
        "Watchdog caught collective",
        "timed out in blocking wait",
        "watchdog got stuck for",
        "Heartbeat monitor timed out",
        "Terminating the process after attempting to dump debug info",
        "ms for recv operation to complete",
        "ms for send operation to complete",
    ),
    # Only these libraries' own wording: a reset connection to a data store is the rank's own trouble.
    PEER_LOST: (
        PEER_EXITED_TYPE,
        "gloo/transport",
        "gloo::IoException",
        "Gloo connectFullMesh",
        "Connection closed by peer",
        "monitoredBarrier",
        "DistNetworkError",
        "DistStoreError",
        "ncclRemoteError",
        "remote process exited",
        "unexpected exit of a remote peer",
        "NCCL communicator was aborted",
        "retrieving ncclUniqueId",
        "Invalid access of peer GPU memory",
    ),
}
_CUDA_HINTS = re.compile(r"\n(Search for `|CUDA kernel errors might |For more detailed error ).*", re.DOTALL)
"""The general advice that torch appends to every CUDA error."""
_WHAT = "what():"
_LAST_ERROR = "Last error:"
_NCCL_LOST_A_SOCKET = re.compile(
    rf"{_LAST_ERROR}\s*.*(Connection (reset|closed|refused)|connection abort|Broken pipe)"
)
"""ncclSystemError is a local failure, unless the system call that failed was one to a peer."""
_SECONDARY_SIGNALS = ("", "SIGABRT", "SIGPIPE")
"""NCCL's watchdog answers a lost peer by aborting."""

_PERMANENT_TYPES = (
    *("ModuleNotFoundError", "ImportError", "SyntaxError", "IndentationError", "TabError", "NameError"),
    *("UnboundLocalError", "AttributeError", "TypeError", "ValueError", "KeyError", "IndexError"),
    *("AssertionError", "NotImplementedError", "ZeroDivisionError", "RecursionError"),
    *("FileNotFoundError", "IsADirectoryError", "NotADirectoryError"),
    "torchrelay.train.errors.FolderRefused",
)
_WRONG_TENSOR = re.compile(
    r"RuntimeError: .*(shapes? |size mismatch|[Ss]izes? of tensor|in loading state_dict|same (dtype|device)"
    r"|[Ee]xpected (input|scalar type)|does not require grad)"
)

_SCANNED = [each.encode() for phrases in (*_PHRASES.values(), (_WHAT, _LAST_ERROR)) for each in phrases]
_LINE_BYTES = 4096
_FIRST_LINE_CHARACTERS = 140


def has_failed(rank_exit: RankExit) -> bool:
    return bool(rank_exit.error or rank_exit.signal or rank_exit.exit_code)


def is_secondary_failure(rank_exit: RankExit) -> bool:
    return classified(rank_exit).reason in SECONDARY


def is_permanent(error: str) -> bool:
    """Return whether waiting cannot help against an exception, given as its type and text."""
    return error.partition(":")[0] in _PERMANENT_TYPES or bool(_WRONG_TENSOR.match(error))


def classified(rank_exit: RankExit, output: str | None = None) -> RankExit:
    """Return the exit with its `reason` and `detail` filled in. `output` is an ErrorScanner's text.

    An exception is classified by its own text, unless that only says that the process group broke.
    """
    if rank_exit.reason or not has_failed(rank_exit):
        return rank_exit
    if rank_exit.error_type == DIVERGED_TYPE:
        return replace(rank_exit, reason=DIVERGED)
    text = f"{rank_exit.error}\n{rank_exit.traceback}"
    if output is not None and not rank_exit.error_type:
        text = output
    elif output and _match(text)[0] in SECONDARY:
        text = f"{output}\n{text}"
    reason, line = _match(text)
    if reason in SECONDARY and not rank_exit.error and rank_exit.signal not in _SECONDARY_SIGNALS:
        return replace(rank_exit, reason=OWN)
    if rank_exit.error_type and (not line or line in rank_exit.error):
        return replace(rank_exit, reason=reason)
    what = "" if line else _last_line_with(_WHAT, text)
    return replace(rank_exit, reason=reason, detail=_with_last_error(line or what, text))


def summary(rank_exit: RankExit) -> str:
    """Return a classified exit's error, with the decisive part first so that it survives truncation."""
    error = _CUDA_HINTS.sub("", _with_last_error(rank_exit.error, rank_exit.error))
    if not rank_exit.detail or rank_exit.detail in error:
        return error
    if rank_exit.error_type:
        return f"{_first_line(error)}, after {rank_exit.detail}"
    return f"{error}: {rank_exit.detail}" if error else rank_exit.detail


class ErrorScanner:
    """Keeps the lines of a stream that `classified` needs, however much follows them.

    One thread may add while another reads.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unfinished = b""
        self._lines: dict[bytes, bytes] = {}
        """The last line with each phrase."""
        self._earlier: set[bytes] = set()
        """The phrases that were last seen before the last call of `note_progress`."""
        self._progress: object = None

    @property
    def text(self) -> str:
        with self._lock:
            return b"\n".join(self._lines.values()).decode(errors="replace")

    def add(self, data: bytes) -> None:
        heading = _LAST_ERROR.encode()
        text = (self._unfinished + data).replace(heading + b"\n", heading + b" ")
        self._unfinished = text[max(text.rfind(b"\n"), text.rfind(b"\r")) + 1 :][-_LINE_BYTES:]
        for phrase in _SCANNED:
            at = text.rfind(phrase)
            if at >= 0:
                start = max(text.rfind(b"\n", 0, at), text.rfind(b"\r", 0, at)) + 1
                start = start if at - start < _LINE_BYTES // 2 else at
                with self._lock:
                    self._lines[phrase] = text[start : start + _LINE_BYTES].partition(b"\n")[0]
                    self._earlier.discard(phrase)

    def note_progress(self, progress: object) -> None:
        """Forget the errors that the rank has trained on after. `progress` changes with each step."""
        with self._lock:
            if progress != self._progress:
                self._lines = {key: line for key, line in self._lines.items() if key not in self._earlier}
            self._progress, self._earlier = progress, set(self._lines)


def _match(text: str) -> tuple[str, str]:
    """Return the reason that the text gives, and the line that gives it."""
    for reason, phrases in _PHRASES.items():
        for phrase in phrases:
            if phrase in text:
                return reason, _last_line_with(phrase, text)
    return PEER_LOST if _NCCL_LOST_A_SOCKET.search(text) else OWN, ""


def _last_line_with(phrase: str, text: str) -> str:
    line = next((each for each in reversed(text.splitlines()) if phrase in each), "")
    return line.rpartition(_WHAT)[2].strip()


def _with_last_error(message: str, text: str) -> str:
    """NCCL gives the failed call last, behind two lines that are the same for every error of its class."""
    _, found, rest = text.rpartition(_LAST_ERROR)
    if not (found and rest.strip()):
        return message
    return f"{_first_line(message)} {_LAST_ERROR} {rest.strip().splitlines()[0]}".strip()


def _first_line(text: str) -> str:
    line = text.partition("\n")[0]
    if len(line) > _FIRST_LINE_CHARACTERS:
        return line[:_FIRST_LINE_CHARACTERS].rpartition(" ")[0] + " ..."
    return line
