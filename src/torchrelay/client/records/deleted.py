"""Describe deleted jobs. `NAME` means the newest job of that name, and `NAME~1` the one before it."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import msgspec
from msgspec.structs import replace

from torchrelay import plan
from torchrelay.client.backend import Backend, ClusterError, identity
from torchrelay.client.info import JobInfo, describe_all
from torchrelay.client.logs.source import is_permission_error
from torchrelay.client.records import files
from torchrelay.client.submit import wait_for_pods
from torchrelay.dialects.registry import outline, read_status, write_status
from torchrelay.explain.history_view import attempts, history_of
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import Pod
from torchrelay.model.status import DELETED_CAUSE, UNKNOWN_END, JobStatus
from torchrelay.model.validation import is_dns_name, is_label_value
from torchrelay.protocol import records

_NEVER = datetime.fromtimestamp(0, timezone.utc)
_MOST_RANKS = 100_000
_LONGEST_SECONDS = 10**10


def find_deleted(
    backend: Backend,
    namespace: str,
    wanted: str,
    live: Manifest | None,
    notify: Callable[[str], None],
    *,
    waits: bool,
) -> JobInfo | None:
    """Return the deleted job that `wanted` names, with its status and any pods that are still ending."""
    name, jobs = wanted.partition("~")[0], []
    try:
        if is_dns_name(name) and is_label_value(name):
            jobs = list_deleted(backend, namespace, name, lambda: [live] if live else [])
    except ClusterError as error:
        if "~" in wanted or not is_permission_error(error):
            raise
    if not (job := next((each for each in jobs if each.deleted_as == wanted), None)):
        return None
    if job.status == "BROKEN":
        raise TorchrelayError(
            f"the record of {wanted} cannot be read: {job.message}; prune --records removes it"
        )
    shared = ", which later jobs of its name share" if "~" in wanted else ""
    notify(f"job {wanted} was deleted; this is from its record, or from its output{shared}")
    if waits:
        _wait_for_files(backend, job, notify)
    return _with_recorded_status(backend, _with_pods(backend, job), notify)


def list_deleted(
    backend: Backend, namespace: str | None, name: str | None, live: Callable[[], Iterable[Manifest]]
) -> list[JobInfo]:
    """Return the deleted jobs, newest first, with no pods. One that had not finished counts as stopped."""
    past = backend.past_jobs(namespace, name)  # First, or a job that is created meanwhile would seem deleted.
    uids = {each["metadata"]["uid"]: identity(each) for each in live()}
    newer, found = Counter(uids.values()), []
    for manifest in past:
        with suppress(TorchrelayError, msgspec.ValidationError):
            if manifest["metadata"]["uid"] not in uids:
                metadata = outline(manifest).metadata
                order = (metadata.creation_timestamp or _NEVER, metadata.deletion_timestamp or _NEVER)
                found.append((order, _described(manifest)))
    jobs = []
    for _, job in sorted(found, key=lambda each: each[0], reverse=True):
        number = newer[job.namespace, job.name]
        newer[job.namespace, job.name] += 1
        name = f"{job.name}~{number}" if number else job.name
        jobs.append(replace(job, deleted_as=name, output=backend.output(job.manifest)))
    return jobs


def remove_records(
    backend: Backend, jobs: Iterable[JobInfo], notify: Callable[[str], None]
) -> Iterator[JobInfo]:
    """Remove each deleted job's record, and yield the job. The first error is raised at the end."""
    errors = []
    for job in jobs:
        try:
            if running := _wait_for_files(backend, job, notify):
                raise TorchrelayError(f"its pod {running[0]} still runs; try again later")
            with suppress(NotFound):  # Its claim is gone.
                files.remove(backend, job, notify)
            backend.forget(job.manifest)
        except TorchrelayError as error:
            errors.append(TorchrelayError(f"the record of {job.deleted_as} stays: {error}"))
        else:
            yield job
    if errors:
        raise errors[0]


def _wait_for_files(backend: Backend, job: JobInfo, notify: Callable[[str], None]) -> list[str]:
    """Wait for the pods that may still save, copy results or write the record. Return any that are left."""

    def may_write(pod: Pod) -> bool:
        deadline = pod.metadata.deletion_timestamp
        return not (pod.ended or pod.is_cut_off or (deadline and deadline < datetime.now(timezone.utc)))

    if not wait_for_pods(backend, job.manifest, 0, may_write):
        return []
    notify(f"waiting for the pods of job {job.name} to save and stop")
    return wait_for_pods(backend, job.manifest, outline(job.manifest).save_grace, may_write)


def _with_pods(backend: Backend, job: JobInfo) -> JobInfo:
    return replace(
        job, instances=describe_all([job.manifest], backend.pods(job.namespace, job.name))[0].instances
    )


def _with_recorded_status(backend: Backend, job: JobInfo, notify: Callable[[str], None]) -> JobInfo:
    """Return the job with its record's status, unless the backend has the one from its deletion."""
    if job.supervision or not job.supervised:
        return job
    with files.fetch(backend, job, notify, files=re.escape(records.JOB_FILE)) as found:
        statuses = [_read_status(job, b"".join(each.chunks())) for each in found]
    if not (status := max(filter(None, statuses), key=_progress_of, default=None)):
        if found:
            notify(f"the status in the record of job {job.name} is damaged, and is left out")
        return job
    state = status.supervision_state
    if (
        not state.saved_place.startswith(f"{job.output}/")
        or ".." in state.saved_place
        or "::" in state.saved_place
    ):
        status = replace(status, supervision=replace(state, saved_place=""))  # `checkpoints` would go there.
    described = _described(job.manifest | {"status": write_status(status)})
    return replace(described, deleted_as=job.deleted_as, output=job.output, instances=job.instances)


def _described(manifest: Manifest) -> JobInfo:
    job = outline(manifest)
    history, metadata = job.status.supervision_state.history, job.metadata
    moments = (
        metadata.creation_timestamp,
        metadata.deletion_timestamp,
        history.booked_until if history else None,
    )
    ended_at = max(filter(None, moments), default=_NEVER)
    cause = DELETED_CAUSE if job.status.conditions or metadata.deleting else UNKNOWN_END
    status = job.status if job.status.finished else plan.abort(job, cause, ended_at)
    deleted = manifest["metadata"] | {"deletionTimestamp": ended_at.isoformat()}
    return describe_all([manifest | {"metadata": deleted, "status": write_status(status)}], [])[0]


def _read_status(job: JobInfo, data: bytes) -> JobStatus | None:
    """Return a record's status if it is one that an operator could have stored. No CRD has checked it."""
    try:
        stored = msgspec.json.decode(data)
        status = read_status(stored)
        state = status.supervision_state
        sizes = [
            each.world_size
            for each in (state.attempt, *(state.history.attempts if state.history else ()))
            if each
        ]
        if stored["format"] != records.FORMAT or max(sizes, default=0) > _MOST_RANKS:
            return None
        if not all(map(_is_plausible, _values_in(msgspec.to_builtins(status, builtin_types=[datetime])))):
            return None
        attempts(history_of(replace(outline(job.manifest), status=status), datetime.now(timezone.utc)))
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError):
        return None
    return status


def _values_in(value: Any) -> Iterator[object]:
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for each in value.values() if isinstance(value, dict) else value:
        yield from _values_in(each)


def _is_plausible(value: object) -> bool:
    if isinstance(value, datetime):
        return value.tzinfo is not None and 2000 < value.year < 3000
    if isinstance(value, str):
        return len(re.findall(r"[0-9]-[0-9]{5}", value)) < 100  # Each such range of ranks is expanded.
    limit = _LONGEST_SECONDS if isinstance(value, float) else 2**63
    return not isinstance(value, int | float) or -(2**31) <= value < limit


def _progress_of(status: JobStatus) -> tuple[object, ...]:
    """Return a key by which a job's statuses are in order, as several pods may each have written one."""
    attempt, history = status.supervision_state.attempt, status.supervision_state.history
    stages = (attempt.number, bool(attempt.ended_at), bool(attempt.stopped_at)) if attempt else ()
    return status.finished, stages, history.booked_until if history else _NEVER
