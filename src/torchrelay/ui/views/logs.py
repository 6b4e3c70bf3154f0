"""A job's logs, by rank and attempt, below the error that came first."""

import re
import shlex
from collections import deque
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from torchrelay.client import Client, JobInfo, LogOptions
from torchrelay.client.logs.lines import LogLine
from torchrelay.client.logs.pod import latest_attempt
from torchrelay.client.logs.source import records_of
from torchrelay.model.supervision import PLANNED_CAUSES
from torchrelay.ui.dashboard import Dashboard, Page, Parameters, whole_number
from torchrelay.ui.job_cache import CachedJob
from torchrelay.ui.queries import FOREVER
from torchrelay.ui.templating import StyledText, styled_lines

LINE_COUNTS = (200, 1000, 5000)
_MOST_PODS = 8
"""A larger job's page opens on rank 0's last attempt, which takes one pod's log."""
_LONGEST_LINE = 4000
_CLOCK_SKEW = timedelta(minutes=1)


class Selection(NamedTuple):
    rank: int | None
    attempt: int | None
    search: str
    lines: int


class ShownLine(NamedTuple):
    line: LogLine
    pieces: list[StyledText]


def view(dashboard: Dashboard, parameters: Parameters) -> Page:
    job = dashboard.job(parameters)
    info, _ = dashboard.with_pods(job)
    selection = _selection(info, parameters)
    running = sum(each.is_running for each in info.instances)
    log = (dashboard.searches if selection.search else dashboard.queries).get(
        ("logs", job.uid, selection),
        partial(_read, dashboard.client, job, selection),
        # With no pod, nothing is added, and reading the record may take a pod of its own.
        max_age=0.5 if running else FOREVER,
        version=(info.state, running, info.restarts),
    )
    faults = [
        each
        for each in records_of(info)
        if each.cause and each.cause.kind not in PLANNED_CAUSES and selection.attempt in (None, each.number)
    ]
    # With no recorded fault, `why` finds the first error in the pods' logs.
    needs_why = not (faults or info.seems_well or selection.attempt or job.deleted_as)
    values = {
        "job": job,
        "selection": selection,
        "line_counts": LINE_COUNTS,
        "records": records_of(info),
        "log": log,
        "is_live": bool(running),
        "fault": faults[-1] if faults else None,
        "diagnosis": dashboard.diagnosis(job) if needs_why else None,
        "command": _command(dashboard, job, selection),
    }
    return Page("logs.html", values)


def _selection(job: JobInfo, parameters: Parameters) -> Selection:
    if len(job.pod_names) > _MOST_PODS and not {"rank", "attempt"} & parameters.keys():
        parameters = {**parameters, "rank": "0", "attempt": str(latest_attempt(job) or "")}
    lines = min(whole_number(parameters, "lines") or LINE_COUNTS[0], LINE_COUNTS[-1])
    rank, attempt = whole_number(parameters, "rank"), whole_number(parameters, "attempt")
    return Selection(rank, attempt, parameters.get("q", ""), lines)


def _read(client: Client, job: CachedJob, selection: Selection) -> list[ShownLine]:
    """Return the last lines that match. Only a search reads more than the end of the log."""
    starts = (each.started_at for each in records_of(job.info) if each.number == selection.attempt)
    options = LogOptions(
        tail=None if selection.search else selection.lines,
        since=next((start - _CLOCK_SKEW for start in starts), None),
    )
    lines = client.log_lines(
        job.name, namespace=job.namespace, rank=selection.rank, attempt=selection.attempt, options=options
    )
    pattern = re.compile(f"({re.escape(selection.search)})", re.IGNORECASE)
    matching = (line for line in lines if pattern.search(line.text.decode(errors="replace")))
    return [
        ShownLine(line, _pieces(line, pattern if selection.search else None))
        for line in deque(matching, selection.lines)
    ]


def _pieces(line: LogLine, pattern: re.Pattern[str] | None) -> list[StyledText]:
    """Return a line's coloured text with its matches marked. A progress bar is in its last state."""
    text = line.text.rstrip(b"\r\n").rpartition(b"\r")[2].decode(errors="replace")
    [pieces] = styled_lines(text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}...")
    return [
        StyledText(part, f"{piece.style} match" if index % 2 else piece.style)
        for piece in pieces
        for index, part in enumerate(pattern.split(piece.text) if pattern else [piece.text])
    ]


def _command(dashboard: Dashboard, job: CachedJob, selection: Selection) -> str:
    flags = ["--all"] if selection.rank is None else [f"--rank={selection.rank}"]
    flags += [f"--attempt={selection.attempt}"] * bool(selection.attempt)
    flags += [f"--tail={selection.lines}"] * (not selection.search)
    command = dashboard.job_command(job, "logs", *flags)
    return f"{command} | grep -iF -e {shlex.quote(selection.search)}" if selection.search else command
