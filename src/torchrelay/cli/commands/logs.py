from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime, timedelta, timezone

import msgspec

from torchrelay.cli.arguments import (
    add_container_flags,
    add_job_name,
    add_type_flag,
    connect,
    duration,
    whole_number,
)
from torchrelay.cli.output import write_bytes
from torchrelay.client import LogOptions


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    parser.add_argument(
        "-f", "--follow", action="store_true", help="wait for the container, and go on until it ends"
    )
    add_container_flags(parser)
    parser.add_argument("-t", "--tail", metavar="N", type=_line_count, help="only the last N lines")
    since = parser.add_mutually_exclusive_group()
    since.add_argument("--since", metavar="DURATION", type=_ago, help="only newer lines, such as 10m")
    since.add_argument(
        "--since-time", metavar="TIME", dest="since", type=_moment, help="the same, in RFC 3339"
    )
    parser.add_argument("--timestamps", action="store_true", help="start each line with its time")


def execute(arguments: Namespace) -> None:
    options = LogOptions(
        follow=arguments.follow, tail=arguments.tail, since=arguments.since, timestamps=arguments.timestamps
    )
    for output in connect(arguments).logs(
        arguments.name, instance=arguments.instance, container=arguments.container, options=options
    ):
        write_bytes(output)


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
