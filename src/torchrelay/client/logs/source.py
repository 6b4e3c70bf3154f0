"""Read a job's logs from its pods as they are replaced and added, and from its record or history."""

import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple, TypeVar

from torchrelay.client.backend import Backend, ClusterError, LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.lines import LogLine, last_lines
from torchrelay.client.lookup import NotStarted, choose_container
from torchrelay.client.streams import IdleTimeout, StreamMerger
from torchrelay.kube import ApiError
from torchrelay.model import supervision as causes
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.history import AttemptRecord, Excerpt
from torchrelay.model.pod import FAILED
from torchrelay.model.status import SUSPENDED
from torchrelay.model.units import parse_indexes

_SHORTEST_FRAGMENT = 4096
"""A runtime stores a long line in parts of at least this size, and `tail` counts those."""

T = TypeVar("T")

_KEEP_THEIR_PODS = {
    *(causes.EXCEPTION, causes.SIGNAL, causes.EXIT, causes.DIVERGED),
    *(causes.HANG, causes.CONNECTION_LOST, causes.FINAL_SAVE),
}
_RETRY_SECONDS = 1
_DRAIN_SECONDS = 2
"""After the last version, how long a silent stream that may never end is waited for."""


class JobLogs(NamedTuple):
    """Reads one job's logs from its backend."""

    backend: Backend
    get_job: Callable[[], JobInfo]
    """The job and its pods now."""
    watch: Callable[[], Generator[JobInfo, None, None]]
    """The same, and again at each change of the job."""
    notify: Callable[[str], None]

    def versions(self, is_last: Callable[[JobInfo], bool] = lambda _: False) -> Iterator[JobInfo]:
        """Yield the job at each change, until it finishes or `is_last`."""
        with closing(self.watch()) as jobs:
            for job in jobs:
                yield job
                if job.finished or is_last(job):
                    return

    @contextmanager
    def recorded(
        self, job: JobInfo, replica: str | None, skipped: Collection[str], tail: int | None
    ) -> Iterator[dict[str, Iterator[LogLine]]]:
        """Give the lines in the job's record by pod key. If it cannot be read, say so and give none."""
        from torchrelay.client.records.logs import read_logs

        with ExitStack() as stack:
            found = {}
            try:
                reading = read_logs(
                    self.backend, job, self.notify, replica=replica, skipped=skipped, tail=tail
                )
                found = stack.enter_context(reading)
            except TorchrelayError as error:
                if job.deleted_as:
                    raise
                self.notify(
                    f"the job's record cannot be read, so its earlier pods' logs are missing: {error}"
                )
            yield found

    def read(
        self, job: JobInfo, choose: Callable[[JobInfo], Instance], container: str | None, options: LogOptions
    ) -> Iterator[bytes]:
        """Yield a container's log as it is stored. When following, wait for the container to start."""
        pause = 0.05
        while True:
            try:
                found = choose(job)
                shown = choose_container(job, found, container, follow=options.follow)
            except NotStarted:
                if not options.follow:
                    raise
            else:
                yield from self.backend.read_log(found.pod, shown, options)
                # A code sync that was shown for its failures may yet succeed.
                if not options.follow or shown == (container or found.container):
                    return
                if choose(self.get_job()).pod.phase == FAILED:
                    return
            time.sleep(pause)
            pause, job = min(pause * 1.5, 2), self.get_job()


def is_whole_log(lines: int, size: int, *, tail: int) -> bool:
    """Return whether a response of this many lines and bytes shows that the log has no more than `tail`."""
    return lines + size // _SHORTEST_FRAGMENT < tail


def records_of(job: JobInfo) -> tuple[AttemptRecord, ...]:
    return job.supervision.history.attempts if job.supervision and job.supervision.history else ()


def may_have_lost_pods(job: JobInfo) -> bool:
    """Return whether a pod that ran ranks may be gone. If none is, the record has nothing to add."""
    state = job.supervision
    if job.deleted_as or not (state and state.history and state.attempt):
        return job.supervised and bool(job.deleted_as)
    kinds = {
        *state.history.earlier.causes,
        *(each.cause.kind for each in state.history.attempts if each.cause),
    }
    keys = tuple(state.attempt.ranks_by_member)
    present = sum(each.pod.metadata.uid.startswith(keys) for each in job.instances)
    return present < len(keys) or not kinds <= _KEEP_THEIR_PODS


def is_leaving(job: JobInfo, instance: Instance) -> bool:
    """Return whether a pod is going, or is about to. Its log may vanish as it is read."""
    return instance.pod.metadata.deleting or bool(job.deleted_as) or job.state == SUSPENDED


def saved_lines(record: AttemptRecord, excerpt: Excerpt, rank: int) -> list[LogLine]:
    time = record.ended_at or record.started_at
    lines = excerpt.text.encode().splitlines()
    return [
        LogLine(text=each + b"\n", time=time, pod="", rank=rank, attempt=record.number, is_saved=True)
        for each in lines
    ]


def read_saved_tail(
    job: JobInfo, options: LogOptions, notify: Callable[[str], None]
) -> Iterator[bytes] | None:
    """Return the saved output of the rank that failed last, for a job that has no pods.

    None if there is none.
    """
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
    return (
        each.stamp + each.text if options.timestamps else each.text
        for each in last_lines(lines, options.tail)
    )


def follow(
    versions: Iterable[JobInfo],
    wanted: Callable[[JobInfo], Iterable[Instance]],
    read: Callable[[JobInfo, Instance], Iterator[T]],
    is_enough: Callable[[JobInfo], bool] = lambda _: False,
) -> Iterator[T]:
    """Yield what `read` yields for each pod that is `wanted` in any version of the job.

    A pod on a dead node blocks no other. If the last version `is_enough`, the pods' ends are not waited for.
    """
    seen: set[str] = set()
    ending_soon: set[str] = set()
    with closing(StreamMerger[str | None, T | JobInfo]()) as merger, suppress(IdleTimeout):
        merger.add(None, ignore_not_found(versions))
        while merger.open:
            may_block = None in merger.open or not ending_soon.isdisjoint(merger.open)
            for arrival in merger.take(None if may_block else _DRAIN_SECONDS):
                if not isinstance(arrival, JobInfo):
                    yield arrival
                    continue
                remaining = (each for each in arrival.instances if not each.pod.metadata.deleting)
                ending_soon = set() if is_enough(arrival) else set(map(uid_of, remaining))
                for instance in wanted(arrival):
                    if uid_of(instance) not in seen:
                        seen.add(uid_of(instance))
                        merger.add(uid_of(instance), ignore_not_found(read(arrival, instance)))


def retry_outages(source: JobLogs, job: JobInfo, read: Callable[[JobInfo], Iterator[T]]) -> Iterator[T]:
    """Yield from `read`, and retry while the API server or a kubelet is unavailable."""
    known: JobInfo | None = job
    while True:
        try:
            yield from read(known or source.get_job())
            return
        except ClusterError as error:
            if is_permission_error(error):
                raise
        known = None
        time.sleep(_RETRY_SECONDS)


def is_permission_error(error: Exception) -> bool:
    return isinstance(error.__cause__, ApiError) and error.__cause__.status in (401, 403)


def ignore_not_found(items: Iterable[T]) -> Iterator[T]:
    with suppress(NotFound):
        yield from items


def uid_of(instance: Instance) -> str:
    return instance.pod.metadata.uid
