"""Copy to the job what its pods report, so that `kubectl describe` of the job shows why it is stuck."""

import re
from datetime import timedelta

from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL, WARNING
from torchrelay.plan import conditions
from torchrelay.plan.actions import CreatePod
from torchrelay.plan.builder import PlanBuilder

_REWORD_AFTER = timedelta(seconds=30)
"""A refusal's text may differ at each try, and each write of the status leads to another try."""
_MAX_REFUSAL_LENGTH = 2000
_COMMIT_MESSAGE = re.compile(r"commit ([0-9a-f]{40,64})")
"""The termination message of git_sync.sh."""


def report_refusal(builder: PlanBuilder) -> None:
    """Keep the ReplicaFailure condition for as long as pods are wanted and the API server refuses them."""
    refusal, entry = builder.observed.pod_refusal, builder.status.replica_failure
    if not (refusal or entry):
        return
    is_wanted = any(isinstance(action, CreatePod) for action in builder.actions)
    if refusal is None and is_wanted:
        return
    message = (refusal or "")[:_MAX_REFUSAL_LENGTH] if is_wanted else ""
    if entry and message:
        is_recent = entry.last_update_time and builder.now < entry.last_update_time + _REWORD_AFTER
        if is_recent or entry.message == message:
            return
    builder.status = conditions.set_replica_failure(builder.status, message, builder.now)


def report_pod(builder: PlanBuilder, pod: Pod) -> None:
    """Record an event for each of the pod's problems, and for its exit."""
    for reason, message in pod.problems():
        builder.record_event(WARNING, reason, f"Pod {pod.name}: {message}", pod.metadata.uid)
    if ending := pod.exit_of(pod.main_name):
        message = f"Pod: {builder.job.namespace}.{pod.name} exited with code {ending.exit_code}"
        builder.record_event(NORMAL, "ExitedWithCode", message, pod.metadata.uid)


def record_commit(builder: PlanBuilder) -> None:
    """Record the commit that the first pod fetched. Later pods are pinned to it, so all run the same code."""
    specs = (role.pod_spec for role in builder.job.roles.values())
    containers = (each for spec in specs for each in spec.get("initContainers", ()))
    if builder.status.code_commit or all(each["name"] != SYNC_CONTAINER for each in containers):
        return
    for pod in builder.observed.pods:
        ending = pod.exit_of(SYNC_CONTAINER)
        if ending and (found := _COMMIT_MESSAGE.fullmatch(ending.message.strip())):
            builder.update_status(code_commit=found[1])
            return
