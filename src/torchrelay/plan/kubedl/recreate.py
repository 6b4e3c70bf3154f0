"""Scale a plain elastic KubeDL job.

With no agents, nothing restarts in place, so stale pods are recreated.
"""

from torchrelay.dialects.kubedl import ANNOTATION_IMMEDIATELY_START_WORKER, WAITER_NAME
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import RUNNING, SUCCEEDED, Pod
from torchrelay.plan import replicas
from torchrelay.plan.builder import PlanBuilder, pod_key
from torchrelay.plan.kubedl import handshake, scaling
from torchrelay.plan.types import Holds


def advance(builder: PlanBuilder) -> Holds:
    """Take the next step of scaling. Return a hold on the surplus pods that await a checkpoint."""
    pods = [pod for pod in builder.observed.pods if not builder.is_marked(pod)]
    terminating = [pod for pod in pods if pod.metadata.deleting]
    surplus = [pod for pod in pods if pod.name not in builder.replicas and pod not in terminating]
    stale = scaling.stale(builder)
    for pod in terminating:
        builder.mark_for_deletion(pod)  # However it ends, it has not failed.
    _recreate_stuck_waiters(builder)
    if scaling.is_in_flight(builder) and (stale or surplus):
        _replace(builder)
        return Holds()

    resized = [pod for pod in (*surplus, *stale) if scaling.is_resized(builder, pod)]
    can_save = builder.job.ai_master is not None
    must_save = can_save and any(pod.phase == RUNNING for pod in resized)
    is_allowed = (stale or surplus) and scaling.is_allowed(builder, shrinks=bool(surplus))
    if can_save and (leaving := [pod for pod in terminating if _has_started(pod)]):
        handshake.request(builder, f"pod {leaving[0].name} is leaving")
    elif is_allowed or (resized and not must_save):
        scaling.begin(builder)
    elif resized and (surplus or _all_have_nodes(builder)):
        handshake.request(builder, f"it is resized to {builder.job.size} pods")
    unsaved = (pod for pod in surplus if can_save and pod.phase == RUNNING and pod in resized)
    return Holds(pods=frozenset(map(pod_key, unsaved)))


def _recreate_stuck_waiters(builder: PlanBuilder) -> None:
    """Replace the pods that wait for a Master that has succeeded. Their replacements get no waiter."""
    if 0 in builder.status.succeeded_indexes(builder.job.chief.role.name):
        for _, pod in builder.members:
            if (waiter := pod.container(WAITER_NAME)) and waiter.state.running:
                builder.mark_for_deletion(pod)


def _replace(builder: PlanBuilder) -> None:
    """Recreate the stale pods. One that has not started and has the right world size is only relabelled."""
    reruns_finished = builder.job.annotations.get(ANNOTATION_IMMEDIATELY_START_WORKER) == "true"
    for replica, pod in builder.members:
        is_outdated = scaling.is_stale(builder, pod) and (
            _has_started(pod) or scaling.is_resized(builder, pod)
        )
        if is_outdated and (pod.phase != SUCCEEDED or reruns_finished):
            replicas.rerun(builder, replica, pod)
    scaling.refresh(builder, scaling.stale(builder))


def _has_started(pod: Pod) -> bool:
    main = pod.container(MAIN_CONTAINER)
    return pod.phase == RUNNING or bool(main and main.has_started)


def _all_have_nodes(builder: PlanBuilder) -> bool:
    """Return whether every replica is scheduled. Until the new pods have room, the old ones train on."""
    return sum(bool(pod.spec.node_name) for _, pod in builder.members) == builder.job.size
