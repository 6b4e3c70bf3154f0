"""The layout of a job's record, which its agents write beside its output and which outlives it.

    .torchrelay-record-NAME/results.json                   the results that were copied, with their sizes
    .torchrelay-record-NAME/UID/POD_KEY/job.json           the command, the commit and the status
    .torchrelay-record-NAME/UID/POD_KEY/log-000000, ...    lines of `TIME ATTEMPT RANK TEXT`

KEY is the start of the pod's UID, TIME a Unix time, and RANK `-` for the agent. Each file has one writer, and
is replaced whole, since a bucket cannot append.
"""

from __future__ import annotations

from torchrelay.protocol.log_markers import LogSource

FORMAT = 1
PREFIX = ".torchrelay-record-"
JOB_FILE = "job.json"
RESULTS_FILE = "results.json"
KEY_LENGTH = 8
LONGEST_LINE = 1 << 16

RESULTS_WAITING = "[ResultsWaiting]"
"""Ends the agent's line that asks an attached `run` to fetch the pod's results."""


def pod_directory(name: str, uid: str) -> str:
    return f"{name}_{uid[:KEY_LENGTH]}"


def segment_name(number: int) -> str:
    return f"log-{number:06}"


def format_lines(lines: bytes, source: LogSource, time: float) -> bytes:
    """Return whole lines as a segment holds them."""
    prefix = b"%.6f %d %s " % (time, source.attempt, b"-" if source.rank is None else b"%d" % source.rank)
    return prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n"
