"""The four restart policies."""

from torchrelay.model.job import Job, Role

FIRST_SIGNAL_CODE = 128
_LONGEST_PAUSE_SECONDS = 60


def pod_restart_policy(job: Job, role: Role) -> str:
    """What the kubelet is told. `ExitCode` is ours to judge, so the kubelet must leave such a pod ended."""
    return "Never" if job.supervised or role.restart_policy == "ExitCode" else role.restart_policy


def is_replaceable(policy: str, exit_code: int | None) -> bool:
    """Whether a failed pod gets a successor. One with no exit code never had its chance to run."""
    if policy == "ExitCode":
        return exit_code is None or exit_code >= FIRST_SIGNAL_CODE
    return policy != "Never"


def pause_before_start(earlier_starts: int) -> float:
    """Seconds to hold back a local container, so that a crash loop does not spin. One restart is free."""
    return 0 if earlier_starts < 2 else min(1 << min(earlier_starts - 2, 10), _LONGEST_PAUSE_SECONDS)
