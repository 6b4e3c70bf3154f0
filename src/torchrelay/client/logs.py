"""Choose the pod and container whose log is meant, and merge several logs."""

import queue
import re
import threading
from collections.abc import Iterator, Mapping

from torchrelay.client.info import Instance, JobInfo
from torchrelay.model.errors import NotFound
from torchrelay.model.job import MAIN_CONTAINER

_LONGEST_LINE = 1 << 16
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


class NotStarted(NotFound):
    """The container has no log yet, but may get one."""


def locate(job: JobInfo, instance: str | None, container: str | None) -> tuple[Instance, str]:
    name = instance or job.chief_name
    container = container or MAIN_CONTAINER
    found = next(
        (each for each in job.instances if name in (each.name, each.name.removeprefix(f"{job.name}-"))), None
    )
    if found is None:
        if name not in job.pod_names and f"{job.name}-{name}" not in job.pod_names:
            raise NotFound(f"job {job.name} has no pod {name!r}; 'torchrelay get {job.name}' lists its pods")
        if job.finished:
            raise NotFound(
                f"job {job.name} has finished and its pod {name} is gone; cleanPodPolicy None keeps logs"
            )
        raise NotStarted(f"pod {name} does not exist yet (the job is {job.state}); wait for it with -f")
    status = found.pod.container(container)
    if status is None and found.pod.containers:
        names = ", ".join(each.name for each in found.pod.containers)
        raise NotFound(f"pod {found.name} has no container {container!r}; use one of {names}")
    if status and status.has_started:
        return found, container
    why = "; ".join(found.problems) or found.status
    if job.finished or found.pod.ended:
        raise NotFound(
            f"container {container} of pod {found.name} never started ({why}); see 'get {job.name}'"
        )
    raise NotStarted(
        f"container {container} of pod {found.name} has not started ({why}); wait for it with -f"
    )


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
