"""Read why a job has failed from its status.

Kubeflow's and KubeDL's operators, and an older operator or CRD of ours, leave only the condition's message.
The patterns here are for those fixed texts, so they do not follow a change of our wording.
"""

import re

from torchrelay.model import status as reasons
from torchrelay.model.status import SUSPENDED_WITH, JobFailure, JobStatus

_SENTENCE = re.compile(r"(?s)PyTorchJob \S+ (has failed|was stopped): (.*?)\.?")
_POD = re.compile(r"\bpod ([a-z0-9.-]*[a-z0-9])(?:, container ([a-z0-9-]+),)?")
_EXIT_CODE = re.compile(r"exited with code (-?\d+)")
_POD_REASON = re.compile(r"OOMKilled|(?<=\()Evicted")


def failure_of(status: JobStatus) -> JobFailure:
    """Return the failure of a job that has failed. Its reason is empty if nothing tells it."""
    if status.failure:
        return status.failure
    message = status.current.message if status.current else ""
    sentence = _SENTENCE.fullmatch(message)
    description = sentence[2] if sentence else message.removesuffix(".") or "its status gives no reason"
    cause = status.supervision_state.last_cause
    if sentence and sentence[1] == "was stopped":
        return JobFailure(reasons.STOPPED, description)
    if description.startswith("it ran past its deadline") or "than specified deadline" in description:
        return JobFailure(reasons.DEADLINE_EXCEEDED, description)
    if cause and cause.message in message:
        return JobFailure(
            reasons.RETRIES_USED_UP if "retries are used up" in description else reasons.FAULT, description
        )
    pod, code = _POD.search(description), _EXIT_CODE.search(description)
    pod_reason = found[0] if (found := _POD_REASON.search(description)) else ""
    reason = reasons.POD_FAILED if sentence else ""
    return JobFailure(
        reasons.BACKOFF_LIMIT_EXCEEDED if "backoff limit" in description else reason,
        description,
        pod=pod[1] if pod else "",
        container=(pod and pod[2]) or "",
        exit_code=int(code[1]) if code else None,
        pod_reason=reasons.POD_DELETED if description.endswith("was deleted") else pod_reason,
    )


def problem_before_suspension(status: JobStatus) -> str:
    """Return what kept a pod from starting before the job was suspended. It follows a fixed delimiter."""
    return status.current.message.partition(SUSPENDED_WITH)[2] if status.current else ""
