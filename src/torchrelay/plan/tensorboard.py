"""Keep a TensorBoard for a job that names a log directory. It stays until the job goes, or its TTL ends."""

from torchrelay.model.pod import Pod
from torchrelay.model.status import WARNING
from torchrelay.plan import addons
from torchrelay.plan.actions import CreateTensorBoard, CreateTensorBoardService, PatchChild
from torchrelay.plan.builder import PlanBuilder

_NO_INGRESS = (
    "TensorBoard gets no Ingress, as the operator lacks --expose-tensorboard=ingress; "
    "reach it with 'torchrelay tensorboard'"
)


def sync(builder: PlanBuilder) -> None:
    """Create or delete TensorBoard, its Service and its Ingress.

    Nothing is created for a finished job, so a TensorBoard that is deleted by hand stays deleted.
    """
    job, server = builder.job, builder.tensorboard
    if job.logdir is None or builder.hooks.expire_tensorboard(builder):
        if server:
            builder.delete(server)
        if builder.tensorboard_service:
            builder.delete(builder.tensorboard_service)
        addons.sync_kind(builder, "Ingress", [])
        return
    _remove_forbidden_exposure(builder)
    # Its pod may need the agent's Secret.
    awaits_agent = job.supervised and not (
        builder.status.supervision and builder.status.supervision.credential
    )
    if not (builder.status.finished or job.suspended or awaits_agent):
        if server is None:
            builder.actions.append(CreateTensorBoard())
        elif isinstance(server, Pod) and server.ended:
            builder.delete(server)
        if builder.tensorboard_service is None and not builder.config.local:
            builder.actions.append(CreateTensorBoardService())
        ingress = builder.hooks.renderer.tensorboard_ingress(job)
        if builder.config.tensorboard_ingresses:
            addons.sync_kind(builder, "Ingress", [ingress] if ingress else [])
        elif ingress and not builder.config.local:
            builder.record_event(WARNING, "IngressNotAllowed", _NO_INGRESS)


def _remove_forbidden_exposure(builder: PlanBuilder) -> None:
    """Remove a NodePort or Ingress that an operator with other flags has created, for finished jobs too."""
    service = builder.tensorboard_service
    if service and service.spec.type == "NodePort" and not builder.config.tensorboard_node_ports:
        builder.actions.append(PatchChild(service, {"spec": {"type": "ClusterIP"}}))
    if not builder.config.tensorboard_ingresses:
        addons.sync_kind(builder, "Ingress", [])
