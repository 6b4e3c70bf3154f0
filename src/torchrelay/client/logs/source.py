"""Where one job's logs come from."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import NamedTuple

from torchrelay.client.backend import Backend, LogOptions
from torchrelay.client.info import Instance, JobInfo
from torchrelay.client.instances import NotStarted, locate
from torchrelay.model.pod import FAILED

_SHORTEST_FRAGMENT = 4096
"""A runtime stores a long line in parts of at least this size, and `tail` counts those."""


class Source(NamedTuple):
    backend: Backend
    glance: Callable[[], JobInfo]
    """The job and its pods now."""
    watch: Callable[[], Generator[JobInfo, None, None]]
    """The same, and again at each change of the job."""
    notify: Callable[[str], None]

    def versions(self, is_last: Callable[[JobInfo], bool] = lambda _: False) -> Iterator[JobInfo]:
        """They end with the job, if not sooner."""
        with closing(self.watch()) as jobs:
            for job in jobs:
                yield job
                if job.finished or is_last(job):
                    return

    def read(
        self, job: JobInfo, choose: Callable[[JobInfo], Instance], container: str | None, options: LogOptions
    ) -> Iterator[bytes]:
        """A container's log as it is stored. To follow it is also to wait for it."""
        pause = 0.05
        while True:
            try:
                found = choose(job)
                shown = locate(job, found, container, follow=options.follow)
            except NotStarted:
                if not options.follow:
                    raise
            else:
                yield from self.backend.read_log(found.pod, shown, options)
                # A code sync that was shown for its failures may yet succeed.
                if not options.follow or shown == (container or found.container):
                    return
                if choose(self.glance()).pod.phase == FAILED:
                    return
            time.sleep(pause)
            pause, job = min(pause * 1.5, 2), self.glance()


def is_whole_log(lines: int, size: int, *, tail: int | None) -> bool:
    """Whether an answer of so many lines and bytes shows that the log has no more than `tail`."""
    return tail is None or lines + size // _SHORTEST_FRAGMENT < tail
