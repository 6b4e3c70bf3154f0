"""A job whose elasticPolicy has metrics gets a HorizontalPodAutoscaler, for as long as it may run."""

from torchrelay.plan import companions
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.render.owned import owned_object

_KIND = "HorizontalPodAutoscaler"


def converge(draft: PlanBuilder) -> None:
    job, wanted = draft.job, []
    if job.elastic and job.elastic.metrics and not (draft.status.finished or job.suspended):
        spec = {
            "scaleTargetRef": {"apiVersion": job.api_version, "kind": draft.names.KIND, "name": job.name},
            "minReplicas": job.elastic.min_replicas,
            "maxReplicas": job.elastic.max_replicas,
            "metrics": list(job.elastic.metrics),
        }
        wanted.append(owned_object(job, "autoscaling/v2", _KIND, job.name, spec))
    companions.converge(draft, _KIND, wanted)
