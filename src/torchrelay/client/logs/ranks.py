"""Merge the lines of a job's ranks and attempts, from whichever pods wrote them."""

import heapq
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from operator import attrgetter

import msgspec

from torchrelay.client.backend import ClusterError, LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.lines import LineOrigin, LogLine, last_lines
from torchrelay.client.logs.pod import NO_ORIGIN, LineFilter, PodLog, latest_attempt, origins_by_pod
from torchrelay.client.logs.source import (
    JobLogs,
    follow,
    is_leaving,
    is_permission_error,
    may_have_lost_pods,
    records_of,
    retry_outages,
    saved_lines,
    uid_of,
)
from torchrelay.client.lookup import NotStarted, find_instance, gone_replica
from torchrelay.client.streams import IdleTimeout, interleave
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.units import format_indexes, parse_indexes
from torchrelay.protocol.records import KEY_LENGTH

_MEMORY_BYTES = 64 << 20
_BLOCK_LINES = 256
_BLOCK = msgspec.msgpack.Decoder(list[LogLine])

_REQUESTS_AT_ONCE = 16
_TIMEOUT_SECONDS = 5
"""For a pod that is being deleted; and for any, if following can bring its lines later."""


class Spool:
    """Buffers many pods' lines in a temporary file until they are merged, as they may not fit in memory."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 (see `close`)
        self._lock = threading.Lock()

    def keep(self, lines: Iterable[LogLine]) -> Iterator[LogLine]:
        """Store all the lines now, from any thread, and return an iterator that reads them back."""
        rest, blocks = iter(lines), []
        while block := list(islice(rest, _BLOCK_LINES)):
            blocks.append(self._write(msgspec.msgpack.encode(block)))
        return (line for start, size in blocks for line in _BLOCK.decode(self._read(start, size)))

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _write(self, data: bytes) -> tuple[int, int]:
        try:
            with self._lock:
                return self._file.seek(0, 2), self._file.write(data)
        except OSError as error:
            raise TorchrelayError(
                f"cannot hold the logs in {tempfile.gettempdir()} ({error.strerror}); try --tail or TMPDIR"
            ) from error

    def _read(self, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(size)


def read_lines(
    source: JobLogs,
    job: JobInfo,
    rank: int | None,
    attempt: int | None,
    instance: str | None,
    container: str | None,
    options: LogOptions,
) -> Iterator[LogLine]:
    if (rank is not None and rank < 0) or (attempt is not None and attempt < 1):
        raise TorchrelayError("ranks count from 0, and attempts from 1")
    replica = _replica(job, instance, can_wait=options.follow) if instance else None
    if any(each.container == container for each in job.instances):
        container = None
    line_filter = LineFilter(rank, attempt, replica, container, options.since and options.since.astimezone())
    follows = options.follow and not line_filter.is_complete(job)
    line_filter.check(job, can_wait=follows and not job.finished)
    latest = job.supervision and job.supervision.attempt
    if follows and not job.finished and latest and (rank or 0) >= latest.world_size:
        source.notify(f"job {job.name} has no rank {rank} now; waiting for a resize that adds it")
    reader = _LineReader(source, job, line_filter, options.tail)
    return (
        chain(reader.read_existing(to_follow=True), reader.read_new()) if follows else reader.read_existing()
    )


def _replica(job: JobInfo, instance: str, *, can_wait: bool) -> str:
    if may_have_lost_pods(job) and (gone := gone_replica(job, instance)):
        return gone
    try:
        return find_instance(job, instance).replica
    except NotStarted:
        if not can_wait:
            raise
    return instance if instance in job.pod_names else f"{job.name}-{instance}"


class _LineReader:
    def __init__(self, source: JobLogs, job: JobInfo, line_filter: LineFilter, tail: int | None) -> None:
        self._source = source
        self._job = job
        self._filter = line_filter
        self._tail = tail
        self._origins = origins_by_pod(job)
        self._logs: dict[str, PodLog] = {}
        """By pod UID, those that have been read so far."""
        self._recorded_ranks: set[tuple[int, int | None]] = set()
        """With their attempts."""

    def read_existing(self, *, to_follow: bool = False) -> Iterator[LogLine]:
        """Yield the lines so far, in time order."""
        job, line_filter = self._job, self._filter
        pods = line_filter.pods(job, now_only=latest_attempt(job) in (1, line_filter.attempt))
        with closing(Spool()) as spool:
            lines, problems_by_pod = self._gather(pods, spool, to_follow)
            recorded = self._recorded(pods, lines, spool, to_follow)
            problems = [text for uid, text in problems_by_pod.items() if uid[:KEY_LENGTH] not in recorded]
            saved = [] if recorded and self._tail is not None else self._saved()
            if job.finished or not to_follow:
                if not (lines or recorded or saved):
                    nothing = f"no pod of job {job.name} has that log, and none of it was saved"
                    raise NotFound(_first_of(problems) or nothing)
                if problems:
                    self._source.notify(_first_of(problems))
            self._report_uncertainty()
            in_rank_order = (lines[uid] for uid in map(uid_of, pods) if uid in lines)
            merged = heapq.merge(saved, *recorded.values(), *in_rank_order, key=attrgetter("time"))
            yield from self._announcing_saved(last_lines(merged, self._tail))

    def read_new(self) -> Iterator[LogLine]:
        line_filter, latest = self._filter, self._job
        first_pods = set(map(uid_of, latest.instances))

        def wanted(job: JobInfo) -> list[Instance]:
            nonlocal latest
            # In an attempt that went by unseen, any pod may have held the rank.
            has_seen_all = latest_attempt(job) <= latest_attempt(latest) + 1
            latest, self._origins = job, self._origins | origins_by_pod(job)
            return line_filter.pods(job, now_only=has_seen_all)

        def read(job: JobInfo, pod: Instance) -> Iterator[LogLine]:
            log = self._logs.get(uid_of(pod)) or self._log_of(pod)
            if uid_of(pod) not in self._logs:
                tail = self._tail if uid_of(pod) in first_pods else None
                with suppress(NotStarted):
                    yield from retry_outages(
                        self._source, job, lambda job: iter([*log.read_existing(job, tail, to_follow=True)])
                    )
            yield from retry_outages(self._source, job, log.read_new)

        versions = chain([latest], self._source.versions(line_filter.is_complete))
        yield from follow(versions, wanted, read, line_filter.is_complete)
        if latest.finished or line_filter.is_complete(latest):
            line_filter.check(latest, can_wait=False)

    def _log_of(self, pod: Instance) -> PodLog:
        def default_origin() -> LineOrigin:
            return NO_ORIGIN if self._filter.container else self._origins.get(uid_of(pod), NO_ORIGIN)

        return PodLog(self._source, pod, self._filter, default_origin)

    def _gather(
        self, pods: list[Instance], spool: Spool, to_follow: bool
    ) -> tuple[dict[str, Iterator[LogLine]], dict[str, str]]:
        """Return the lines by pod UID, and why the other pods gave none."""
        lines: dict[str, Iterator[LogLine]] = {}
        reasons: dict[str, Exception] = {}
        logs = [self._log_of(pod) for pod in pods]
        # A pod on a dead node stays in deletion, and a request for its log fails only after half a minute.
        for may_be_dead in (False, True):
            some = (log for log in logs if may_be_dead == (to_follow or log.pod.pod.metadata.deleting))
            answers = interleave(
                [self._ask(log, spool, to_follow) for log in some],
                at_once=_REQUESTS_AT_ONCE,
                timeout=_TIMEOUT_SECONDS if may_be_dead else None,
                progress=lambda: sum(log.size for log in logs),
            )
            with suppress(IdleTimeout):
                for log, answer in answers:
                    if isinstance(answer, Exception):
                        reasons[uid_of(log.pod)] = answer
                    else:
                        self._logs[uid_of(log.pod)], lines[uid_of(log.pod)] = log, answer
        unread = {uid_of(pod): pod.name for pod in pods if uid_of(pod) not in lines}
        return lines, {
            uid: f"the log of pod {name} cannot be read: {reasons.get(uid, 'it does not answer')}"
            for uid, name in unread.items()
        }

    def _recorded(
        self, pods: list[Instance], lines: dict[str, Iterator[LogLine]], spool: Spool, to_follow: bool
    ) -> dict[str, Iterator[LogLine]]:
        """Return the record's lines by pod key, for the pods that are gone or that gave no whole log.

        Each pod's lines come from one source alone, so those that this replaces are removed from `lines`.
        """
        job, wanted = self._job, self._filter
        unread = {uid_of(each) for each in pods if uid_of(each) not in lines and each.node}
        partial = {uid for uid, log in self._logs.items() if log.was_rotated and log.pod.pod.ended}
        if leaving := {uid for uid, log in self._logs.items() if is_leaving(job, log.pod)}:
            # For a container that has gone meanwhile, a kubelet sends a complaint as if it were the log.
            partial |= leaving - {
                uid_of(each) for each in self._source.get_job().instances if each.is_running
            }
        lacking = set() if to_follow else unread | partial
        if wanted.container or not (job.supervised and (lacking or may_have_lost_pods(job))):
            return {}

        def selected(recorded: Iterator[LogLine]) -> Iterator[LogLine]:
            for line in recorded:
                origin = LineOrigin(
                    line.attempt or 0, range(0) if line.rank is None else range(line.rank, line.rank + 1)
                )
                self._recorded_ranks.add((origin.attempt, line.rank))
                if wanted.matches(origin, line.time):
                    yield line

        tail = self._tail if wanted.rank is None and wanted.attempt is None else None
        with self._source.recorded(
            job, wanted.replica, set(map(uid_of, job.instances)) - lacking, tail
        ) as found:
            recorded = {
                key: spool.keep(last_lines(selected(each), self._tail)) for key, each in found.items()
            }
        for uid in (each for each in partial if each[:KEY_LENGTH] in recorded):
            del lines[uid], self._logs[uid]
        return recorded

    def _ask(
        self, log: PodLog, spool: Spool, to_follow: bool
    ) -> Iterator[tuple[PodLog, Iterator[LogLine] | Exception]]:
        try:
            yield log, spool.keep(log.read_existing(self._job, self._tail, to_follow=to_follow))
        except (NotFound, ClusterError) as error:
            if is_permission_error(error):
                raise
            yield log, error

    def _saved(self) -> list[LogLine]:
        """Return the history's excerpts for each rank and attempt of which no pod has a line left."""
        line_filter, logs = self._filter, self._logs.values()
        if line_filter.replica or line_filter.container:
            return []
        seen = _ranks_seen(logs) | self._recorded_ranks
        in_part = _ranks_seen(log for log in logs if not log.is_read_whole)
        lines = []
        for record in records_of(self._job):
            # A pod whose log was read only in part may have more of its other ranks further up.
            per_pod = max(record.world_size // max(record.pods, 1), 1)
            unread = {rank // per_pod for attempt, rank in in_part if attempt == record.number}
            excerpts = {rank: each for each in record.tails for rank in parse_indexes(each.ranks)}
            for rank, excerpt in sorted(excerpts.items()):
                is_missing = (record.number, rank) not in seen and rank // per_pod not in unread
                origin = LineOrigin(record.number, range(rank, rank + 1))
                if is_missing and line_filter.matches(origin, record.ended_at or record.started_at):
                    lines += saved_lines(record, excerpt, rank)
        return lines

    def _announcing_saved(self, lines: Iterable[LogLine]) -> Iterator[LogLine]:
        reported = set()
        for line in lines:
            if line.is_saved and line.attempt not in reported:
                reported.add(line.attempt)
                self._source.notify(
                    f"some of attempt {line.attempt}'s output is gone from the pods; "
                    "its end comes from the job's history"
                )
            yield line

    def _report_uncertainty(self) -> None:
        rotated, guessed = [], []
        for log in self._logs.values():
            subject = f"the log of pod {log.pod.name}"
            if log.was_rotated:
                rotated.append(f"{subject} has lost its beginning to log rotation")
            if ranks := next((format_indexes(each.ranks) for each in log.origins if each.is_guess), None):
                guessed.append(f"{subject} does not say who wrote what, so it counts as rank {ranks}'s")
        for notes in filter(None, (rotated, guessed)):
            self._source.notify(_first_of(notes))


def _ranks_seen(logs: Iterable[PodLog]) -> set[tuple[int, int]]:
    return {(each.attempt, rank) for log in logs for each in log.origins for rank in each.ranks}


def _first_of(notes: list[str]) -> str:
    return f"{min(notes)} (and {len(notes) - 1} more such)" if len(notes) > 1 else "".join(notes)
