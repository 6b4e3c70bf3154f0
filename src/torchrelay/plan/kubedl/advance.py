"""Where KubeDL's policies come in, before and after those that every job has."""

from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import aimaster, handshake, recreate, scaling, upkeep


def prepare(draft: PlanBuilder) -> bool:
    """For a job that is to run. True if its AIMaster has had pods dismissed."""
    aimaster.oversee(draft)
    if draft.status.finished:
        return False
    has_dismissed = aimaster.obey(draft)
    if is_elastic(draft) and not draft.job.supervised:
        recreate.advance(draft)
    upkeep.hold_workers(draft)
    return has_dismissed


def conclude(draft: PlanBuilder) -> None:
    """For a job in any state."""
    if not (draft.status.finished or draft.job.suspended or draft.site.local):
        upkeep.keep_service(draft)
    handshake.conclude(draft)
    if is_elastic(draft):
        scaling.conclude(draft)
    upkeep.record_model(draft)
    upkeep.release_pods(draft)


def is_elastic(draft: PlanBuilder) -> bool:
    """On this machine no one reads the annotations, and the job is a supervised one like any other."""
    return bool(draft.job.kubedl and draft.job.kubedl.elastic and not draft.site.local)
