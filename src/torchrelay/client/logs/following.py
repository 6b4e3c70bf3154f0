"""Follow a job's logs from pod to pod, as they are replaced and added."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import TypeVar

from torchrelay.client.backend import ClusterError
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.logs.source import Source
from torchrelay.client.streams import Funnel, Silence
from torchrelay.kube import ApiError
from torchrelay.model.errors import NotFound

T = TypeVar("T")

_RETRY_SECONDS = 1
_LAST_WORDS_SECONDS = 2
"""After the last version, how long a silent stream that may never end is waited for."""


def follow(
    versions: Iterable[JobInfo],
    wanted: Callable[[JobInfo], Iterable[Instance]],
    read: Callable[[JobInfo, Instance], Iterator[T]],
    is_enough: Callable[[JobInfo], bool] = lambda _: False,
) -> Iterator[T]:
    """What `read` gives for each pod that is wanted in any version. A dead node holds up no other.

    If the last version `is_enough`, its pods' ends are not waited for.
    """
    seen: set[str] = set()
    ending_soon: set[str] = set()
    with closing(Funnel[str | None, T | JobInfo]()) as funnel, suppress(Silence):
        funnel.add(None, unless_gone(versions))
        while funnel.open:
            is_patient = None in funnel.open or not ending_soon.isdisjoint(funnel.open)
            for arrival in funnel.take(None if is_patient else _LAST_WORDS_SECONDS):
                if not isinstance(arrival, JobInfo):
                    yield arrival
                    continue
                staying = (each for each in arrival.instances if not each.pod.metadata.deleting)
                ending_soon = set() if is_enough(arrival) else set(map(uid_of, staying))
                for instance in wanted(arrival):
                    if uid_of(instance) not in seen:
                        seen.add(uid_of(instance))
                        funnel.add(uid_of(instance), unless_gone(read(arrival, instance)))


def despite_outages(source: Source, job: JobInfo, read: Callable[[JobInfo], Iterator[T]]) -> Iterator[T]:
    """The job outlives the API server's and a kubelet's absence, so its follower should too."""
    known: JobInfo | None = job
    while True:
        try:
            yield from read(known or source.glance())
            return
        except ClusterError as error:
            if is_refusal(error):
                raise
        known = None
        time.sleep(_RETRY_SECONDS)


def is_refusal(error: Exception) -> bool:
    return isinstance(error.__cause__, ApiError) and error.__cause__.status in (401, 403)


def unless_gone(items: Iterable[T]) -> Iterator[T]:
    with suppress(NotFound):
        yield from items


def uid_of(instance: Instance) -> str:
    return instance.pod.metadata.uid
