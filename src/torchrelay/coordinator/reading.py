"""Read what an agent sends. It runs beside the user's code, so nothing in it is taken on trust."""

import msgspec

from torchrelay.wire.messages import VERSION, Hello, Report

_HELLO = msgspec.json.Decoder(Hello)
_REPORT = msgspec.json.Decoder(Report)
_MAX_SECONDS = 10**9


class Refused(Exception):
    """The connection is closed, and what it sent changes nothing."""


def read_hello(line: bytes) -> Hello:
    try:
        hello = _HELLO.decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused("it sent no hello") from error
    if hello.version > VERSION:
        raise Refused(f"it speaks version {hello.version}; upgrade the operator")
    return hello


def read_report(line: bytes) -> Report:
    """Every number in the result fits the status and the clock."""
    try:
        report = _REPORT.decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refused("it sent no report") from error
    progress = report.progress
    times = (progress.output_at, progress.printed_at, progress.stepped_at, progress.ended_at)
    ranges = [
        (1, report.ranks, 9999),
        (0, report.port, 65535),
        (0, report.attempt, 2**31 - 1),
        *((0, seconds, _MAX_SECONDS) for seconds in (progress.elapsed, progress.phase_limit, *times)),
        *((0, step, 2**63 - 1) for step in (progress.step, progress.saved_step)),
        *((0, ending.exit_code, 255) for ending in report.endings),
    ]
    if not all(value is None or low <= value <= high for low, value, high in ranges):
        raise Refused("its report has a number out of range")
    return report
