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


def plan(job: Job, observed: Observed, now: datetime, site: PlannerConfig = CLUSTER) -> Plan:
    """What to record and do next. Planning again on the same view changes nothing more."""
    if job.metadata.deleting:
        return Plan(job.status, plan_orphans(observed.pods))
    draft = PlanBuilder(job, observed, now, site)
    draft.enter(CREATED, f"PyTorchJob {job.name} is created.")
    handshake.observe(draft)
    code_sync.record_commit(draft)
    addons.admit(draft)
    addons.sync_network_policy(draft)
    if job.supervised:
        return _plan_supervised(draft)
    if not draft.status.finished and not lifecycle.hold(draft):
        _advance(draft)
    if draft.status.finished:
        lifecycle.clean_up(draft)
    return _finish(draft)


def will_fail(job: Job, pods: Iterable[Pod], now: datetime) -> bool:
    """Return whether these pods fail a plain job, once each one's phase has followed its containers' ends."""
    return plan(job, Observed([_settled(pod) for pod in pods]), now).status.holds(FAILED)


def _settled(pod: Pod) -> Pod:
    endings = [each.state.terminated for each in pod.status.container_statuses]
    inits = [each.state.terminated for each in pod.status.init_container_statuses]
    has_failed = any(each and each.exit_code for each in (*inits, *(endings if all(endings) else ())))
    if has_failed and pod.spec.restart_policy == "Never":
        return replace(pod, status=replace(pod.status, phase=phases.FAILED))
    return pod


def plan_invalid(outline: Job, problem: str, now: datetime, observed: Observed | None = None) -> Plan:
    """For a stored job that cannot be read. A bad edit does not end a training that has started."""
    draft = PlanBuilder(outline, observed or Observed(), now, CLUSTER)
    draft.tell(WARNING, draft.names.INVALID_REASON, problem)
    if draft.status.start_time is None:
        draft.enter(FAILED, problem, draft.names.INVALID_REASON)
    draft.actions += releases(pod for pod in draft.observed.pods if pod.metadata.deleting)
    lifecycle.expire(draft)
    return draft.finish()


def plan_orphans(pods: Iterable[Pod]) -> tuple[Action, ...]:
    """For the pods of a job that is gone."""
    return tuple(releases(pods))


def plan_refused(job: Job, problem: str, now: datetime) -> Plan:
    """For a job with a child that Kubernetes calls invalid. While a pod trains, an edit may mend it."""
    if any(counts.active for role, counts in job.status.replica_statuses.items() if role in job.roles):
        return Plan(job.status)
    return Plan(conditions.enter(job.status, FAILED, problem, now, DIALECTS[job.api_version].INVALID_REASON))


def abort(job: Job, cause: str, now: datetime) -> JobStatus:
    """The status of a local job whose processes were ended from outside."""
    reason = DIALECTS[job.api_version].condition_reason(FAILED)
    status = conditions.enter(job.status, FAILED, f"PyTorchJob {job.name} was stopped: {cause}.", now, reason)
    idle = {name: counts.idle() for name, counts in status.replica_statuses.items()}
    recorded = job.status.failure if job.status.finished else JobFailure(STOPPED, cause)
    return replace(status, replica_statuses=idle, failure=recorded)


def _advance(draft: PlanBuilder) -> None:
    vanished = replicas.vanished(draft)
    if draft.job.kubedl:
        kubedl.prepare(draft)
    _take_stock(draft)
    # Success comes first: a Master that has succeeded has succeeded, whatever the Workers do.
    if not (draft.status.finished or success.conclude(draft) or failure.conclude(draft, vanished)):
        replicas.converge(draft)
        adoption.adopt(draft)


def _plan_supervised(draft: PlanBuilder) -> Plan:
    group = supervised.Group(draft)
    if not draft.status.finished:
        supervised.ledger.begin(group)
        suspended = lifecycle.hold(draft)
        if not suspended:
            _start_clock(draft)
            _heed_ai_master(group)
        if not draft.status.finished:
            watch = in_place.watch if kubedl.is_elastic(draft) else supervised.watch
            supervised.advance(group, suspended=suspended, watch=watch)
        if not suspended:
            _take_stock(draft)
        supervised.ledger.keep(group)
    if draft.status.finished:
        lifecycle.clean_up(draft, spared=supervised.release(group))
    orders = supervised.orders(group)
    return dataclasses.replace(_finish(draft), orders=orders)


def _heed_ai_master(group: supervised.Group) -> None:
    if group.job.kubedl and kubedl.prepare(group.draft):
        supervised.stop(group, Cause(kind=kinds.DELETED, message="the AIMaster has pods replaced"))
    elif group.draft.status.finished:
        supervised.stop(group, Cause(kind=kinds.TERMINATED, message="the AIMaster has ended"))


def _start_clock(draft: PlanBuilder) -> None:
    if draft.status.start_time is None:
        draft.update(start_time=draft.now.replace(microsecond=0))


def _take_stock(draft: PlanBuilder) -> None:
    _start_clock(draft)
    draft.update(replica_statuses=replicas.tally(draft))
    pod_status.report(draft)


def _finish(draft: PlanBuilder) -> Plan:
    tensorboard.converge(draft)
    addons.sync_autoscaler(draft)
    addons.disband(draft)
    node_bans.record(draft)
    if draft.job.kubedl:
        kubedl.conclude(draft)
    pod_status.report_refusal(draft)
    draft.forget_departed()
    return draft.finish()
