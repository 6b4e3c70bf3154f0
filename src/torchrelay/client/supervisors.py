"""Start a local job's supervisor, stop it, and clear up after one that died."""

import os
import subprocess
import sys
import time
from datetime import datetime, timezone

from msgspec.structs import replace

from torchrelay import plan
from torchrelay.agent.processes import OWNER_VARIABLE, kill_owned_by
from torchrelay.client.caller import search_path
from torchrelay.dialects import kubeflow
from torchrelay.model import pod as phases
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.pod import ContainerState, ContainerStatus, Pod, Terminated
from torchrelay.store import JobFolder

POLL_SECONDS = 0.05
_SLACK_SECONDS = 10


def start(folder: JobFolder, lock: int, lifeline: int | None) -> None:
    submission = folder.submission()
    kept = [lock] if lifeline is None else [lock, lifeline]
    env = os.environ | {"PATH": search_path(submission.caller), OWNER_VARIABLE: _uid(folder)}
    with folder.supervisor_log.open("ab") as log:
        # From the job's own folder, so that no file of the user's can shadow a module of ours.
        started = subprocess.run(
            [sys.executable, "-m", "torchrelay.local", str(folder.path), *map(str, kept)],
            cwd=folder.path,
            env=env,
            pass_fds=kept,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            check=False,
        )
    if started.returncode:
        said = folder.supervisor_log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise TorchrelayError(f"the job's supervisor did not start ({said}); reinstall torchrelay with pip")


def wait_until_stopped(folder: JobFolder) -> None:
    """For a job that was asked to stop. A supervisor that hangs is killed along with the rest."""
    job = kubeflow.to_job(folder.submission().manifest)
    deadline = time.monotonic() + max(role.grace_seconds for role in job.roles.values()) + _SLACK_SECONDS
    while folder.has_processes() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    kill_owned_by(job.metadata.uid)


def is_abandoned(folder: JobFolder) -> bool:
    """The lock is tested first: a supervisor writes its final state before it lets go."""
    return not folder.has_processes() and not folder.state().status.finished


def settle_abandoned(folder: JobFolder) -> None:
    """Record what is true of a job whose supervisor died, or whose machine restarted."""
    kill_owned_by(_uid(folder))
    state = folder.state()
    job = replace(kubeflow.to_job(folder.submission().manifest), status=state.status)
    status = plan.abort(job, "its supervisor died, or this machine restarted", datetime.now(timezone.utc))
    folder.write_state(replace(state, status=status, pods=tuple(map(_killed, state.pods))))


def _uid(folder: JobFolder) -> str:
    return str(folder.submission().manifest["metadata"]["uid"])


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
