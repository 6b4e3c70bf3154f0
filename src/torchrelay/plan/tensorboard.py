"""A job that names a log folder gets a TensorBoard, which stays until the job is deleted."""

from torchrelay.plan.draft import Draft
from torchrelay.plan.types import CreateTensorBoard, CreateTensorBoardService


def converge(draft: Draft) -> None:
    """Nothing is made for a finished job, so one that is deleted by hand to free its node stays deleted."""
    job, server = draft.job, draft.observed.tensorboard
    if job.logdir is None:
        if server:
            draft.delete(server)
        if draft.tensorboard_service:
            draft.delete(draft.tensorboard_service)
    elif not (draft.status.finished or job.suspended):
        if server is None:
            draft.actions.append(CreateTensorBoard())
        if draft.tensorboard_service is None and not draft.site.local:
            draft.actions.append(CreateTensorBoardService())
