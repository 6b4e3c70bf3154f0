"""Where KubeDL's policies come in, before and after those that every job has."""

from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.kubedl import aimaster, handshake, recreate, scaling, upkeep


def prepare(builder: PlanBuilder) -> bool:
    """For a job that is to run. True if its AIMaster has had pods dismissed."""
    aimaster.oversee(builder)
    if builder.status.finished:
        return False
    has_dismissed = aimaster.obey(builder)
    if is_elastic(builder) and not builder.job.supervised:
        recreate.advance(builder)
    upkeep.hold_workers(builder)
    return has_dismissed


def conclude(builder: PlanBuilder) -> None:
    """For a job in any state."""
    if not (builder.status.finished or builder.job.suspended or builder.config.local):
        upkeep.keep_service(builder)
    handshake.conclude(builder)
    if is_elastic(builder):
        scaling.conclude(builder)
    upkeep.record_model(builder)
    upkeep.release_pods(builder)


def is_elastic(builder: PlanBuilder) -> bool:
    """On this machine no one reads the annotations, and the job is a supervised one like any other."""
    return bool(builder.job.kubedl and builder.job.kubedl.elastic and not builder.config.local)
