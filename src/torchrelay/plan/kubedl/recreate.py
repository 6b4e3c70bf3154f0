"""An elastic job with no agents. Nothing can restart in place, so its stale pods are replaced."""

from torchrelay.dialects.kubedl.names import ANNOTATION_IMMEDIATELY_START_WORKER, WAITER_NAME
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.pod import RUNNING, SUCCEEDED, Pod
from torchrelay.plan import replicas
from torchrelay.plan.builder import PlanBuilder, pod_key
from torchrelay.plan.kubedl import handshake, scaling


def advance(draft: PlanBuilder) -> None:
    pods = [pod for pod in draft.observed.pods if not draft.is_dismissed(pod)]
    victims = [pod for pod in pods if pod.metadata.deleting]
    surplus = [pod for pod in pods if pod.name not in draft.replicas and pod not in victims]
    stale = scaling.stale(draft)
    for pod in victims:
        draft.dismiss(pod)  # However it ends, it has not failed.
    _end_vain_waits(draft)
    if scaling.is_in_flight(draft) and (stale or surplus):
        _replace(draft)
        return

    resized = [pod for pod in (*surplus, *stale) if scaling.is_resized(draft, pod)]
    can_save = draft.job.ai_master is not None
    must_save = can_save and any(pod.phase == RUNNING for pod in resized)
    is_invited = (stale or surplus) and scaling.is_invited(draft, shrinks=bool(surplus))
    if can_save and (leaving := [pod for pod in victims if _has_started(pod)]):
        handshake.request(draft, f"pod {leaving[0].name} is leaving")
    elif is_invited or (resized and not must_save):
        scaling.begin(draft)
    elif resized and (surplus or _all_have_nodes(draft)):
        handshake.request(draft, f"it is resized to {draft.job.size} pods")
    if can_save:
        draft.retained.update(pod_key(pod) for pod in surplus if pod.phase == RUNNING and pod in resized)


def _end_vain_waits(draft: PlanBuilder) -> None:
    """A Master that has succeeded has no address. A pod that is made from now on does not look for it."""
    if 0 in draft.status.succeeded_indexes(draft.job.chief.role.name):
        for _, pod in draft.members:
            if (waiter := pod.container(WAITER_NAME)) and waiter.state.running:
                draft.dismiss(pod)


def _replace(draft: PlanBuilder) -> None:
    """One that still waits for its Master, and knows the size, loses nothing by staying."""
    reruns_finished = draft.job.annotations.get(ANNOTATION_IMMEDIATELY_START_WORKER) == "true"
    for replica, pod in draft.members:
        is_outdated = scaling.is_stale(draft, pod) and (_has_started(pod) or scaling.is_resized(draft, pod))
        if is_outdated and (pod.phase != SUCCEEDED or reruns_finished):
            replicas.run_again(draft, replica, pod)
    scaling.refresh(draft, scaling.stale(draft))


def _has_started(pod: Pod) -> bool:
    main = pod.container(MAIN_CONTAINER)
    return pod.phase == RUNNING or bool(main and main.has_started)


def _all_have_nodes(draft: PlanBuilder) -> bool:
    """Until the new pods have room, the old ones train on."""
    return sum(bool(pod.spec.node_name) for _, pod in draft.members) == draft.job.size
