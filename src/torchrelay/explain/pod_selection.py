"""Choose the one pod, and the container in it, that `why` examines."""

from collections.abc import Callable, Sequence

from torchrelay.dialects.registry import DIALECTS
from torchrelay.model import pod as phases
from torchrelay.model.pod import FIRST_SIGNAL_CODE, ORDINARY_WAITS, ContainerStatus, Pod

_CRASH_LOOP = "CrashLoopBackOff"
_NOT_BLOCKING = (*ORDINARY_WAITS, _CRASH_LOOP)
_WAITERS = {names.WAITER_NAME for names in DIALECTS.values()}


def suspects(pods: Sequence[Pod]) -> list[Pod]:
    """Return the pods that share the most significant problem, the likeliest cause first; or else all."""
    problems: tuple[Callable[[Pod], object], ...] = (
        lambda pod: pod.is_cut_off,
        blocked_container,
        is_unplaced,
        has_failed,
        lambda pod: pod.phase == phases.PENDING and not _awaits_master(pod),
        lambda pod: pod.phase == phases.PENDING,
        lambda pod: any(each.restart_count for each in pod.containers),
        lambda pod: not pod.ended,
    )
    found = next(filter(None, ([pod for pod in pods if has(pod)] for has in problems)), pods)
    return sorted(found, key=_ambiguity)


def failed_pods(pods: Sequence[Pod]) -> list[Pod]:
    return sorted(filter(has_failed, pods), key=_ambiguity)


def is_unplaced(pod: Pod) -> bool:
    return not (pod.spec.node_name or pod.ended)


def has_failed(pod: Pod) -> bool:
    return pod.phase == phases.FAILED or failed_container(pod) is not None


def was_terminated(pod: Pod) -> bool:
    """Return whether the main container ended by SIGTERM, as it does after another pod's failure."""
    ending = pod.exit_of(pod.main_name)
    return ending is not None and ending.exit_code == FIRST_SIGNAL_CODE + 15


def blocked_container(pod: Pod) -> ContainerStatus | None:
    """Return a container that the kubelet cannot create, if any."""
    for container in () if pod.ended else pod.containers:
        if container.state.waiting and container.state.waiting.reason not in _NOT_BLOCKING:
            return container
    return None


def failed_container(pod: Pod) -> ContainerStatus | None:
    """Return a container that has failed, if any.

    A wait for the Master counts only once the pod has ended.
    """
    for container in sorted(pod.containers, key=lambda each: each.name != pod.main_name):
        waiting, ending = container.state.waiting, container.state.terminated
        is_failing = (ending and ending.exit_code) or (waiting and waiting.reason == _CRASH_LOOP)
        if is_failing and (pod.ended or container.name not in _WAITERS):
            return container
    return None


def container_to_read(pod: Pod) -> ContainerStatus | None:
    """Return the container whose log may explain the pod."""
    running = [each for each in pod.status.init_container_statuses if each.state.running]
    chosen = failed_container(pod) or (running[-1] if running and pod.phase == phases.PENDING else None)
    chosen = chosen or pod.container(pod.main_name) or next(iter(pod.status.container_statuses), None)
    return chosen if chosen and chosen.has_started else None


def _awaits_master(pod: Pod) -> bool:
    return any(each.name in _WAITERS and each.has_started for each in pod.status.init_container_statuses)


def _ambiguity(pod: Pod) -> int:
    """Return a sort key that puts the most informative pod first.

    A signal is a root cause, where an error may be secondary. Only some pods of a gang get the scheduler's
    details.
    """
    if is_unplaced(pod):
        if not (said := pod.condition("PodScheduled", "False")):
            return 2
        return int("Insufficient" not in said.message and "node(s)" not in said.message)
    container = failed_container(pod)
    ending = container and container.state.terminated
    return int(not (pod.status.reason or (ending and ending.exit_code > FIRST_SIGNAL_CODE)))
