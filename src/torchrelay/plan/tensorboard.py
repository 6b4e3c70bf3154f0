"""A job that names a log folder gets a TensorBoard. It stays until the job goes, or KubeDL's TTL ends."""

from datetime import timedelta

from torchrelay.dialects.kubedl.names import ANNOTATION_TENSORBOARD
from torchrelay.model.pod import Pod
from torchrelay.model.status import WARNING
from torchrelay.plan import addons
from torchrelay.plan.actions import CreateTensorBoard, CreateTensorBoardService, PatchChild
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.render.kubedl_tensorboard import render_ingress

_NO_INGRESS = (
    "TensorBoard gets no Ingress, as the operator lacks --expose-tensorboard=ingress; "
    "reach it with 'torchrelay tensorboard'"
)


def converge(draft: PlanBuilder) -> None:
    """Nothing is made for a finished job, so one that is deleted by hand to free its node stays deleted."""
    job, server = draft.job, draft.tensorboard
    if job.logdir is None or _has_expired(draft):
        if server:
            draft.delete(server)
        if draft.tensorboard_service:
            draft.delete(draft.tensorboard_service)
        addons.converge(draft, "Ingress", [])
        return
    _close_what_is_not_allowed(draft)
    # Its pod may need the agent's Secret.
    awaits_agent = job.supervised and not (draft.status.supervision and draft.status.supervision.credential)
    if not (draft.status.finished or job.suspended or awaits_agent):
        if server is None:
            draft.actions.append(CreateTensorBoard())
        elif isinstance(server, Pod) and server.ended:
            draft.delete(server)
        if draft.tensorboard_service is None and not draft.site.local:
            draft.actions.append(CreateTensorBoardService())
        ingress = render_ingress(job)
        if draft.site.tensorboard_ingresses:
            addons.converge(draft, "Ingress", [ingress] if ingress else [])
        elif ingress and not draft.site.local:
            draft.tell(WARNING, "IngressNotAllowed", _NO_INGRESS)


def _close_what_is_not_allowed(draft: PlanBuilder) -> None:
    """Undo what an operator with other flags has opened, for finished jobs too."""
    service = draft.tensorboard_service
    if service and service.spec.type == "NodePort" and not draft.site.tensorboard_node_ports:
        draft.actions.append(PatchChild(service, {"spec": {"type": "ClusterIP"}}))
    if not draft.site.tensorboard_ingresses:
        addons.converge(draft, "Ingress", [])


def _has_expired(draft: PlanBuilder) -> bool:
    board, finished_at = draft.job.kubedl and draft.job.kubedl.tensorboard, draft.status.finished_at
    if not (
        board
        and finished_at
        and draft.due(finished_at + timedelta(seconds=board.ttl_seconds_after_job_finished))
    ):
        return False
    draft.annotate({ANNOTATION_TENSORBOARD: None})
    return True
