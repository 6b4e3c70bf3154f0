"""Keep local jobs that request GPUs apart: each waits for free ones, in the order of submission.

The queue has no file of its own. It is read from the jobs that have processes, so one that dies leaves it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import registry
from torchrelay.local.store.jobs import JobDirectory
from torchrelay.model.errors import TorchrelayError
from torchrelay.plan.local import GpuClaim, gpus_wanted_now

POLL_SECONDS = 5
"""A job wakes the others as it takes or frees GPUs, but cannot if it is killed."""


class GpuQueue:
    def __init__(self, job_dir: JobDirectory) -> None:
        self._own, self._root = job_dir, job_dir.path.parents[1]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the queue still, from `others` until the GPUs that this job takes are stored."""
        directory = os.open(self._root, os.O_RDONLY)
        try:
            fcntl.flock(directory, fcntl.LOCK_EX)
            yield
        finally:
            os.close(directory)

    def others(self) -> Iterator[GpuClaim]:
        """Yield the other live jobs' claims, from the one just before this, which most often decides."""
        own, order = self._own.created_at(), []
        for job_dir in self._neighbours():
            with suppress(OSError):
                order.append(((created := job_dir.created_at()) > own, -created, job_dir))
        for is_later, _, job_dir in sorted(order, key=lambda each: each[:2]):
            with suppress(OSError, TorchrelayError, msgspec.ValidationError):  # It is deleted or damaged.
                if job_dir.has_processes():
                    yield _claim_of(job_dir)._replace(is_earlier=not is_later)

    def wake_others(self) -> None:
        for job_dir in self._neighbours():
            job_dir.wake_supervisor()

    def _neighbours(self) -> list[JobDirectory]:
        with suppress(OSError):
            return [JobDirectory(path) for path in self._root.glob("*/*") if path != self._own.path]
        return []


def _claim_of(job_dir: JobDirectory) -> GpuClaim:
    submission, state = job_dir.submission(), job_dir.state()
    job = replace(registry.to_job(submission.manifest), status=state.status)
    wanted = 0 if submission.stop else gpus_wanted_now(job)
    return GpuClaim(job.name, submission.caller.gpus, state.gpus, wanted)
