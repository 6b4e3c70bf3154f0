"""What every plan of a KubeDL job sees to: the start order, the Master's service, and pods' finalizers."""

from collections.abc import Iterable

from torchrelay.dialects.kubedl.names import FINALIZER, GENERATION_LABEL
from torchrelay.model.job import MASTER, WORKER
from torchrelay.model.pod import RUNNING, Pod
from torchrelay.model.status import NORMAL, SUCCEEDED, WARNING
from torchrelay.plan import replicas
from torchrelay.plan.actions import Action, CreateService, PatchChild, RemoveFinalizer
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import handshake, scaling
from torchrelay.plan.render import render_service


def hold_workers(builder: PlanBuilder) -> None:
    """Until their Master runs or has ended."""
    job = builder.job
    if not (job.starts_in_order and MASTER in job.roles):
        return
    master = _chief(builder)
    if not (
        builder.status.succeeded_indexes(MASTER) or (master and (master.phase == RUNNING or master.ended))
    ):
        builder.held_roles.add(WORKER)


def keep_service(builder: PlanBuilder) -> None:
    """An elastic job's follows the Master's generation, and leaves that Master only for a new size."""
    job = builder.job
    if job.supervised:
        builder.actions += [CreateService(job.chief) for _ in replicas.missing_services(builder)]
    if not (job.kubedl and job.kubedl.elastic):
        return
    master, generation = _chief(builder), ""
    if master and not (job.supervised or scaling.is_resized(builder, master)):
        generation = master.metadata.labels.get(GENERATION_LABEL, "")
    wanted = render_service(job, job.chief, generation)
    labels = wanted["metadata"]["labels"]
    for service in builder.observed.services:
        if service.name == job.chief.name and not labels.items() <= service.metadata.labels.items():
            patch = {"metadata": {"labels": labels}, "spec": {"selector": wanted["spec"]["selector"]}}
            builder.actions.append(PatchChild(service, patch))
            message = f"Service {service.name} is for generation {labels.get(GENERATION_LABEL)}."
            builder.record_event(NORMAL, "RefreshServiceSucceed", message)


def record_model(builder: PlanBuilder) -> None:
    features = builder.job.kubedl
    if not (features and features.has_model):
        return
    if features.wants_model_image:
        message = (
            "No image is built of the model: that is the work of KubeDL's ModelVersion controller; "
            "build one from the model's folder with kaniko or BuildKit."
        )
        builder.record_event(WARNING, "ModelImageNotBuilt", message)
    master = _chief(builder)
    if (
        master
        and master.spec.node_name
        and not (builder.status.holds(SUCCEEDED) and builder.status.model_output_node)
    ):
        builder.update_status(model_output_node=master.spec.node_name)


def release_pods(builder: PlanBuilder) -> None:
    """A pod is held only while a checkpoint is being taken, and a finished job needs no operator to go."""
    if not handshake.is_open(builder):
        pods = (pod for pod in builder.observed.pods if builder.status.finished or builder.is_deleted(pod))
        builder.actions[:0] = releases(pods)


def releases(pods: Iterable[Pod]) -> list[Action]:
    return [RemoveFinalizer(pod, FINALIZER) for pod in pods if FINALIZER in pod.metadata.finalizers]


def _chief(builder: PlanBuilder) -> Pod | None:
    return next((pod for replica, pod in builder.members[:1] if replica.rank == 0), None)
