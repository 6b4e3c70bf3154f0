"""Read and change the Workloads by which Kueue admits jobs.

Kueue owns the `suspend` field of a job that it manages, and undoes any edit of it.
"""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from torchrelay.client.backend import ClusterError
from torchrelay.client.info import JobInfo
from torchrelay.client.kubernetes.errors import is_missing, translated_errors
from torchrelay.dialects.registry import DIALECTS, outline
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.kube.resources import MERGE_PATCH
from torchrelay.model import kueue
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest
from torchrelay.model.status import SUSPENDED

WORKLOADS = [Resource(f"kueue.x-k8s.io/{version}", "workloads") for version in ("v1beta2", "v1beta1")]
_SLACK_SECONDS = 15
_POLL_SECONDS = 0.5


class WorkloadUnavailable(ClusterError):
    """Kueue has created no Workload for the job, or the user may not read or change it."""


def with_queuing(api: Api, namespace: str | None, jobs: Sequence[JobInfo]) -> list[JobInfo]:
    """Mark the suspended jobs that wait for admission, as opposed to those whose Workload is inactive."""
    suspended = {job.uid for job in jobs if job.state == SUSPENDED and not job.queued}
    if not suspended:
        return list(jobs)
    try:
        workloads = _by_job(api, namespace, next(iter(suspended)) if len(suspended) == 1 else "")
    except ClusterError:
        workloads = {}
    if workloads is None:
        return list(jobs)

    def is_queuing(job: JobInfo) -> bool:
        workload = workloads.get(job.uid)
        return is_active(workload) if workload else kueue.is_submitted(outline(job.manifest))

    return [replace(job, queued=is_queuing(job)) if job.uid in suspended else job for job in jobs]


def is_active(workload: Manifest) -> bool:
    return bool(workload.get("spec", {}).get("active", True))


def allow_resize(api: Api, job: Job, notify: Callable[[str], None]) -> bool:
    """Return whether Kueue manages the job, once it holds no quota. Refuses a job that is admitted.

    At any change of size Kueue drops the admission, and gives away the quota that the pods still use.
    """
    if job.traits.has_fixed_pod_sets:  # It stays within its quota, and Kueue sees no change.
        return False
    deadline = time.monotonic() + job.save_grace + _SLACK_SECONDS
    is_first = True
    while (workload := _workload_of(api, job)) and workload.get("status", {}).get("admission"):
        if is_active(workload):
            raise ClusterError(
                f"Kueue admitted job {job.name} at a size of {job.size}, and another size must queue again; "
                "suspend it, scale it and resume it"
            )
        if time.monotonic() > deadline:
            raise ClusterError(f"job {job.name} still holds its quota; try again once its pods have gone")
        if is_first:
            notify(f"{job.name}: waiting for it to save and release its quota")
        is_first = False
        time.sleep(_POLL_SECONDS)
    return workload is not None


def set_active(api: Api, job: Job, active: bool) -> bool:
    """Have Kueue queue the job, or stop it. Returns False if Kueue does not manage it."""
    workload = _workload_of(api, job)
    if workload is None or is_active(workload) == active:
        return workload is not None
    name = workload["metadata"]["name"]
    path = Resource(workload["apiVersion"], "workloads").path(job.namespace, name)
    with translated_errors():
        try:
            api.request("PATCH", path, body={"spec": {"active": active}}, content_type=MERGE_PATCH)
        except ApiError as error:
            if error.status != 403:
                raise
            raise WorkloadUnavailable(
                f"Kueue decides when job {job.name} runs, and you may not patch its Workload; ask for that "
                f"permission, or have an administrator run 'kueuectl {'resume' if active else 'stop'} "
                f"workload {name} -n {job.namespace}'"
            ) from error
    return True


def _workload_of(api: Api, job: Job) -> Manifest | None:
    """Return the job's Workload, or None if Kueue does not manage the job."""
    is_expected = kueue.is_submitted(job) or kueue.is_admitted(job)
    try:
        workloads = _by_job(api, job.namespace, job.metadata.uid)
    except ClusterError:
        if is_expected:
            raise
        return None
    if workloads == {} and is_expected:
        raise WorkloadUnavailable(
            f"Kueue has made no Workload for job {job.name} yet; try again, "
            f"or remove the label {kueue.QUEUE_LABEL} if Kueue does not manage "
            f"{DIALECTS[job.api_version].KIND}s here"
        )
    return (workloads or {}).get(job.metadata.uid)


def _by_job(api: Api, namespace: str | None, uid: str) -> dict[str, Manifest] | None:
    """Return the Workloads by their jobs' UIDs, of all jobs or one. None if Kueue is not installed."""
    params = {"labelSelector": f"{kueue.JOB_UID_LABEL}={uid}" if uid else kueue.JOB_UID_LABEL}
    for resource in WORKLOADS:
        with translated_errors():
            try:
                found = api.items(resource.path(namespace), params=params)
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                # Permission is checked before existence, and everyone may read which groups are served.
                if error.status == 403 and not is_missing(api, f"/apis/{resource.api_version}"):
                    raise WorkloadUnavailable(
                        "Kueue decides when this job runs, and you may not list its Workloads; "
                        "ask the administrator for 'list' and 'patch' on workloads.kueue.x-k8s.io"
                    ) from error
                continue
        return {each["metadata"]["labels"][kueue.JOB_UID_LABEL]: each for each in found}
    return None
