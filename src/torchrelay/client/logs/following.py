"""Follow a job's logs from pod to pod, as they are replaced and added."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import TypeVar

from torchrelay.client.backend import ClusterError
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.source import JobLogs
from torchrelay.client.streams import IdleTimeout, StreamMerger
from torchrelay.kube import ApiError
from torchrelay.model.errors import NotFound

T = TypeVar("T")

_RETRY_SECONDS = 1
_DRAIN_SECONDS = 2
"""After the last version, how long a silent stream that may never end is waited for."""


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
                staying = (each for each in arrival.instances if not each.pod.metadata.deleting)
                ending_soon = set() if is_enough(arrival) else set(map(uid_of, staying))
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
