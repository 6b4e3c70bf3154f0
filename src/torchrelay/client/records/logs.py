"""Read the logs that pods have left in their job's record."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from itertools import chain, groupby

from torchrelay.client.backend import Backend
from torchrelay.client.info import JobInfo
from torchrelay.client.logs.lines import LogLine
from torchrelay.client.records.files import RecordFile, fetch
from torchrelay.model.safe_text import short_list

_LINE = re.compile(rb"([0-9]{1,10}\.[0-9]{6}) ([0-9]{1,10}) (-|[0-9]{1,9}) (.*)", re.DOTALL)
_TERMINAL_COMMAND = re.compile(rb"\x1b(?!\[[0-9;]{0,64}[mA-DGK]|\[\?25[hl])")
"""The start of any escape sequence but those of colours and progress bars."""


@contextmanager
def read_logs(
    backend: Backend,
    job: JobInfo,
    notify: Callable[[str], None],
    *,
    replica: str | None,
    skipped: Collection[str],
    tail: int | None,
) -> Iterator[dict[str, Iterator[LogLine]]]:
    """Give each recorded pod's lines by its key, but for the `skipped` UIDs. `tail` spares older segments."""
    pods = f"{re.escape(replica)}(-[0-9a-f]{{5}})?" if replica else ".*"
    with fetch(backend, job, notify, files="log-.*", pods=pods, skipped=skipped, lines=tail) as files:
        by_pod = {key: list(each) for (_, key), each in groupby(files, lambda each: each[:2])}
        if cut := [each[0].pod for each in by_pod.values() if _has_gap(each, from_start=tail is None)]:
            notify(
                f"the record lacks part of {short_list(cut)}'s log: it was too long, or the store was away"
            )
        yield {key: chain.from_iterable(map(_lines_of, each)) for key, each in by_pod.items()}


def _has_gap(segments: list[RecordFile], *, from_start: bool) -> bool:
    first, last = (int(segments[at].name.partition("-")[2]) for at in (0, -1))
    return len(segments) != last + 1 - (0 if from_start else first)


def _lines_of(segment: RecordFile) -> Iterator[LogLine]:
    rest = b""
    for chunk in segment.chunks():
        *lines, rest = (rest + chunk).split(b"\n")
        for found in filter(None, map(_LINE.fullmatch, lines)):
            yield LogLine(
                text=_TERMINAL_COMMAND.sub(b"^[", found[4]) + b"\n",
                time=datetime.fromtimestamp(float(found[1]), timezone.utc),
                pod=segment.pod,
                rank=None if found[3] == b"-" else int(found[3]),
                attempt=int(found[2]) or None,
            )
