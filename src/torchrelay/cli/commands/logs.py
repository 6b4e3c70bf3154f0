"""The `logs` command."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime, timedelta, timezone

import msgspec

from torchrelay.cli.arguments import (
    add_container_flags,
    add_job_name,
    connect,
    duration,
    positive_number,
    whole_number,
)
from torchrelay.cli.render.output import write_bytes
from torchrelay.client import LogOptions
from torchrelay.client.logs.lines import LogLine


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="stream new output, across restarts")
    add_container_flags(parser)
    ranks = parser.add_mutually_exclusive_group()
    ranks.add_argument("--all", action="store_true", help="every pod's lines, merged and prefixed")
    ranks.add_argument("--rank", metavar="R", type=whole_number, help="only this rank's lines, from any pod")
    parser.add_argument(
        "--attempt", metavar="A", type=positive_number, help="only this attempt's lines; the first is 1"
    )
    parser.add_argument("-t", "--tail", metavar="N", type=_line_count, help="only the last N lines")
    since = parser.add_mutually_exclusive_group()
    since.add_argument("--since", metavar="DURATION", type=_ago, help="only newer lines, such as 10m")
    since.add_argument(
        "--since-time", metavar="TIME", dest="since", type=_moment, help="only lines after this RFC 3339 time"
    )
    parser.add_argument("--timestamps", action="store_true", help="start each line with its time")


def execute(arguments: Namespace) -> None:
    options = LogOptions(
        follow=arguments.follow, tail=arguments.tail, since=arguments.since, timestamps=arguments.timestamps
    )
    client, name = connect(arguments), arguments.name
    where = {"instance": arguments.instance, "container": arguments.container, "options": options}
    if not arguments.all and arguments.rank is None and arguments.attempt is None:
        for output in client.logs(name, **where):
            write_bytes(output)
        return
    write = write_bytes if options.follow else sys.stdout.buffer.write
    for line in client.log_lines(name, rank=arguments.rank, attempt=arguments.attempt, **where):
        write(_prefixed(line, name, stamped=options.timestamps))
    sys.stdout.buffer.flush()


def _prefixed(line: LogLine, job: str, *, stamped: bool) -> bytes:
    """Return the line with its prefix. Each redraw of a progress bar gets one, or it would overwrite it."""
    author = f"rank {line.rank}" if line.rank is not None else line.pod.removeprefix(f"{job}-")
    prefix = (f"[{author}, attempt {line.attempt}] " if line.attempt else f"[{author}] ").encode()
    prefix += line.stamp if stamped else b""
    text = line.text.rstrip(b"\r\n")
    return prefix + text.lstrip(b"\r").replace(b"\r", b"\r" + prefix) + line.text[len(text) :]


def _line_count(text: str) -> int | None:
    return None if text == "-1" else whole_number(text)


def _ago(text: str) -> datetime:
    now = datetime.now(timezone.utc)
    return now - timedelta(seconds=min(duration(text), now.timestamp()))


def _moment(text: str) -> datetime:
    try:
        return msgspec.convert(text, datetime).astimezone()
    except (msgspec.ValidationError, ValueError, OverflowError):
        raise ArgumentTypeError(f"{text!r} is not a time such as 2026-01-02T15:04:05Z") from None
