"""The policies about a KubeDL job's Master: the startup order, its Service, and the node with its model."""

from torchrelay.dialects.kubedl import GENERATION_LABEL
from torchrelay.model.job import MASTER, WORKER
from torchrelay.model.pod import RUNNING, Pod
from torchrelay.model.status import NORMAL, SUCCEEDED, WARNING
from torchrelay.plan.actions import CreateService, PatchChild
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import scaling
from torchrelay.plan.kubedl.render import with_generation
from torchrelay.plan.render import render_service
from torchrelay.plan.types import Deferrals


def startup_order(builder: PlanBuilder) -> Deferrals:
    """Return a deferral of the Workers until their Master runs or has ended."""
    if not (builder.job.starts_in_order and MASTER in builder.job.roles):
        return Deferrals()
    master = _master_pod(builder)
    if builder.status.succeeded_indexes(MASTER) or (master and (master.phase == RUNNING or master.ended)):
        return Deferrals()
    return Deferrals.of_roles([WORKER])


def sync_service(builder: PlanBuilder) -> None:
    """Keep the Master's Service. An elastic job's selects the Master's generation until a resize."""
    job = builder.job
    is_missing = all(service.name != job.chief.name for service in builder.observed.services)
    if job.supervised and job.starts_in_order and is_missing:
        builder.actions.append(CreateService(job.chief))
    if not (job.kubedl and job.kubedl.elastic):
        return
    master, generation = _master_pod(builder), ""
    if master and not (job.supervised or scaling.is_resized(builder, master)):
        generation = master.metadata.labels.get(GENERATION_LABEL, "")
    wanted = with_generation(job, render_service(job, job.chief), generation or str(job.metadata.generation))
    labels = wanted["metadata"]["labels"]
    for service in builder.observed.services:
        if service.name == job.chief.name and not labels.items() <= service.metadata.labels.items():
            patch = {"metadata": {"labels": labels}, "spec": {"selector": wanted["spec"]["selector"]}}
            builder.actions.append(PatchChild(service, patch))
            message = f"Service {service.name} is for generation {labels.get(GENERATION_LABEL)}."
            builder.record_event(NORMAL, "RefreshServiceSucceed", message)


def record_model(builder: PlanBuilder) -> None:
    """Record the Master's node as the one that holds the model, and warn that no image is built of it."""
    features = builder.job.kubedl
    if not (features and features.has_model):
        return
    if features.wants_model_image:
        message = (
            "No image is built of the model: that is the work of KubeDL's ModelVersion controller; "
            "build one from the model's directory with kaniko or BuildKit."
        )
        builder.record_event(WARNING, "ModelImageNotBuilt", message)
    master = _master_pod(builder)
    is_final = builder.status.holds(SUCCEEDED) and builder.status.model_output_node
    if master and master.spec.node_name and not is_final:
        builder.update_status(model_output_node=master.spec.node_name)


def _master_pod(builder: PlanBuilder) -> Pod | None:
    return next((pod for replica, pod in builder.members[:1] if replica.rank == 0), None)
