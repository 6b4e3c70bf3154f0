"""The steps of `Client.submit` that depend on the backend: checks, and replacing a job of the same name."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from torchrelay.client.backend import Backend, ClusterAccess, identity
from torchrelay.client.kubernetes import kueue
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.client.kubernetes.preflight import (
    DEFAULT_OUTPUT_ANNOTATION,
    default_output,
    missing_references,
    required_standard,
)
from torchrelay.dialects.output import declared_output
from torchrelay.dialects.registry import dialect_of, read_status, to_job
from torchrelay.jobspec import checks, options, volumes
from torchrelay.jobspec.builder import BuiltJob, refuse
from torchrelay.kube import Api
from torchrelay.model.errors import InvalidJob, JobNotFound
from torchrelay.model.job import OUTPUT_ANNOTATION
from torchrelay.model.meta import Files, Manifest
from torchrelay.model.options import DEFAULT_SAVE_GRACE
from torchrelay.model.pod import Pod
from torchrelay.protocol.stored_files import store_for
from torchrelay.protocol.variables import OUTPUT_VARIABLE

_SLACK_SECONDS = 15


def inherit_output(old: Manifest, job: BuiltJob) -> BuiltJob:
    """Return the job with the output of the job that it replaces, unless it names its own."""
    inherited = old["metadata"].get("annotations", {}).get(OUTPUT_ANNOTATION)
    return job if _names_output(job) or not inherited else _with_options(job, output=inherited)


def with_default_output(api: Api, namespace: str, job: BuiltJob) -> BuiltJob:
    """Return the job with its namespace's default output, unless it has one."""
    if _names_output(job) or not (default := default_output(api, namespace)):
        return job
    try:
        job = _with_options(job, output=default)
        require_persistent_output(job)
    except InvalidJob as error:
        source = f"the annotation {DEFAULT_OUTPUT_ANNOTATION} of namespace {namespace}"
        raise InvalidJob("", error.problem, source) from None
    return job


def with_variables(job: BuiltJob, variables: Mapping[str, str]) -> BuiltJob:
    """Return the job with those of the variables that have a value, unless it sets them itself."""
    added = [(name, value) for name, value in variables.items() if value and name not in dict(job.args.env)]
    return _with_options(job, env=[*job.args.env, *added]) if added else job


def _names_output(job: BuiltJob) -> bool:
    """Return whether the job says what its output is. An empty variable says that it has none."""
    return bool(job.args.output) or OUTPUT_VARIABLE in dict(job.args.env)


def require_persistent_output(job: BuiltJob) -> None:
    """Refuse an output that would be lost with its pod on a cluster, or that the command needs and lacks."""
    if job.args.stored_files and not job.args.has_output:
        refuse([("--output", "is needed to ship a project of this size; give PVC:/path or a URL")])
    if not job.args.has_output and any(options.OUTPUT_REFERENCE in word for word in job.args.script):
        refuse(
            [
                (
                    "--output",
                    f"is needed, as the command has {options.OUTPUT_REFERENCE}; give PVC:/path or a URL",
                )
            ]
        )
    named = options.read_output(job.args.output.removeprefix("file://"))
    if named.is_folder:
        mount = volumes.mount_containing(named.root, volumes.mounts(job.args, token=""))
        if not (mount and mount.flag in volumes.PERSISTENT_FLAGS):
            refuse([("--output", f"{named.root} would be lost with its pod; give PVC:/path or a URL")])


def apply_pod_security(api: Api, namespace: str, job: BuiltJob) -> BuiltJob:
    """Return the job with the settings that the namespace's Pod Security Standard requires."""
    role, *_ = job.manifest()["spec"]["pytorchReplicaSpecs"].values()
    with translated_errors():
        standard = required_standard(api, namespace, role["template"])
    return _with_options(job, pod_security=standard) if standard else job


def check_references(
    api: Api, namespace: str, job: BuiltJob, notify: Callable[[str], None], *, strict: bool
) -> None:
    """Warn about Secrets, claims and service accounts that do not exist or, if `strict`, refuse them.

    A missing object may still be created, as by a secrets operator, but no running job is replaced on that
    chance.
    """
    missing = missing_references(api, namespace, job.args, with_data=strict)
    if strict:
        refuse([(flag, f"{problem}; create it first") for flag, problem in missing])
    for flag, problem in missing:
        notify(f"{job.name}: {flag}: {problem}, and no pod starts until there is")


def upload_files(api: Api, manifest: Manifest, job: BuiltJob, notify: Callable[[str], None]) -> None:
    """Send the files of a large project, from the working directory."""
    from torchrelay.client.kubernetes.file_upload import Upload

    planned = to_job(manifest)
    store, upload = store_for(declared_output(planned)), Upload(job.args.stored_files, Path.cwd(), notify)
    if "://" in store:
        upload.to_url(store)
    else:
        upload.to_volume(api, planned, store)


def replace_job(
    backend: Backend,
    old: Manifest,
    new: Manifest,
    files: Files,
    notify: Callable[[str], None],
    *,
    attached: bool,
) -> Manifest:
    """Stop and delete the `old` job, then create the `new` one and return its manifest."""
    if isinstance(backend, ClusterAccess):
        backend.dry_run_create(new, files)
    old_output = backend.output(old)
    _stop_and_delete(backend, old, notify)
    created = backend.create(new, files, attached=attached)
    if old_output not in ("", backend.output(created)):
        notify(f"{identity(new)[1]}: the old job's output, {old_output}, is not the new one's")
    return created


def _stop_and_delete(backend: Backend, old: Manifest, notify: Callable[[str], None]) -> None:
    """Suspend the job, delete it, and wait until its pods are gone.

    Suspending first lets the ranks save at one step, and an interruption leaves a job that can be resumed. If
    Kueue does not let this user suspend it, it saves as its pods are deleted.
    """
    namespace, name = identity(old)
    timeout = _SLACK_SECONDS + DEFAULT_SAVE_GRACE
    with suppress(InvalidJob, JobNotFound, kueue.WorkloadUnavailable):
        job = to_job(old)
        timeout = _SLACK_SECONDS + max(map(job.grace_of, job.roles.values()))
        if not job.status.finished:
            notify(f"{name}: waiting for the old job to save and stop")
            try:
                if not (isinstance(backend, ClusterAccess) and kueue.set_active(backend.api, job, False)):
                    backend.patch(namespace, name, dialect_of(old).suspend_patch(True))
                wait_for_pods(backend, old, timeout)
                stopped = read_status(backend.get(namespace, name)).supervision
                if stopped and stopped.last_cause and stopped.last_cause.lost_steps:
                    notify(f"{name}: {stopped.last_cause.message}")
            except KeyboardInterrupt:
                notify(f"{name}: the old job is left suspended; resume it, or replace it again")
                raise
    with suppress(JobNotFound):
        backend.delete(namespace, name, old["metadata"]["uid"])
    if left := wait_for_pods(backend, old, timeout):
        notify(
            f"{name}: the old job's pod {left[0]} is past its grace, as on a lost node, and is not waited for"
        )


def wait_for_pods(
    backend: Backend, job: Manifest, timeout: float, counts: Callable[[Pod], bool] = bool
) -> list[str]:
    """Wait until the job has no pod that `counts`, and return the names of those left at the timeout."""
    deadline, pause = time.monotonic() + timeout, 0.05
    while True:
        owners = ((pod.name, pod.metadata.controller) for pod in backend.pods(*identity(job)) if counts(pod))
        left = [name for name, owner in owners if owner and owner.uid == job["metadata"]["uid"]]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(pause)
        pause = min(pause * 1.3, 1)


def _with_options(job: BuiltJob, **changes: object) -> BuiltJob:
    changed = BuiltJob(replace(job.args, **changes))
    refuse(checks.problems(changed.args))
    changed.notes = job.notes
    return changed
