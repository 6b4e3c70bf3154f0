"""The order in which the policies get their say."""

import dataclasses
from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import replace

from torchrelay.dialects.registry import DIALECTS
from torchrelay.model import pod as phases
from torchrelay.model import supervision as kinds
from torchrelay.model.job import Job
from torchrelay.model.pod import Pod
from torchrelay.model.status import CREATED, FAILED, STOPPED, WARNING, JobFailure, JobStatus
from torchrelay.model.supervision import Cause
from torchrelay.plan import (
    addons,
    adoption,
    code_sync,
    conditions,
    failure,
    lifecycle,
    node_bans,
    pod_status,
    replicas,
    success,
    supervised,
    tensorboard,
)
from torchrelay.plan.actions import Action
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import advance as kubedl
from torchrelay.plan.kubedl import handshake, in_place
from torchrelay.plan.kubedl.upkeep import releases
from torchrelay.plan.types import CLUSTER, Observed, Plan, PlannerConfig


def plan(job: Job, observed: Observed, now: datetime, config: PlannerConfig = CLUSTER) -> Plan:
    """What to record and do next. Planning again on the same view changes nothing more."""
    if job.metadata.deleting:
        return Plan(job.status, plan_orphans(observed.pods))
    builder = PlanBuilder(job, observed, now, config)
    builder.set_condition(CREATED, f"PyTorchJob {job.name} is created.")
    handshake.observe(builder)
    code_sync.record_commit(builder)
    addons.sync_pod_groups(builder)
    addons.sync_network_policy(builder)
    if job.supervised:
        return _plan_supervised(builder)
    if not builder.status.finished and not lifecycle.sync_suspension(builder):
        _advance(builder)
    if builder.status.finished:
        lifecycle.clean_up(builder)
    return _finish(builder)


def will_fail(job: Job, pods: Iterable[Pod], now: datetime) -> bool:
    """Return whether these pods fail a plain job, once each one's phase has followed its containers' ends."""
    return plan(job, Observed([_with_final_phase(pod) for pod in pods]), now).status.holds(FAILED)


def _with_final_phase(pod: Pod) -> Pod:
    endings = [each.state.terminated for each in pod.status.container_statuses]
    inits = [each.state.terminated for each in pod.status.init_container_statuses]
    has_failed = any(each and each.exit_code for each in (*inits, *(endings if all(endings) else ())))
    if has_failed and pod.spec.restart_policy == "Never":
        return replace(pod, status=replace(pod.status, phase=phases.FAILED))
    return pod


def plan_invalid(outline: Job, problem: str, now: datetime, observed: Observed | None = None) -> Plan:
    """For a stored job that cannot be read. A bad edit does not end a training that has started."""
    builder = PlanBuilder(outline, observed or Observed(), now, CLUSTER)
    builder.record_event(WARNING, builder.names.INVALID_REASON, problem)
    if builder.status.start_time is None:
        builder.set_condition(FAILED, problem, builder.names.INVALID_REASON)
    builder.actions += releases(pod for pod in builder.observed.pods if pod.metadata.deleting)
    lifecycle.expire(builder)
    return builder.build()


def plan_orphans(pods: Iterable[Pod]) -> tuple[Action, ...]:
    """For the pods of a job that is gone."""
    return tuple(releases(pods))


def plan_refused(job: Job, problem: str, now: datetime) -> Plan:
    """For a job with a child that Kubernetes calls invalid. While a pod trains, an edit may mend it."""
    if any(counts.active for role, counts in job.status.replica_statuses.items() if role in job.roles):
        return Plan(job.status)
    return Plan(
        conditions.set_condition(job.status, FAILED, problem, now, DIALECTS[job.api_version].INVALID_REASON)
    )


def abort(job: Job, cause: str, now: datetime) -> JobStatus:
    """The status of a local job whose processes were ended from outside."""
    reason = DIALECTS[job.api_version].condition_reason(FAILED)
    status = conditions.set_condition(
        job.status, FAILED, f"PyTorchJob {job.name} was stopped: {cause}.", now, reason
    )
    idle = {name: counts.idle() for name, counts in status.replica_statuses.items()}
    recorded = job.status.failure if job.status.finished else JobFailure(STOPPED, cause)
    return replace(status, replica_statuses=idle, failure=recorded)


def _advance(builder: PlanBuilder) -> None:
    vanished = replicas.find_vanished(builder)
    if builder.job.kubedl:
        kubedl.prepare(builder)
    _update_replica_statuses(builder)
    # Success comes first: a Master that has succeeded has succeeded, whatever the Workers do.
    if not (builder.status.finished or success.conclude(builder) or failure.conclude(builder, vanished)):
        replicas.sync(builder)
        adoption.adopt(builder)


def _plan_supervised(builder: PlanBuilder) -> Plan:
    group = supervised.Group(builder)
    if not builder.status.finished:
        supervised.ledger.initialize(group)
        suspended = lifecycle.sync_suspension(builder)
        if not suspended:
            _set_start_time(builder)
            _heed_ai_master(group)
        if not builder.status.finished:
            watch = in_place.watch if kubedl.is_elastic(builder) else supervised.watch
            supervised.advance(group, suspended=suspended, watch=watch)
        if not suspended:
            _update_replica_statuses(builder)
        supervised.ledger.update(group)
    if builder.status.finished:
        lifecycle.clean_up(builder, spared=supervised.stop_pods(group))
    orders = supervised.orders(group)
    return dataclasses.replace(_finish(builder), orders=orders)


def _heed_ai_master(group: supervised.Group) -> None:
    if group.job.kubedl and kubedl.prepare(group.builder):
        supervised.stop(group, Cause(kind=kinds.DELETED, message="the AIMaster has pods replaced"))
    elif group.builder.status.finished:
        supervised.stop(group, Cause(kind=kinds.TERMINATED, message="the AIMaster has ended"))


def _set_start_time(builder: PlanBuilder) -> None:
    if builder.status.start_time is None:
        builder.update_status(start_time=builder.now.replace(microsecond=0))


def _update_replica_statuses(builder: PlanBuilder) -> None:
    _set_start_time(builder)
    builder.update_status(replica_statuses=replicas.count(builder))
    pod_status.report(builder)


def _finish(builder: PlanBuilder) -> Plan:
    tensorboard.sync(builder)
    addons.sync_autoscaler(builder)
    addons.delete_pod_groups(builder)
    node_bans.record(builder)
    if builder.job.kubedl:
        kubedl.conclude(builder)
    pod_status.report_refusal(builder)
    builder.prune_marked_pods()
    return builder.build()
