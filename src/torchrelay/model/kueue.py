"""The labels and scheduling gates that Kueue leaves on a job, and what they mean."""

from torchrelay.model.job import Job

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
JOB_UID_LABEL = "kueue.x-k8s.io/job-uid"
"""The label that ties a Workload to its job."""

_POD_SET_LABEL = "kueue.x-k8s.io/podset"
_TOPOLOGY_GATE = "kueue.x-k8s.io/topology"


def is_submitted(job: Job) -> bool:
    """Return whether the job is submitted to one of Kueue's queues."""
    return job.traits.known_to_kueue and QUEUE_LABEL in job.metadata.labels


def is_admitted(job: Job) -> bool:
    """Return whether the job runs on Kueue's quota. Kueue may be set to manage jobs that name no queue."""
    is_labelled = any(
        _POD_SET_LABEL in role.template.get("metadata", {}).get("labels", ()) for role in job.roles.values()
    )
    return not job.policy.suspend and (is_submitted(job) or is_labelled)


def is_pinned(job: Job) -> bool:
    """Return whether Kueue's topology-aware scheduling has chosen the nodes of the job's pods."""
    gates = (gate for role in job.roles.values() for gate in role.pod_spec.get("schedulingGates", ()))
    return any(gate["name"] == _TOPOLOGY_GATE for gate in gates)
