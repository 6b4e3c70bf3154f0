"""Which replicas have a service."""

from collections.abc import Collection

from torchrelay.plan.builder import PlanBuilder


def missing(draft: PlanBuilder) -> set[str]:
    return set(_wanted(draft)) - {service.name for service in draft.observed.services}


def remove_surplus(draft: PlanBuilder) -> None:
    wanted = _wanted(draft)
    for service in draft.observed.services:
        if service.name not in wanted:
            draft.delete(service)


def _wanted(draft: PlanBuilder) -> Collection[str]:
    """Supervised ranks meet by address, unless an AIMaster keeps them to KubeDL's ways."""
    job = draft.job
    if draft.site.local or (job.supervised and not job.ai_master):
        return ()
    return [job.chief.name] if job.kubedl else draft.replicas
