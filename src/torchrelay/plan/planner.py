"""The planner's entry points, and the order in which the policies run."""

import dataclasses
from collections.abc import Iterable
from datetime import datetime

from msgspec.structs import replace

from torchrelay.dialects.registry import DIALECTS
from torchrelay.model import pod as phases
from torchrelay.model.job import Job
from torchrelay.model.pod import Pod
from torchrelay.model.status import CREATED, FAILED, STOPPED, SUSPENDED, WARNING, JobFailure, JobStatus
from torchrelay.plan import (
    addons,
    completion,
    conditions,
    lifecycle,
    node_bans,
    pod_status,
    replicas,
    supervised,
)
from torchrelay.plan.actions import Action, RemoveFinalizer
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.history import accounting
from torchrelay.plan.supervised import progress
from torchrelay.plan.supervised.group import Group
from torchrelay.plan.supervised.orders import agent_orders
from torchrelay.plan.supervised.pods import stop_pods
from torchrelay.plan.types import CLUSTER, Deferrals, Observed, Plan, PlannerConfig


def plan(job: Job, observed: Observed, now: datetime, config: PlannerConfig = CLUSTER) -> Plan:
    """Return what to record and do next. Planning again on the same view changes nothing more."""
    if job.metadata.deleting:
        return Plan(job.status, plan_orphans(observed.pods))
    builder = PlanBuilder(job, observed, now, config)
    builder.set_condition(CREATED, f"{builder.dialect.KIND} {job.name} is created.")
    builder.hooks.begin(builder)
    pod_status.record_commit(builder)
    deferrals = addons.sync_pod_groups(builder) | addons.sync_network_policy(builder)
    return _plan_supervised(builder, deferrals) if job.supervised else _plan_plain(builder, deferrals)


def will_fail(job: Job, pods: Iterable[Pod], now: datetime) -> bool:
    """Return whether these pods fail a plain job, once each one's phase reflects its containers' exits."""
    return plan(job, Observed([_with_final_phase(pod) for pod in pods]), now).status.holds(FAILED)


def _with_final_phase(pod: Pod) -> Pod:
    endings = [each.state.terminated for each in pod.status.container_statuses]
    inits = [each.state.terminated for each in pod.status.init_container_statuses]
    has_failed = any(each and each.exit_code for each in (*inits, *(endings if all(endings) else ())))
    if has_failed and pod.spec.restart_policy == "Never":
        return replace(pod, status=replace(pod.status, phase=phases.FAILED))
    return pod


def plan_invalid(outline: Job, problem: str, now: datetime, observed: Observed | None = None) -> Plan:
    """Return the plan for a stored job that is invalid. A bad edit does not fail a job that has started."""
    builder = PlanBuilder(outline, observed or Observed(), now, CLUSTER)
    builder.record_event(WARNING, builder.dialect.INVALID_REASON, problem)
    if builder.status.start_time is None:
        builder.set_condition(FAILED, problem, builder.dialect.INVALID_REASON)
    builder.actions += plan_orphans(pod for pod in builder.observed.pods if pod.metadata.deleting)
    lifecycle.expire(builder)
    return builder.build()


def plan_orphans(pods: Iterable[Pod]) -> tuple[Action, ...]:
    """Return the actions that remove our finalizers from pods, as when their job is gone."""
    ours = {dialect.POD_FINALIZER for dialect in DIALECTS.values()}
    return tuple(
        RemoveFinalizer(pod, name) for pod in pods for name in ours.intersection(pod.metadata.finalizers)
    )


def plan_refused(job: Job, problem: str, now: datetime) -> Plan:
    """Return the plan for a job with a child that the API server rejects as invalid.

    The job fails, unless a pod is active: an edit may then still fix it.
    """
    if any(counts.active for role, counts in job.status.replica_statuses.items() if role in job.roles):
        return Plan(job.status)
    reason = DIALECTS[job.api_version].INVALID_REASON
    return Plan(conditions.set_condition(job.status, FAILED, problem, now, reason))


def abort(job: Job, cause: str, now: datetime, observed: Observed | None = None) -> JobStatus:
    """Return the status of a local job whose processes were ended from outside.

    With `observed`, it has the agents' last reports: ranks train on and save while they are being stopped.
    """
    if (
        observed
        and (group := Group(PlanBuilder(job, observed, now, CLUSTER))).live_attempt
        and not job.status.finished
    ):
        progress.record(group, final=True)
        accounting.update(group)
        job = replace(job, status=group.builder.status)
    dialect = DIALECTS[job.api_version]
    message = f"{dialect.KIND} {job.name} was stopped: {cause}."
    status = conditions.set_condition(job.status, FAILED, message, now, dialect.condition_reason(FAILED))
    idle = {name: counts.idle() for name, counts in status.replica_statuses.items()}
    recorded = job.status.failure if job.status.finished else JobFailure(STOPPED, cause)
    return replace(status, replica_statuses=idle, failure=recorded)


def _plan_plain(builder: PlanBuilder, deferrals: Deferrals) -> Plan:
    if not builder.status.finished and not lifecycle.sync_suspension(builder):
        vanished = replicas.find_vanished(builder)
        deferrals |= builder.hooks.prepare_plain(builder)
        _update_replica_statuses(builder)
        # Success comes first: a Master that has succeeded has succeeded, whatever the Workers do.
        if not (
            builder.status.finished
            or completion.check_success(builder)
            or completion.check_failure(builder, vanished)
        ):
            replicas.sync(builder, deferrals)
            builder.hooks.adopt_pods(builder)
    if builder.status.finished:
        lifecycle.clean_up(builder)
    return _finish(builder)


def _plan_supervised(builder: PlanBuilder, deferrals: Deferrals) -> Plan:
    group, dump_stacks = Group(builder), False
    if not builder.status.finished:
        accounting.initialize(group)
        if lifecycle.sync_suspension(builder):
            supervised.suspend(group)
        else:
            _set_start_time(builder)
            deferrals |= builder.hooks.prepare_supervised(group)
            if not builder.status.finished:
                dump_stacks = supervised.advance(group, deferrals)
            _update_replica_statuses(builder)
        accounting.update(group)
    if builder.status.finished:
        lifecycle.clean_up(builder, spared=stop_pods(group))
    else:
        group.requeue_at_pod_deadlines()
    orders = agent_orders(group, dump_stacks=dump_stacks)
    return dataclasses.replace(_finish(builder), orders=orders)


def _set_start_time(builder: PlanBuilder) -> None:
    if builder.status.start_time is None:
        builder.update_status(start_time=builder.now.replace(microsecond=0))


def _update_replica_statuses(builder: PlanBuilder) -> None:
    _set_start_time(builder)
    builder.update_status(replica_statuses=replicas.count(builder))
    for _, pod in builder.members:
        pod_status.report_pod(builder, pod)


def _finish(builder: PlanBuilder) -> Plan:
    addons.sync_tensorboard(builder)
    addons.sync_autoscaler(builder)
    addons.delete_pod_groups(builder)
    node_bans.record(builder)
    builder.hooks.finish(builder)
    pod_status.report_refusal(builder)
    builder.prune_marked_pods()
    if not builder.status.finished:
        node_bans.requeue_at_expiry(builder)
        if not builder.status.holds(SUSPENDED):
            builder.requeue_at(completion.active_deadline(builder))
    return builder.build()
