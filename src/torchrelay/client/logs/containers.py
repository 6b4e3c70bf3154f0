"""Read containers' output as it was written, without the agent's markers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from datetime import datetime, timezone
from functools import partial
from io import BytesIO
from itertools import chain, islice

from msgspec.structs import replace

from torchrelay.client.backend import LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.lines import parse_fragments, split_lines, strip_markers
from torchrelay.client.logs.ranks import read_lines
from torchrelay.client.logs.source import (
    JobLogs,
    follow,
    ignore_not_found,
    is_leaving,
    is_whole_log,
    may_have_lost_pods,
    read_saved_tail,
    retry_outages,
    uid_of,
)
from torchrelay.client.lookup import NotStarted, find_container, find_instance, find_same_pod
from torchrelay.client.streams import interleave
from torchrelay.dialects.registry import outline
from torchrelay.model import pod as phases
from torchrelay.model.errors import NotFound
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.protocol.log_markers import SourceMarker

_LINES_AT_ONCE = 256
_HELD_BYTES = 12 << 20
"""More than a kubelet keeps of a log by default."""


def _main_name(job: JobInfo) -> str:
    roles = outline(job.manifest, for_listing=True).roles.values()
    return next((role.main_name for role in roles), MAIN_CONTAINER)


def read_one(
    source: JobLogs, job: JobInfo, instance: str | None, container: str | None, options: LogOptions
) -> Iterator[bytes]:
    """Yield one container's output. In a supervised job, that of its replica's earlier pods comes first."""
    if not (instance or container) and (failed := _failed_before_training(job)):
        source.notify(f"job {job.name} failed before it trained; this is the log of pod {failed.name}")
        instance = failed.name
    if container in (None, _main_name(job)) and _needs_record(source, job, instance):
        lines = read_lines(source, job, None, None, instance or job.chief_name, None, options)
        texts = (each.stamp + each.text if options.timestamps else each.text for each in lines)
        first = None
        with nullcontext() if job.instances or instance else suppress(NotFound):
            first = next(texts, b"")
        if first or (first is not None and job.instances):
            yield first
            yield from texts if options.follow else iter(lambda: b"".join(islice(texts, _LINES_AT_ONCE)), b"")
            return
        if saved := read_saved_tail(job, options, source.notify):
            yield from saved
        elif first is None:
            raise NotFound(f"job {job.name} has no pods, and its record has no log of {job.chief_name}")
        return
    yield from _read_present(source, job, instance, container, options)


def _failed_before_training(job: JobInfo) -> Instance | None:
    """Return the pod, such as an initializer's, whose failure ended a job that never had a chief."""
    if not job.finished or job.chief or (job.supervision and job.supervision.attempt):
        return None
    return next((each for each in job.instances if not each.trains and each.pod.phase == phases.FAILED), None)


def _needs_record(source: JobLogs, job: JobInfo, instance: str | None) -> bool:
    """Return whether the job's record may have lines of the replica that its pod cannot give."""
    if not (job.supervision or job.deleted_as) or not (
        job.supervised and source.backend.record(job.manifest)
    ):
        return False
    if may_have_lost_pods(job) or any(is_leaving(job, each) for each in job.instances):
        return True
    found = find_instance(job, instance)
    with suppress(NotFound):
        if found.pod.ended:
            with closing(source.backend.read_log(found.pod, found.container, LogOptions())) as chunks:
                return _was_rotated(chunks)
    return False


def _was_rotated(chunks: Iterable[bytes]) -> bool:
    """Return whether a log lacks the marker that an agent begins with."""
    fragments = islice(chain.from_iterable(parse_fragments(chunks, stamped=False)), _LINES_AT_ONCE)
    markers = [each.marker for each in fragments]
    return bool(markers) and not any(isinstance(each, SourceMarker) and not each.after for each in markers)


def _read_present(
    source: JobLogs, job: JobInfo, instance: str | None, container: str | None, options: LogOptions
) -> Iterator[bytes]:
    """Yield the output of a pod that exists. Following a supervised job continues in its replacements."""
    if options.follow and job.supervised and not job.finished:
        with suppress(NotStarted):
            found = find_instance(job, instance)
            find_container(found, container or found.container)
            instance = found.replica
        named = _follow_replicas(source, job, [instance or job.chief_name], container, options, iter)
        return (output for _, output in named)
    if not (job.instances or instance or container) and (
        saved := read_saved_tail(job, options, source.notify)
    ):
        return saved
    return _read(source, job, lambda job: find_instance(job, instance), container, options)


def follow_all(source: JobLogs, job: JobInfo, instances: Iterable[str] | None) -> Iterator[tuple[str, bytes]]:
    """Yield the lines of several training containers as they come, each with its pod's name."""
    options = LogOptions(follow=True)
    if job.supervised:
        return _follow_replicas(source, job, instances, None, options, split_lines)

    def named_lines(pod: str) -> Iterator[tuple[str, bytes]]:
        return ((pod, line) for line in split_lines(read_one(source, job, pod, None, options)))

    pods = dict.fromkeys(job.pod_names if instances is None else instances)
    return interleave([ignore_not_found(named_lines(pod)) for pod in pods])


def _follow_replicas(
    source: JobLogs,
    job: JobInfo,
    replicas: Iterable[str] | None,
    container: str | None,
    options: LogOptions,
    split: Callable[[Iterator[bytes]], Iterator[bytes]],
) -> Iterator[tuple[str, bytes]]:
    names = {spelling for each in replicas or () for spelling in (each, f"{job.name}-{each}")}
    first_pods = set(map(uid_of, job.instances))

    def wanted(job: JobInfo) -> Iterator[Instance]:
        return (
            each for each in job.instances if (each.trains if replicas is None else each.replica in names)
        )

    def read(job: JobInfo, pod: Instance) -> Iterator[tuple[str, bytes]]:
        rest = options if uid_of(pod) in first_pods else replace(options, tail=None)

        def read_on(job: JobInfo) -> Iterator[tuple[str, bytes]]:
            nonlocal rest
            for output in split(_read(source, job, partial(find_same_pod, known=pod), container, rest)):
                rest = replace(options, tail=None, since=datetime.now(timezone.utc))
                yield pod.replica, output

        return retry_outages(source, job, read_on)

    return follow(source.versions(), wanted, read)


def _read(
    source: JobLogs,
    job: JobInfo,
    choose: Callable[[JobInfo], Instance],
    container: str | None,
    options: LogOptions,
) -> Iterator[bytes]:
    read = partial(source.read, job, choose, container)
    has_agent = job.supervised and container in (None, *(each.container for each in job.instances))
    if not has_agent:
        return read(options)
    chunks = read(options)
    if options.tail and not options.follow:
        _, chunks = _last_lines(read, options)
    elif options.tail:
        with suppress(NotStarted):
            stored, _ = _last_lines(read, replace(options, follow=False))
            chunks = read(replace(options, tail=max(stored, options.tail)))
    return strip_markers(chunks, stamped=options.timestamps)


def _last_lines(
    read: Callable[[LogOptions], Iterator[bytes]], options: LogOptions
) -> tuple[int, Iterator[bytes]]:
    """Return the count and text of the stored lines that leave `options.tail` once markers are removed."""
    assert options.tail
    asked = 2 * options.tail + 2
    while True:
        end = _TailBuffer()
        fragments = chain.from_iterable(
            parse_fragments(end.keep(read(replace(options, tail=asked))), stamped=False)
        )
        is_text = [fragment.marker is None for fragment in fragments if fragment.ends_line]
        is_text += [True] * end.is_unfinished
        ends = [index for index, each in enumerate(is_text) if each]
        if len(ends) > options.tail or is_whole_log(len(is_text), end.size, tail=asked):
            count = len(is_text) - (ends[-options.tail - 1] + 1 if len(ends) > options.tail else 0)
            held = end.lines(count)
            return count, read(replace(options, tail=count)) if held is None else iter(held)
        asked *= 8


class _TailBuffer:
    """Keeps the last _HELD_BYTES of a response. The line before those wanted may be a huge progress bar."""

    def __init__(self) -> None:
        self.size = 0
        self._chunks: deque[bytes] = deque()
        self._held = 0

    @property
    def is_unfinished(self) -> bool:
        return bool(self._chunks) and not self._chunks[-1].endswith(b"\n")

    def keep(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in filter(None, chunks):
            self._chunks.append(chunk)
            self.size, self._held = self.size + len(chunk), self._held + len(chunk)
            while self._held - len(self._chunks[0]) > _HELD_BYTES:
                self._held -= len(self._chunks.popleft())
            yield chunk

    def lines(self, count: int) -> list[bytes] | None:
        """Return the last `count` lines, or None if they are not all held. Call it once."""
        text = BytesIO()
        while self._chunks:
            text.write(self._chunks.popleft())
        text.seek(0)
        lines = text.readlines()
        return lines[len(lines) - count :] if self._held == self.size or len(lines) > count else None
