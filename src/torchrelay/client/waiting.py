"""Wait for several jobs of one namespace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from msgspec.structs import replace

from torchrelay.client.backend import Backend
from torchrelay.client.info import JobInfo
from torchrelay.dialects.registry import read_status
from torchrelay.model.errors import WaitTimeout
from torchrelay.model.meta import Manifest
from torchrelay.model.status import FAILED


def wait_all(
    backend: Backend, jobs: Sequence[JobInfo], timeout: float | None, describe: Callable[[Manifest], JobInfo]
) -> Iterator[JobInfo]:
    yield from (job for job in jobs if job.finished)
    awaited = {job.uid: job for job in jobs if not job.finished}
    if not awaited:
        return
    unseen = set(awaited)
    with closing(backend.watch(jobs[0].namespace, None, timeout)) as changes:
        for change, manifest in changes:
            uid = manifest.get("metadata", {}).get("uid")
            unseen.discard(uid)
            if change == "SYNCED":
                yield from (_deleted(awaited.pop(each)) for each in unseen)
            elif uid in awaited and read_status(manifest).finished:
                del awaited[uid]
                yield describe(manifest)
            elif uid in awaited and change == "DELETED":
                yield _deleted(awaited.pop(uid))
            if not awaited:
                return
    left = sorted(job.name for job in awaited.values())
    some = ", ".join(left[:5]) + (f" and {len(left) - 5} more" if len(left) > 5 else "")
    raise WaitTimeout(
        f"{len(left)} of {len(jobs)} jobs had not finished after {timeout:g} s ({some}); "
        "wait again, or allow more time"
    )


def _deleted(job: JobInfo) -> JobInfo:
    return replace(job, state=FAILED, message=f"job {job.name} was deleted before it finished", instances=())
