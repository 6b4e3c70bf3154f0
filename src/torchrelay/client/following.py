"""Follow a supervised job's logs from pod to pod, as they are replaced and added."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone

from msgspec.structs import replace

from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.place import ClusterError, LogOptions
from torchrelay.kube import ApiError
from torchrelay.model.errors import NotFound

_RETRY_SECONDS = 1
_LAST_WORDS_SECONDS = 2
"""After the job's end, how long a silent stream from a pod that was given up is waited for."""

Reader = Callable[[Instance, LogOptions], Iterator[bytes]]


def follow(
    versions: Iterable[JobInfo], wanted: Callable[[Instance], bool], read: Reader, options: LogOptions
) -> Iterator[tuple[str, bytes]]:
    """Output with its replica's name. `versions` ends with the job. A dead node holds up no other."""
    arrivals: queue.Queue[tuple[str, bytes] | JobInfo | Instance | Exception | None] = queue.Queue(1024)

    def watch() -> None:
        try:
            with suppress(NotFound):
                for job in versions:
                    arrivals.put(job)
        except Exception as error:
            arrivals.put(error)
        arrivals.put(None)

    def pump(instance: Instance, options: LogOptions) -> None:
        try:
            for output in _despite_outages(read, instance, options):
                arrivals.put((instance.replica, output))
        except Exception as error:
            arrivals.put(error)
        arrivals.put(instance)

    threading.Thread(target=watch, daemon=True).start()
    seen: set[str] = set()
    open_streams: set[str] = set()
    awaited: set[str] = set()
    watching = True
    while watching or open_streams:
        try:
            arrival = arrivals.get(
                timeout=None if watching or open_streams & awaited else _LAST_WORDS_SECONDS
            )
        except queue.Empty:
            return
        if isinstance(arrival, JobInfo):
            awaited = {_uid(each) for each in arrival.instances if not each.pod.metadata.deleting}
            for instance in filter(wanted, arrival.instances):
                if _uid(instance) not in seen:
                    seen.add(_uid(instance))
                    open_streams.add(_uid(instance))
                    threading.Thread(target=pump, args=(instance, options), daemon=True).start()
            options = replace(options, tail=None)
        elif isinstance(arrival, Instance):
            open_streams.remove(_uid(arrival))
        elif isinstance(arrival, Exception):
            raise arrival
        elif arrival is None:
            watching = False
        else:
            yield arrival


def _despite_outages(read: Reader, instance: Instance, options: LogOptions) -> Iterator[bytes]:
    """The job outlives the API server's and a kubelet's absence, so its follower should too."""
    last_output: datetime | None = None
    while True:
        try:
            for output in read(
                instance, replace(options, tail=None, since=last_output) if last_output else options
            ):
                last_output = datetime.now(timezone.utc)
                yield output
            return
        except NotFound:
            return
        except ClusterError as error:
            if isinstance(error.__cause__, ApiError) and error.__cause__.status in (401, 403):
                raise
        time.sleep(_RETRY_SECONDS)


def _uid(instance: Instance) -> str:
    return instance.pod.metadata.uid
