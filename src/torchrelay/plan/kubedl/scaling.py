"""Elastic scaling of a KubeDL job, which brings every pod to the job's generation and size.

A supervised job's agents restart the ranks in the pods that they have. A plain job has no agents, so its
stale pods are recreated.
"""

from torchrelay.dialects import kubedl
from torchrelay.model import pod as phases
from torchrelay.model import supervision as kinds
from torchrelay.model.job import MAIN_CONTAINER
from torchrelay.model.kubedl import FAILED, SUCCEEDED
from torchrelay.model.pod import Pod
from torchrelay.model.status import NORMAL
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan import replicas, supervised
from torchrelay.plan.actions import label_pod
from torchrelay.plan.builder import PlanBuilder, pod_key
from torchrelay.plan.kubedl import handshake
from torchrelay.plan.supervised import attempts, causes, handover, membership, progress
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.plan.types import Deferrals, WatchResult

_IN_FLIGHT = "inflight"


def stale_pods(builder: PlanBuilder) -> list[Pod]:
    """Return the pods of an older generation that are not being deleted."""
    return [pod for _, pod in builder.members if is_stale(builder, pod) and not pod.metadata.deleting]


def is_stale(builder: PlanBuilder, pod: Pod) -> bool:
    label = pod.metadata.labels.get(kubedl.GENERATION_LABEL, "")
    return not label.isdecimal() or int(label) < builder.job.metadata.generation


def is_resized(builder: PlanBuilder, pod: Pod) -> bool:
    """Return whether the pod has another world size. Any edit makes a pod stale, but only this stops it."""
    return pod.metadata.annotations.world_size != str(builder.job.size)


def is_in_flight(builder: PlanBuilder) -> bool:
    """Return whether the scale step has begun, so that stale pods may be restarted."""
    state = builder.job.annotations.get(kubedl.ANNOTATION_SCALE_STATE)
    return state == _IN_FLIGHT and not handshake.is_pending(builder)


def is_allowed(builder: PlanBuilder, *, shrinks: bool) -> bool:
    """Return whether the AIMaster allows the scale step, having taken a checkpoint itself.

    For a scale-in, `ready-to-start-worker` is not enough: a checkpoint is requested even so.
    """
    annotations = builder.job.annotations
    return annotations.get(kubedl.ANNOTATION_IMMEDIATELY_START_WORKER) == "true" or (
        annotations.get(kubedl.ANNOTATION_READY_TO_START_WORKER) == "true" and not shrinks
    )


def begin(builder: PlanBuilder) -> None:
    if not handshake.is_pending(builder):
        builder.annotate({kubedl.ANNOTATION_SCALE_STATE: _IN_FLIGHT})


def refresh(builder: PlanBuilder, pods: list[Pod]) -> None:
    """Relabel the pods with the job's generation and size. Nothing of an older generation may run in them."""
    job, generation = builder.job, str(builder.job.metadata.generation)
    size = {kubedl.ANNOTATION_WORLD_SIZE: str(job.size)}
    builder.actions += [label_pod(pod, {kubedl.GENERATION_LABEL: generation}, size) for pod in pods]
    if pods:
        builder.record_event(
            NORMAL, "RefreshPodSucceed", f"Pods stay for generation {generation}, of world size {job.size}."
        )


def conclude(builder: PlanBuilder) -> None:
    """End the scale step once no pod is stale."""
    if not is_in_flight(builder) or stale_pods(builder):
        return
    job, generation = builder.job, str(builder.job.metadata.generation)
    builder.annotate(
        {kubedl.ANNOTATION_READY_TO_START_WORKER: "false", kubedl.ANNOTATION_SCALE_STATE: "done"}
    )
    if job.annotations.get(kubedl.ANNOTATION_IMMEDIATELY_START_WORKER) == "true":
        builder.annotate({kubedl.ANNOTATION_IMMEDIATELY_START_WORKER: "false"})
    for pod in builder.unranked_pods:
        if is_stale(builder, pod) and not builder.is_deleted(pod):
            builder.actions.append(label_pod(pod, {kubedl.GENERATION_LABEL: generation}))
    builder.record_event(NORMAL, "ScaleSucceed", f"Generation {generation} has {job.size} trainers' pods.")


def watch_with_ai_master(group: Group) -> WatchResult:
    """Watch the attempt, but stop it for a planned change only once the AIMaster has had the ranks save."""
    builder, attempt = group.builder, group.live_attempt
    dump_stacks = attempts.watch(group, postpone_stop=_postpone_for_checkpoint)
    if attempt and group.is_training:
        _resize(group, attempt)
    is_unsaved = group.is_training and not _is_restarting(group)
    deferrals = Deferrals(
        pods=frozenset(attempt.ranks_by_member if attempt and is_unsaved else ()),
        next_attempt=handshake.is_pending(builder) or bool(stale_pods(builder)),
    )
    if group.phase is Phase.ASSEMBLING:
        _refresh(group)
    return WatchResult(dump_stacks, deferrals)


def watch_without_ai_master(group: Group) -> WatchResult:
    """Watch the attempt like any supervised job's, and answer the handshake from the agents' reports."""
    result = supervised.watch(group)
    builder, attempt = group.builder, group.state.attempt
    checkpoint = builder.status.checkpoint
    if attempt and (checkpoint is None or checkpoint.attempt < attempt.number):
        cause = group.state.last_cause if attempt.ended_at else attempt.cause
        if cause and cause.kind in causes.SAVED_FOR and (attempt.stopped_at or attempt.handover_until):
            handshake.request(builder, cause.message, attempt.number)
    checkpoint = builder.status.checkpoint
    if attempt and attempt.ended_at and checkpoint and checkpoint.attempt == attempt.number:
        handshake.close(builder, *_outcome(group))
    if is_in_flight(builder) or group.phase is Phase.ASSEMBLING:
        _refresh(group)
    return result


def _postpone_for_checkpoint(group: Group, faults: list[Cause]) -> bool:
    """Request a checkpoint if all faults are graceful and every rank still runs. Return whether it did."""
    attempt = group.live_attempt
    assert attempt
    if not faults or any(each.kind not in causes.GRACEFUL for each in faults) or _is_restarting(group):
        return False
    if not handover.is_intact(group):
        return False
    handshake.request(group.builder, faults[0].message, attempt.number)
    return True


def _resize(group: Group, attempt: Attempt) -> None:
    builder = group.builder
    pods = [member.pod for member in group.members if member.pod]
    cause = membership.check_resize(group)
    if _is_restarting(group):
        message = f"its pods move on to generation {group.job.metadata.generation}"
        attempts.stop(group, cause or Cause(kind=kinds.RESIZED, message=message))
        attempts.watch(group)
        return
    wanted = {pod_key(pod) for _, pod in builder.members}
    shrinks = any(pod_key(pod) not in wanted for pod in pods)
    if any(is_stale(builder, pod) for pod in pods) and is_allowed(builder, shrinks=shrinks):
        begin(builder)
    elif cause:
        handshake.request(builder, cause.message, attempt.number)


def _is_restarting(group: Group) -> bool:
    builder = group.builder
    return is_in_flight(builder) and any(
        member.pod and is_stale(builder, member.pod) for member in group.members
    )


def _refresh(group: Group) -> None:
    if not handshake.is_pending(group.builder):
        refresh(group.builder, stale_pods(group.builder))


def _outcome(group: Group) -> tuple[str, str]:
    """Return the outcome of the checkpoint, and the reason.

    A script that reports steps says what it has saved. Of any other, only its answer to SIGTERM is known.
    """
    reports = progress.of_members(group)
    if steps := [each.step for each in reports if each.step is not None]:
        saved = max((each.saved_step for each in reports if each.saved_step is not None), default=None)
        if saved is not None and saved >= max(steps):
            return SUCCEEDED, f"saved at step {saved}"
        if not any(each.has_stepped for each in reports):
            return SUCCEEDED, "no step was taken since the last one"
        return FAILED, f"the training stopped at step {max(steps)} without saving it"
    answered = {each.rank for each in group.exits if each.exit_code is not None and not each.error}
    if len(answered) == sum(len(member.ranks) for member in group.members):
        return SUCCEEDED, "every rank answered SIGTERM and exited"
    return FAILED, "the script did not answer SIGTERM; save with torchrelay.train.Session"


def advance_plain(builder: PlanBuilder) -> Deferrals:
    """Take the next step of scaling. Return a deferral of the surplus pods that await a checkpoint."""
    pods = [pod for pod in builder.observed.pods if not builder.is_marked(pod)]
    terminating = [pod for pod in pods if pod.metadata.deleting]
    surplus = [pod for pod in pods if pod.name not in builder.replicas and pod not in terminating]
    stale = stale_pods(builder)
    for pod in terminating:
        builder.mark_for_deletion(pod)  # However it ends, it has not failed.
    _recreate_stuck_waiters(builder)
    if is_in_flight(builder) and (stale or surplus):
        _replace(builder)
        return Deferrals()

    resized = [pod for pod in (*surplus, *stale) if is_resized(builder, pod)]
    can_save = builder.job.ai_master is not None
    must_save = can_save and any(pod.phase == phases.RUNNING for pod in resized)
    may_begin = (stale or surplus) and is_allowed(builder, shrinks=bool(surplus))
    # Until the new pods have room, the old ones train on.
    all_have_nodes = sum(bool(pod.spec.node_name) for _, pod in builder.members) == builder.job.size
    if can_save and (leaving := [pod for pod in terminating if _has_started(pod)]):
        handshake.request(builder, f"pod {leaving[0].name} is leaving")
    elif may_begin or (resized and not must_save):
        begin(builder)
    elif resized and (surplus or all_have_nodes):
        handshake.request(builder, f"it is resized to {builder.job.size} pods")
    unsaved = (pod for pod in surplus if can_save and pod.phase == phases.RUNNING and pod in resized)
    return Deferrals(pods=frozenset(map(pod_key, unsaved)))


def _recreate_stuck_waiters(builder: PlanBuilder) -> None:
    """Replace the pods that wait for a Master that has succeeded. Their replacements get no waiter."""
    if 0 in builder.status.succeeded_indexes(builder.job.chief.role.name):
        for _, pod in builder.members:
            if (waiter := pod.container(kubedl.WAITER_NAME)) and waiter.state.running:
                builder.mark_for_deletion(pod)


def _replace(builder: PlanBuilder) -> None:
    """Recreate the stale pods. One that has not started and has the right world size is only relabelled."""
    reruns_finished = builder.job.annotations.get(kubedl.ANNOTATION_IMMEDIATELY_START_WORKER) == "true"
    for replica, pod in builder.members:
        is_outdated = is_stale(builder, pod) and (_has_started(pod) or is_resized(builder, pod))
        if is_outdated and (pod.phase != phases.SUCCEEDED or reruns_finished):
            replicas.rerun(builder, replica, pod)
    refresh(builder, stale_pods(builder))


def _has_started(pod: Pod) -> bool:
    main = pod.container(MAIN_CONTAINER)
    return pod.phase == phases.RUNNING or bool(main and main.has_started)
