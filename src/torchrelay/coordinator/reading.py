"""Read what an agent sends. It runs beside the user's code, so nothing in it is taken on trust."""

import msgspec

from torchrelay.protocol.messages import VERSION, Hello, Report

_HELLO = msgspec.json.Decoder(Hello)
_REPORT = msgspec.json.Decoder(Report)
_MAX_SECONDS = 10**9
_MAX_UNIX_TIME = 10**10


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
    moments = (
        progress.output_at,
        progress.printed_at,
        progress.stepped_at,
        progress.ended_at,
        progress.began_at,
        progress.finished_at,
    )
    spans = (progress.saving_seconds, progress.redone_seconds, progress.longest_pause)
    steps = (progress.step, progress.saved_step, progress.first_step, progress.failed_save_step)
    if not (
        1 <= report.ranks <= 9999
        and 0 <= report.port <= 65535
        and 0 <= report.attempt < 2**31
        and _are_within(
            _MAX_SECONDS, progress.elapsed, progress.phase_limit, progress.saved_at, *moments, *spans
        )
        and _are_within(2**63 - 1, *steps, progress.optimizer_steps, progress.largest_bytes)
        and _are_within(2**63 / 1000, progress.collective_timeout)
        and _are_within(_MAX_UNIX_TIME, progress.training_since)
        and _are_within(255, *[ending.exit_code for ending in report.endings])
    ):
        raise Refused("its report has a number out of range")
    return report


def _are_within(highest: float, *values: float | None) -> bool:
    for value in values:  # noqa: SIM110 (every heartbeat comes here, and a generator is slow)
        if value and not 0 <= value <= highest:
            return False
    return True
