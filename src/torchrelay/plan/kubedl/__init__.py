"""KubeDL's hooks, and the policies that only its jobs have: the AIMaster, the handshake and scaling."""

from collections.abc import Collection, Sequence
from datetime import timedelta

from torchrelay.dialects import kubedl
from torchrelay.model import supervision as kinds
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import MAIN_CONTAINER, Job, Role
from torchrelay.model.pod import PENDING, RUNNING, Pod, Terminated
from torchrelay.model.status import NORMAL, RESTARTING, WARNING
from torchrelay.model.supervision import Attempt, Cause
from torchrelay.plan import supervised
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.completion import LostPod
from torchrelay.plan.hooks import HOOKS, Hooks, PodsByPurpose
from torchrelay.plan.kubedl import aimaster, handshake, master, render, scaling
from torchrelay.plan.supervised import attempts
from torchrelay.plan.supervised.group import Group
from torchrelay.plan.types import Deferrals, WatchResult

_FAILOVER_CODES = (130, 137, 138, 143)
_FAILOVER_REASONS = {"OOMKilled", "Killed", "Evicted", "UnexpectedAdmissionError"}


class KubeDLHooks(Hooks):
    renderer = render.KubeDLRenderer()
    reassigns_replicas = False

    def unranked_role(self, job: Job) -> Role | None:
        return job.ai_master

    def split_pods(self, pods: Sequence[Pod]) -> PodsByPurpose:
        replicas: list[Pod] = []
        others: dict[str, list[Pod]] = {"aimaster": [], "tensorboard": []}
        for pod in pods:
            others.get(pod.metadata.labels.get(kubedl.ROLE_LABEL, ""), replicas).append(pod)
        return PodsByPurpose(replicas, others["aimaster"], next(iter(others["tensorboard"]), None))

    def service_names(self, builder: PlanBuilder) -> Collection[str]:
        """Return the Master. Supervised ranks use its IP address instead, unless the job has an AIMaster."""
        return [builder.job.chief.name] if builder.job.starts_in_order else ()

    def uses_host_network(self, job: Job) -> bool:
        return bool(
            (job.kubedl and job.kubedl.host_network)
            or (job.ai_master and job.ai_master.pod_spec.get("hostNetwork"))
            or super().uses_host_network(job)
        )

    def check_local(self, job: Job) -> None:
        if job.ai_master:
            raise InvalidJob(
                "spec.pytorchReplicaSpecs.AIMaster",
                "steers its job through Kubernetes, which this machine lacks; remove it, or use a cluster",
            )

    def begin(self, builder: PlanBuilder) -> None:
        handshake.observe(builder)

    def prepare_plain(self, builder: PlanBuilder) -> Deferrals:
        deferrals = aimaster.sync(builder)
        if builder.status.finished:
            return deferrals
        if aimaster.restart_requested_pods(builder) is not None:
            deferrals |= Deferrals.of_roles(builder.job.roles)
        if _is_elastic(builder):
            deferrals |= scaling.advance_plain(builder)
        return deferrals | master.startup_order(builder)

    def prepare_supervised(self, group: Group) -> Deferrals:
        deferrals = aimaster.sync(group.builder)
        if group.builder.status.finished:
            attempts.stop(group, Cause(kind=kinds.TERMINATED, message="the AIMaster has ended"))
            return deferrals
        if (restarted := aimaster.restart_requested_pods(group.builder)) is not None:
            deferrals |= Deferrals.of_roles(group.job.roles)
        if restarted:
            attempts.stop(group, Cause(kind=kinds.DELETED, message="the AIMaster has pods replaced"))
        return deferrals | master.startup_order(group.builder)

    def watch(self, group: Group) -> WatchResult:
        if not _is_elastic(group.builder):
            return supervised.watch(group)
        watch = scaling.watch_with_ai_master if group.job.ai_master else scaling.watch_without_ai_master
        return watch(group)

    def handle_lost_pod(self, builder: PlanBuilder, lost: LostPod) -> bool:
        """Report a failed pod, and leave it to the AIMaster if that monitors the job."""
        if lost.pod is None or lost.pod.metadata.deleting:
            return False
        builder.record_event(WARNING, "PodFailed", f"The job's {lost}.", lost.pod.metadata.uid)
        if not (builder.job.kubedl and builder.job.kubedl.monitored):
            return False
        message = f"PyTorchJob {builder.job.name} waits for its AIMaster: {lost}."
        builder.transition(RESTARTING, message, WARNING, lost.pod.metadata.uid)
        return True

    def record_replacement(self, builder: PlanBuilder, lost: LostPod) -> None:
        subject = str(builder.status.retries.pod_failures)
        builder.record_event(NORMAL, "FailOverSucceeded", f"Pod {lost.replica.name} is replaced.", subject)
        aimaster.record_failover(builder)

    def expire_tensorboard(self, builder: PlanBuilder) -> bool:
        """Remove the annotation that asks for TensorBoard once its TTL has run out. Return whether it has."""
        board, finished_at = builder.job.kubedl and builder.job.kubedl.tensorboard, builder.status.finished_at
        if not (board and finished_at):
            return False
        expiry = finished_at + timedelta(seconds=board.ttl_seconds_after_job_finished)
        builder.requeue_at(expiry)
        if builder.has_passed(expiry):
            builder.annotate({kubedl.ANNOTATION_TENSORBOARD: None})
        return builder.has_passed(expiry)

    def finish(self, builder: PlanBuilder) -> None:
        if not (builder.status.finished or builder.job.suspended or builder.config.local):
            master.sync_service(builder)
        handshake.conclude(builder)
        if _is_elastic(builder):
            scaling.conclude(builder)
        master.record_model(builder)
        handshake.remove_finalizers(builder)

    def has_succeeded(self, builder: PlanBuilder) -> bool:
        counts = builder.status.replica_statuses
        return all(counts[name].succeeded >= role.replicas for name, role in builder.job.roles.items())

    def is_running(self, builder: PlanBuilder, deferrals: Deferrals) -> bool:
        """Return whether the Master is active, or an active AIMaster lets it start."""
        job, counts = builder.job, builder.status.replica_statuses
        if job.ai_master and counts[job.ai_master.name].active and job.chief.role.name not in deferrals.roles:
            return True
        return super().is_running(builder, deferrals)

    def is_replaceable(self, lost: LostPod) -> bool:
        policy, pod = lost.replica.role.restart_policy, lost.pod
        if pod is None or pod.metadata.deleting:  # KubeDL creates any pod that is missing.
            return policy != "Never"
        ending = pod.exit_of(MAIN_CONTAINER) or Terminated()
        reasons = {pod.status.reason, ending.reason}
        return policy == "ExitCode" and bool(
            ending.exit_code in _FAILOVER_CODES or reasons & _FAILOVER_REASONS
        )

    def is_active_while_pending(self, pod: Pod) -> bool:
        if pod.phase != PENDING or not pod.spec.node_name or pod.metadata.deleting:
            return False
        return not any(each.state.waiting for each in pod.status.init_container_statuses)

    def counts_as_running(self, pod: Pod) -> bool:
        return pod.phase == RUNNING

    def must_reuse_name(self, group: Group, old: Pod) -> bool:
        """Return True under an AIMaster, which knows pods by name, except for a silent, released pod."""
        return bool(group.job.ai_master) and (
            kubedl.FINALIZER in old.metadata.finalizers or not group.is_silent(old)
        )

    def requires_save_at_stop(self, group: Group) -> bool:
        return bool(group.job.ai_master) or _is_elastic(group.builder)

    def master_address(self, group: Group, attempt: Attempt, pod_rank: int) -> tuple[str, int]:
        """Return the address in KubeDL's environment variables if the job has an AIMaster."""
        if group.job.ai_master is None:
            return super().master_address(group, attempt, pod_rank)
        return render.master_address(group.job, group.job.chief._replace(rank=pod_rank), group.builder.config)

    def linger_seconds(self, group: Group) -> float | None:
        """Return the whole grace period while an AIMaster has a checkpoint to take."""
        if group.job.ai_master is None:
            return None
        return group.job.save_grace if handshake.is_pending(group.builder) else 0


HOOKS[kubedl.API_VERSION] = KubeDLHooks()


def _is_elastic(builder: PlanBuilder) -> bool:
    """Return whether KubeDL's elastic protocol applies. Nothing reads a local job's annotations."""
    return bool(builder.job.kubedl and builder.job.kubedl.elastic and not builder.config.local)
