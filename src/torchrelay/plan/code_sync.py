"""Give all of a job's pods the commit that its first one fetched, so that ranks never run different code."""

import re

from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest
from torchrelay.plan.builder import PlanBuilder

_REPORT = re.compile(r"commit ([0-9a-f]{40,64})")
"""The termination message of git_sync.sh."""


def record_commit(builder: PlanBuilder) -> None:
    roles = builder.job.roles.values()
    if builder.status.code_commit or not any(_syncs(role.pod_spec) for role in roles):
        return
    for pod in builder.observed.pods:
        if (ending := pod.exit_of(SYNC_CONTAINER)) and (found := _REPORT.fullmatch(ending.message.strip())):
            builder.update_status(code_commit=found[1])
            return


def pin_commit(job: Job, spec: Manifest) -> None:
    if job.status.code_commit and _syncs(spec):
        pin = {"name": "GIT_SYNC_PINNED", "value": job.status.code_commit}
        spec["initContainers"] = [
            each | {"env": [*each.get("env", ()), pin]} if each["name"] == SYNC_CONTAINER else each
            for each in spec["initContainers"]
        ]


def _syncs(spec: Manifest) -> bool:
    return any(each["name"] == SYNC_CONTAINER for each in spec.get("initContainers", ()))
