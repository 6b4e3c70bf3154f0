"""The four restart policies."""

from torchrelay.model.job import MAIN_CONTAINER, Job, Role
from torchrelay.model.kubedl import AI_MASTER
from torchrelay.model.pod import Pod, Terminated

FIRST_SIGNAL_CODE = 128
_FAILOVER_CODES = (130, 137, 138, 143)
_FAILOVER_REASONS = {"OOMKilled", "Killed", "Evicted", "UnexpectedAdmissionError"}
_MAX_BACKOFF_SECONDS = 60


def pod_restart_policy(job: Job, role: Role) -> str:
    """What the kubelet is told. `ExitCode` is ours to judge, so the kubelet must leave such a pod ended."""
    if role.name != AI_MASTER:
        if job.supervised:
            return "Never"
        if job.kubedl and job.kubedl.elastic:
            return "OnFailure"
    return "Never" if role.restart_policy == "ExitCode" else role.restart_policy


def is_replaceable(policy: str, exit_code: int | None) -> bool:
    """Whether a failed pod gets a successor. One with no exit code never had its chance to run."""
    if policy == "ExitCode":
        return exit_code is None or exit_code >= FIRST_SIGNAL_CODE
    return policy != "Never"


def fails_over(policy: str, pod: Pod | None) -> bool:
    """KubeDL's rule for the same. It makes a deleted pod again, as it does any that is missing."""
    if pod is None or pod.metadata.deleting:
        return policy != "Never"
    ending = pod.exit_of(MAIN_CONTAINER) or Terminated()
    reasons = {pod.status.reason, ending.reason}
    return policy == "ExitCode" and bool(ending.exit_code in _FAILOVER_CODES or reasons & _FAILOVER_REASONS)


def pause_before_start(earlier_starts: int) -> float:
    """Seconds to hold back a local container, so that a crash loop does not spin. One restart is free."""
    return 0 if earlier_starts < 2 else min(1 << min(earlier_starts - 2, 10), _MAX_BACKOFF_SECONDS)
