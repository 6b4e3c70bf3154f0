"""The ends of ranks' output that a job's history keeps, for when their pods cannot be asked."""

from collections.abc import Callable, Iterator

from torchrelay.client.backend import LogOptions
from torchrelay.client.info import JobInfo
from torchrelay.client.logs.line import LogLine
from torchrelay.model.history import AttemptRecord, Excerpt
from torchrelay.model.units import parse_indexes


def records_of(job: JobInfo) -> tuple[AttemptRecord, ...]:
    return job.supervision.history.attempts if job.supervision and job.supervision.history else ()


def saved_lines(record: AttemptRecord, excerpt: Excerpt, rank: int) -> list[LogLine]:
    time = record.ended_at or record.started_at
    lines = excerpt.text.encode().splitlines()
    return [
        LogLine(text=each + b"\n", time=time, pod="", rank=rank, attempt=record.number, is_saved=True)
        for each in lines
    ]


def last_words(job: JobInfo, options: LogOptions, notify: Callable[[str], None]) -> Iterator[bytes] | None:
    """In place of the log of a job that has no pods: those of the rank that was last at fault."""
    record = next((each for each in reversed(records_of(job)) if each.tails), None)
    if record is None or job.succeeded:
        return None
    rank = min(parse_indexes(record.tails[0].ranks), default=0)
    notify(
        f"the pods of job {job.name} are gone; this is the saved end of rank {rank}'s output "
        f"in attempt {record.number}, and 'logs {job.name} --all' shows all that was saved"
    )
    lines = saved_lines(record, record.tails[0], rank)
    lines = [each for each in lines if not options.since or each.time >= options.since.astimezone()]
    shown = lines if options.tail is None else lines[max(len(lines) - options.tail, 0) :]
    return (each.stamp + each.text if options.timestamps else each.text for each in shown)
