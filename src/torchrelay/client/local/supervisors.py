"""Start a local job's supervisor, stop it, and clean up after one that died."""

import os
import subprocess
import sys
import time
from datetime import datetime, timezone
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from torchrelay import plan
from torchrelay.agent.processes import OWNER_VARIABLE, kill_owned_by
from torchrelay.client.local.caller import search_path
from torchrelay.dialects import kubeflow, registry
from torchrelay.dialects.registry import DIALECTS
from torchrelay.local.store import disk
from torchrelay.local.store.jobs import (
    DamagedJob,
    JobDirectory,
    JobStore,
    StopRequest,
    StoredState,
    Submission,
    is_held,
)
from torchrelay.model import pod as phases
from torchrelay.model.errors import InvalidJob, TorchrelayError
from torchrelay.model.pod import ContainerState, ContainerStatus, Pod, Terminated
from torchrelay.model.status import DELETED_CAUSE

POLL_SECONDS = 0.05
_SLACK_SECONDS = 10


def start(job_dir: JobDirectory, lock: int, lifeline: int | None) -> None:
    submission = job_dir.submission()
    kept = [lock] if lifeline is None else [lock, lifeline]
    env = os.environ | {"PATH": search_path(submission.caller), OWNER_VARIABLE: uid_of(job_dir)}
    with job_dir.supervisor_log.open("ab") as log:
        # From the job's own directory, so that no file of the user's can shadow a module of ours.
        started = subprocess.run(
            [sys.executable, "-m", "torchrelay.local", str(job_dir.path), *map(str, kept)],
            cwd=job_dir.path,
            env=env,
            pass_fds=kept,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            check=False,
        )
    if started.returncode:
        said = job_dir.supervisor_log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise TorchrelayError(f"the job's supervisor did not start ({said}); reinstall torchrelay with pip")


class PendingDeletion:
    """A job that was told to stop for deletion. It is identified by its lock, as its name may be reused."""

    def __init__(self, job_dir: JobDirectory) -> None:
        self.uid, self.api_version, self.output = "", kubeflow.API_VERSION, ""
        self._job_dir = job_dir
        self.lock = job_dir.open_lock()
        self._timeout = _SLACK_SECONDS
        try:
            submission = read_submission(job_dir)
        except DamagedJob:
            # A supervisor that cannot read it either gives up, and its shims kill the ranks.
            job_dir.wake_supervisor(StopRequest(cause=DELETED_CAUSE, at_once=True))
            return
        job_dir.request_stop(submission.stop or StopRequest(cause=DELETED_CAUSE))
        job = registry.to_job(submission.manifest)
        self.uid, self.api_version, self.output = job.metadata.uid, job.api_version, submission.output
        self._timeout += max(map(job.grace_of, job.roles.values()))

    def wait(self) -> None:
        """Wait until its processes are gone. A supervisor that hangs is killed along with the rest."""
        deadline = time.monotonic() + self._timeout
        while is_held(self.lock) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if self.uid:
            kill_owned_by(self.uid)
        elif is_held(self.lock):
            raise TorchrelayError(
                f"job {self._job_dir.name} is still running; stop it with the torchrelay that made it"
            )


def record_if_abandoned(job_dir: JobDirectory, store: JobStore) -> None:
    """Store the final state of a job whose supervisor died, or whose machine restarted."""

    def is_abandoned() -> bool:
        # The job's lock is tested first: the final state precedes its release.
        return not job_dir.has_processes() and not job_dir.state().status.finished

    if is_abandoned():
        with store.locked(), disk.ignore_no_space():
            if is_abandoned():
                job_dir.reserve.remove()
                job_dir.write_state(current_state(job_dir))


def current_state(job_dir: JobDirectory) -> StoredState:
    """Return the stored state or, if the job is abandoned, end what is left of it and return that result.

    Readers cannot rely on `record_if_abandoned`: a full disk may have no room for its record.
    """
    state = job_dir.state()
    if state.status.finished or job_dir.has_processes():
        return state
    kill_owned_by(uid_of(job_dir))
    state = job_dir.state()  # The supervisor may have finished meanwhile, and nothing follows that.
    job = replace(registry.to_job(read_submission(job_dir).manifest), status=state.status)
    status = plan.abort(job, "its supervisor died, or this machine restarted", datetime.now(timezone.utc))
    return replace(state, status=status, pods=tuple(map(_killed, state.pods)))


def uid_of(job_dir: JobDirectory) -> str:
    return str(read_submission(job_dir).manifest["metadata"]["uid"])


def _killed(pod: Pod) -> Pod:
    if pod.ended:
        return pod
    status = replace(
        pod.status,
        phase=phases.FAILED,
        init_container_statuses=tuple(map(_killed_container, pod.status.init_container_statuses)),
        container_statuses=tuple(map(_killed_container, pod.status.container_statuses)),
    )
    return replace(pod, status=status)


def _killed_container(container: ContainerStatus) -> ContainerStatus:
    if not (container.state.running or container.state.waiting):
        return container
    return replace(container, state=ContainerState(terminated=Terminated(exit_code=137, reason="Error")))


def read_submission(job_dir: JobDirectory) -> Submission:
    """Read `job.json`, or raise DamagedJob unless it holds a valid job of the directory's name."""
    submission = job_dir.submission()
    if problem := _problem(msgspec.json.encode(submission.manifest), job_dir.namespace, job_dir.name):
        raise job_dir.damaged("job.json", problem)
    return submission


@lru_cache(maxsize=256)  # A watch reads the same ones many times a second.
def _problem(manifest: bytes, namespace: str, name: str) -> str:
    document = msgspec.json.decode(manifest)
    if str(document.get("apiVersion")) not in DIALECTS:
        return "its apiVersion is not a job's"
    try:
        job = registry.to_job(document)
    except (InvalidJob, msgspec.ValidationError) as error:
        return str(error)
    if (job.namespace, job.name) != (namespace, name):
        return f"it holds job {job.namespace}/{job.name}"
    if not (job.metadata.uid and job.metadata.generation and job.metadata.creation_timestamp):
        return "its metadata lacks the uid, generation or creationTimestamp"
    return ""
