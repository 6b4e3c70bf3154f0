"""The hooks of TrainJobs: initializers, claims, a Service, and the status to publish."""

from collections.abc import Collection, Sequence
from datetime import timedelta

from torchrelay.dialects import trainer
from torchrelay.dialects.trainer.dialect import TRAINER
from torchrelay.model import pod as phases
from torchrelay.model import supervision as kinds
from torchrelay.model.job import WORKER, Job
from torchrelay.model.pod import Pod
from torchrelay.model.status import WARNING
from torchrelay.model.supervision import Cause
from torchrelay.plan.actions import CreateChild, CreatePod, PatchChild
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.completion import LostPod
from torchrelay.plan.hooks import HOOKS, PodsByPurpose
from torchrelay.plan.kubeflow import KubeflowHooks
from torchrelay.plan.supervised import attempts
from torchrelay.plan.supervised.group import Group
from torchrelay.plan.trainer import auxiliary, render, status
from torchrelay.plan.types import Deferrals


class TrainerHooks(KubeflowHooks):
    renderer = render.TrainerRenderer()

    def split_pods(self, pods: Sequence[Pod]) -> PodsByPurpose:
        trains = [pod.metadata.labels.get(TRAINER.ROLE_LABEL) == WORKER.lower() for pod in pods]
        return PodsByPurpose(
            [pod for pod, is_worker in zip(pods, trains, strict=True) if is_worker],
            [pod for pod, is_worker in zip(pods, trains, strict=True) if not is_worker],
        )

    def service_names(self, builder: PlanBuilder) -> Collection[str]:
        return [render.features_of(builder.job).subdomain]

    def own_claims(self, job: Job) -> Collection[str]:
        return render.features_of(job).claims

    def begin(self, builder: PlanBuilder) -> None:
        if not builder.job.status.conditions:  # Its PyTorchJob was deleted, and with it all that these did.
            for pod in builder.observed.pods:
                builder.mark_for_deletion(pod)
        for note in TRAINER.advice(builder.job):
            builder.record_event(WARNING, "FieldsIgnored", f"{note[0].upper()}{note[1:]}.")
        auxiliary.record_successes(builder)

    def prepare_plain(self, builder: PlanBuilder) -> Deferrals:
        return auxiliary.sync(builder)

    def prepare_supervised(self, group: Group) -> Deferrals:
        deferrals = auxiliary.sync(group.builder)
        if group.builder.status.finished:
            attempts.stop(
                group, Cause(kind=kinds.TERMINATED, message="another job of the runtime has failed")
            )
        return deferrals

    def finish(self, builder: PlanBuilder) -> None:
        if builder.status.finished:
            _clean_up(builder)
        elif not (builder.job.suspended or builder.config.local):
            _create_service_and_claims(builder)
            _unlabel_replaced_pods(builder)

    def publish_status(self, builder: PlanBuilder) -> None:
        status.publish(builder)

    def is_initializing(self, builder: PlanBuilder) -> bool:
        return not auxiliary.may_start(builder, builder.job.roles[WORKER])

    def stays_while_suspended(self, pod: Pod) -> bool:
        return pod.phase == phases.SUCCEEDED

    def is_replaceable(self, lost: LostPod) -> bool:
        """Return True: a batch Job replaces its pods under either restart policy, up to its backoffLimit."""
        return True


HOOKS[trainer.API_VERSION] = TrainerHooks()


def _create_service_and_claims(builder: PlanBuilder) -> None:
    job, features = builder.job, render.features_of(builder.job)
    if features.subdomain and all(each.name != features.subdomain for each in builder.observed.services):
        builder.actions.append(CreateChild(render.headless_service(job)))
    # No watch shows claims. A pod that lacks one cannot be scheduled, so they are due until all pods are.
    pods = (*builder.observed.pods, *builder.unranked_pods)
    if any(not pod.spec.node_name for pod in pods) or any(
        isinstance(each, CreatePod) for each in builder.actions
    ):
        builder.actions += [CreateChild(render.claim(job, name)) for name in features.claims]


def _unlabel_replaced_pods(builder: PlanBuilder) -> None:
    """Hide a pod from the SDK once its successor runs. Of two with one index, it shows the first by name."""
    pods = (*builder.observed.pods, *builder.unranked_pods)
    leaving = {pod.name: pod for pod in pods if pod.metadata.deleting or builder.is_marked(pod)}
    replaced = {
        TRAINER.replica_name_of(pod)
        for pod in pods
        if pod.name not in leaving and pod.phase != phases.PENDING
    }
    for pod in leaving.values():
        if trainer.JOBSET_LABEL in pod.metadata.labels and TRAINER.replica_name_of(pod) in replaced:
            builder.actions.append(PatchChild(pod, {"metadata": {"labels": {trainer.JOBSET_LABEL: None}}}))


def _clean_up(builder: PlanBuilder) -> None:
    """Delete the auxiliary pods that still run and, after the runtime's TTL, all pods and the Service."""
    ttl, finished_at = render.features_of(builder.job).ttl_seconds, builder.status.finished_at
    expiry = None if ttl is None or finished_at is None else finished_at + timedelta(seconds=ttl)
    builder.requeue_at(expiry)
    running = [pod for pod in builder.unranked_pods if not pod.ended]
    for child in builder.children if builder.has_passed(expiry) and not builder.config.local else running:
        builder.delete(child)
