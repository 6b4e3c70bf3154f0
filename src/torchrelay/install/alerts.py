"""Prometheus alert rules over the operator's metrics."""

from typing import Any

_JOB = "PyTorchJob {{ $labels.job_namespace }}/{{ $labels.job_name }}"
_LOOK = "See 'torchrelay get {{ $labels.job_name }} -n {{ $labels.job_namespace }} --events'."
_FOR_SO_LONG = "for {{ $value | humanizeDuration }}"


def alert_groups() -> list[dict[str, Any]]:
    """Return the `groups` of a rule file, or of a PrometheusRule's spec."""
    return [
        {"name": "torchrelay-jobs", "rules": _job_rules()},
        {"name": "torchrelay-operator", "rules": _operator_rules()},
    ]


def _job_rules() -> list[dict[str, Any]]:
    idle = _by_job("torchrelay_job_idle_seconds")
    return [
        _rule(
            "TorchrelayJobFailed",
            "max by (job_namespace, job_name, cause) (torchrelay_job_failed)",
            f"{_JOB} has failed.",
            f"The cause is {{{{ $labels.cause }}}}. {_LOOK}",
        ),
        _rule(
            "TorchrelayJobStalled",
            f"{idle} > 1800 and {idle} > {_by_job('torchrelay_job_phase_limit_seconds')}",
            f"{_JOB} makes no progress.",
            f"It has not advanced {_FOR_SO_LONG}. "
            "See 'torchrelay stacks {{ $labels.job_name }} -n {{ $labels.job_namespace }}'.",
            lasting="1m",
        ),
        _rule(
            "TorchrelayJobWaiting",
            f"{_by_job('torchrelay_job_waiting_seconds')} > 1800",
            f"{_JOB} cannot start an attempt.",
            f"Too few of its pods have been ready {_FOR_SO_LONG}. {_LOOK}",
            lasting="1m",
        ),
        _rule(
            "TorchrelayJobRestartingOften",
            f"{_by_job('torchrelay_job_attempt')} - min by (job_namespace, job_name) "
            "(min_over_time(torchrelay_job_attempt[30m])) >= 5",
            f"{_JOB} keeps restarting.",
            f"It has begun {{{{ $value }}}} attempts in 30 minutes. {_LOOK}",
        ),
    ]


def _operator_rules() -> list[dict[str, Any]]:
    """Return the alerts on the operator itself. They group by `namespace`, to keep installations apart."""
    return [
        _rule(
            "TorchrelayNoLeader",
            "max by (namespace) (torchrelay_leader) == 0 or absent(torchrelay_leader)",
            "No torchrelay operator leads.",
            "Running pods train on, but no job starts or recovers. Read the operator's log.",
            lasting="2m",
            severity="critical",
        ),
        _rule(
            "TorchrelayQueueSlow",
            "histogram_quantile(0.99, sum by (namespace, le) "
            "(rate(torchrelay_queue_delay_seconds_bucket[5m]))) > 10",
            "Jobs wait long for the torchrelay operator.",
            "One pass in a hundred waits {{ $value | humanizeDuration }} or more. "
            "Check the operator's CPU limit, --kube-api-qps and --controller-threads.",
            lasting="10m",
        ),
        _rule(
            "TorchrelayReconcileErrors",
            "sum by (namespace) (rate(torchrelay_reconcile_errors_total[5m])) > 0",
            "The torchrelay operator keeps failing to act on a job.",
            "Its log names the job and the error, in lines that say 'will retry'.",
            lasting="30m",
        ),
    ]


def _by_job(metric: str) -> str:
    """Drop the operator pod's labels from `metric`, so that a change of leader does not start a new alert."""
    return f"max by (job_namespace, job_name) ({metric})"


def _rule(
    name: str,
    expression: str,
    summary: str,
    description: str,
    *,
    lasting: str = "",
    severity: str = "warning",
) -> dict[str, Any]:
    return {
        "alert": name,
        "expr": expression,
        **({"for": lasting} if lasting else {}),
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "description": description},
    }
