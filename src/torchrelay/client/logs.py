"""Choose the pod and container whose log is meant, and merge several logs."""

import queue
import re
import threading
from collections.abc import Iterator, Mapping

from torchrelay.client.info import Instance, JobInfo
from torchrelay.dialects.arena.marks import SYNC_CONTAINER
from torchrelay.model.errors import NotFound
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import ContainerStatus

_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


class NotStarted(NotFound):
    """The container has no log yet, but may get one."""


def find_instance(job: JobInfo, instance: str | None) -> Instance:
    """By its name, with or without the job's. By default the chief."""
    name = instance or job.chief_name
    spellings = {name, f"{job.name}-{name}"}
    if found := next((each for each in job.instances if each.name in spellings), None):
        return found
    if not spellings & set(job.pod_names):
        raise NotFound(f"job {job.name} has no pod {name!r}; 'get {job.name}' lists its pods")
    if job.finished:
        raise NotFound(
            f"job {job.name} has finished and its pod {name} is gone; cleanPodPolicy None keeps pods"
        )
    raise NotStarted(f"pod {name} does not exist yet (the job is {job.state}); try again, or use 'logs -f'")


def find_container(instance: Instance, name: str) -> ContainerStatus | None:
    """None while the pod has no status yet."""
    status = instance.pod.container(name)
    if status is None and instance.pod.containers:
        names = ", ".join(each.name for each in instance.pod.containers)
        raise NotFound(f"pod {instance.name} has no container {name!r}; use one of {names}")
    return status


def locate(
    job: JobInfo, instance: str | None, container: str | None, *, follow: bool
) -> tuple[Instance, str]:
    """By default the training container. Until that starts, the code sync: for `follow`, only if it fails."""
    found, name = find_instance(job, instance), container or MAIN_CONTAINER
    status = find_container(found, name)
    if status and status.has_started:
        return found, name
    sync = None if container else found.pod.container(SYNC_CONTAINER)
    if sync and sync.has_started and (not follow or found.pod.ended):
        return found, SYNC_CONTAINER
    why = "; ".join(found.problems) or found.status
    if job.finished or found.pod.ended:
        raise NotFound(f"container {name} of pod {found.name} never started ({why}); see 'get {job.name}'")
    raise NotStarted(f"container {name} of pod {found.name} has not started ({why}); wait for it with -f")


def lines_of(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Whole lines with their endings. A carriage return ends one too, so that progress bars move."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        end = max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
        yield from _LINE.findall(rest[:end])
        rest = rest[end:]
        if len(rest) > _LONGEST_LINE:
            yield rest + b"\n"
            rest = b""
    if rest:
        yield rest + b"\n"


def merge(logs: Mapping[str, Iterator[bytes]]) -> Iterator[tuple[str, bytes]]:
    """Each log's lines as they come, with its name. A log that never comes to be is left out."""
    arrivals: queue.Queue[tuple[str, bytes] | Exception | None] = queue.Queue(1024)

    def pump(name: str) -> None:
        try:
            for line in lines_of(logs[name]):
                arrivals.put((name, line))
        except NotFound:
            pass
        except Exception as error:
            arrivals.put(error)
        arrivals.put(None)

    for name in logs:
        threading.Thread(target=pump, args=(name,), daemon=True).start()
    for _ in logs:
        while (arrival := arrivals.get()) is not None:
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival
