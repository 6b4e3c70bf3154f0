"""Put a new job in the place of its namesake."""

import time
from collections.abc import Callable
from contextlib import suppress

from torchrelay.client.backend import Backend, identity
from torchrelay.client.kubernetes import kueue
from torchrelay.client.kubernetes.backend import KubernetesBackend
from torchrelay.dialects.registry import read_status, suspend_patch, to_job
from torchrelay.model.errors import InvalidJob, JobNotFound
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.options import DEFAULT_SAVE_GRACE

_SLACK_SECONDS = 15


def replace_job(
    backend: Backend,
    old: Manifest,
    new: Manifest,
    files: Files,
    notify: Callable[[str], None],
    *,
    attached: bool,
) -> Manifest:
    backend.rehearse(new, files)
    old_output = backend.output(old)
    _retire(backend, old, notify)
    created = backend.create(new, files, attached=attached)
    if old_output not in ("", backend.output(created)):
        notify(f"{identity(new)[1]}: the old job's output, {old_output}, is not the new one's")
    return created


def _retire(backend: Backend, old: Manifest, notify: Callable[[str], None]) -> None:
    """Returns once the job and its processes are gone.

    It is suspended first. Its ranks then save at one step, and an interruption leaves a job to resume.
    One that Kueue will not let this user suspend saves as its pods are deleted.
    """
    namespace, name = identity(old)
    patience = _SLACK_SECONDS + DEFAULT_SAVE_GRACE
    with suppress(InvalidJob, JobNotFound, kueue.Forbidden, kueue.NoWorkload):
        job = to_job(old)
        patience = _SLACK_SECONDS + max(map(job.grace_of, job.roles.values()))
        if not job.status.finished:
            notify(f"{name}: waiting for the old job to save and stop")
            try:
                if not (isinstance(backend, KubernetesBackend) and kueue.set_active(backend.api, job, False)):
                    backend.patch(namespace, name, suspend_patch(old, True))
                _wait_for_pods(backend, old, patience)
                stopped = read_status(backend.get(namespace, name)).supervision
                if stopped and stopped.last_cause and stopped.last_cause.lost_steps:
                    notify(f"{name}: {stopped.last_cause.message}")
            except KeyboardInterrupt:
                notify(f"{name}: the old job is left suspended; resume it, or replace it again")
                raise
    with suppress(JobNotFound):
        backend.delete(namespace, name, old["metadata"]["uid"])
    if left := _wait_for_pods(backend, old, patience):
        notify(
            f"{name}: the old job's pod {left[0]} is past its grace, as on a lost node, and is not waited for"
        )


def _wait_for_pods(backend: Backend, job: Manifest, patience: float) -> list[str]:
    """Returns the names of those that are still there when the time is up."""
    deadline, pause = time.monotonic() + patience, 0.05
    while True:
        owners = ((pod.name, pod.metadata.controller) for pod in backend.pods(*identity(job)))
        left = [name for name, owner in owners if owner and owner.uid == job["metadata"]["uid"]]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(pause)
        pause = min(pause * 1.3, 1)
