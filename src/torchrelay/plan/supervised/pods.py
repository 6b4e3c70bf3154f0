"""Keep one usable pod for each replica. A healthy pod is never replaced because of another."""

from datetime import datetime, timedelta

from torchrelay.model import kueue
from torchrelay.model import supervision as kinds
from torchrelay.model.job import Replica
from torchrelay.model.pod import Pod
from torchrelay.plan import node_bans
from torchrelay.plan.actions import StopPod
from torchrelay.plan.builder import pod_key
from torchrelay.plan.lifecycle import is_overdue
from torchrelay.plan.render.supervised import ROUND_LABEL
from torchrelay.plan.supervised import causes, nodes, retries
from torchrelay.plan.supervised.disruptions import await_first_contact, find_disruption, has_exited
from torchrelay.plan.supervised.group import Group, Phase
from torchrelay.plan.types import Deferrals

_TAKEOVER = timedelta(seconds=3)


def replace_disrupted(group: Group, deferrals: Deferrals) -> None:
    """Mark surplus and disrupted pods for deletion, and count the failures of those in no attempt."""
    builder, attempt = group.builder, group.state.attempt
    members = attempt.ranks_by_member if attempt else {}
    wanted = {pod_key(pod): pod for _, pod in builder.members}
    for pod in group.pods if len(wanted) < len(group.pods) else ():
        if pod_key(pod) not in wanted and pod_key(pod) not in deferrals.pods:
            builder.mark_for_deletion(pod)
    unfit = {
        key: cause
        for key, pod in wanted.items()
        if key not in deferrals.pods and (cause := find_disruption(group, pod, is_member=key in members))
    }
    for key, pod in wanted.items():
        if key not in members and key not in unfit:
            await_first_contact(group, pod)
    has_enough = group.live_attempt or len(wanted) - len(unfit) >= group.job.smallest_size
    for key, cause in unfit.items():
        pod = wanted[key]
        if key in members and group.live_attempt and retries.may_cost_a_retry(group, cause):
            continue  # It may yet fail the job, and then stays for its log.
        if key not in members and not pod.metadata.deleting:
            if has_enough:
                retries.after_failed_spare(group)
            elif pod.metadata.labels.get(ROUND_LABEL) == str(group.state.pod_round):
                retries.after_failed_start(group, cause)
        if builder.status.finished:
            return
        nodes.replace_pod(group, pod, cause.message)
        if cause.kind in (kinds.NODE_LOST, kinds.NODE_UNHEALTHY, *causes.NODE_FAULTS):
            nodes.avoid(group, pod.spec.node_name)
    nodes.lift_bans(group)
    nodes.recreate_unschedulable(group)


def sync(group: Group, deferrals: Deferrals) -> None:
    """Delete the marked pods, and create the missing ones unless the job is backing off."""
    builder, state = group.builder, group.state
    for pod in filter(builder.is_marked, group.pods):
        builder.delete(pod)
    for moment in (state.not_before, state.refill_at):
        if moment and group.now < moment:
            builder.requeue_at(moment)
            return
    if len(builder.members) == len(builder.replicas):
        return
    if until := _takeover_until(group):
        builder.requeue_at(until)
        return
    filled = {replica.name for replica, _ in builder.members}
    by_name = {pod.name: pod for pod in group.pods}
    wanted = [
        (replica, name)
        for replica in builder.replicas.values()
        if replica.name not in filled and (name := _free_name(group, replica, by_name))
    ]
    if kueue.is_admitted(group.job):
        wanted = _within_quota(group, wanted)
    node_bans.create_pods(builder, wanted, deferrals)


def _takeover_until(group: Group) -> datetime | None:
    """Return until when a new spare waits, as its imports would slow a restart that has all its pods."""
    attempt = group.live_attempt
    if not (attempt and group.options.spares) or group.phase is Phase.HANDOVER:
        return None
    usable = [
        pod for _, pod in group.builder.members if (contact := group.contact(pod)) and contact.report.ready
    ]
    is_restart = attempt.stopped_at or attempt.number > 1
    until = (attempt.stopped_at or attempt.started_at) + _TAKEOVER
    return until if is_restart and len(usable) >= group.job.training_size and group.now < until else None


def stop_pods(group: Group) -> set[str]:
    """Stop or delete a finished job's pods, and return the names of those whose agents are still exiting.

    A pod that is out of reach or has a sidecar is stopped and not deleted, so that it keeps its log.
    """
    builder, attempt = group.builder, group.state.attempt
    timeout = group.options.lost_after + (attempt.grace_seconds if attempt else 0)
    leaving = set()
    for pod in group.pods:
        main, contact = pod.container(pod.main_name), group.contact(pod)
        has_started = bool(contact or (main and main.has_started))
        copy_time = group.job.save_grace if contact and contact.report.is_copying_results else 0
        deadline = group.deadline(timeout + copy_time, builder.status.completion_time)
        if builder.is_marked(pod) or not (has_started or pod.ended or builder.config.local):
            builder.delete(pod)
        elif pod.ended or pod.metadata.deleting:
            continue
        elif has_started and not (has_exited(pod) or builder.has_passed(deadline)):
            builder.requeue_at(deadline)
            leaving.add(pod.name)
        elif builder.config.local or group.job.policy.clean_pod_policy == "None":
            builder.actions.append(StopPod(pod, 0))
    return leaving


def _within_quota(group: Group, wanted: list[tuple[Replica, str]]) -> list[tuple[Replica, str]]:
    """Return the new pods that fit beside the old, as a queue admits a role's replicas and no more.

    A leaving pod counts until it has ended, unless it is on a lost node, where it never would.
    """
    builder = group.builder
    room = {name: role.replicas for name, role in group.job.roles.items()}
    for pod in group.pods:
        is_lost = pod.is_cut_off or is_overdue(builder, pod) or (group.contact(pod) and group.is_silent(pod))
        if not (pod.ended or (is_lost and builder.is_marked(pod))):
            for name in room:
                room[name] -= (
                    builder.dialect.role_labels(group.job.name, name).items() <= pod.metadata.labels.items()
                )
    fitting = []
    for replica, name in wanted:
        if room[replica.role.name] > 0:
            room[replica.role.name] -= 1
            fitting.append((replica, name))
    return fitting


def _free_name(group: Group, replica: Replica, by_name: dict[str, Pod]) -> str | None:
    """Return a name for the replica's new pod, or None to wait for an old pod to go.

    That is the replica's own name, or while an old pod has it, one derived from that pod's UID. A pod that
    has ended or never ran is waited for, as it goes the moment that it is deleted.
    """
    name = replica.name
    for _ in range(len(by_name)):
        if not (old := by_name.get(name)):
            break
        if (old.ended or not old.spec.node_name) and not old.metadata.deleting:
            return None
        if group.builder.hooks.must_reuse_name(group, old):
            return None
        name = f"{replica.name}-{pod_key(old)[:5]}"
    return name
