"""PodGroups for Volcano and scheduler-plugins, and how a pod joins one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

from torchrelay.model.job import POD_GROUP_LABEL, Job, Role, pod_resources
from torchrelay.model.meta import Manifest
from torchrelay.model.patch import LAST_APPLIED
from torchrelay.model.units import format_quantity, parse_quantity
from torchrelay.plan.render.common import owned_object
from torchrelay.plan.types import PlannerConfig

KIND = "PodGroup"
VOLCANO = "volcano"


class Gang(NamedTuple):
    name: str
    roles: list[Role]
    minimum: int


def api_version(scheduler: str) -> str:
    """Return the apiVersion of the PodGroups that this scheduler reads."""
    return "scheduling.volcano.sh/v1beta1" if scheduler == VOLCANO else "scheduling.x-k8s.io/v1alpha1"


def gangs(job: Job) -> list[Gang]:
    """Return the job's gangs: one, or one for each role if Workers start only after their Master."""
    wanted = job.policy.scheduling_policy.get("minAvailable") or (
        job.smallest_size if job.supervised else job.size
    )
    if not job.starts_in_order:
        return [Gang(job.name, list(job.roles.values()), min(wanted, job.size))]
    found = []
    for role in job.roles.values():
        if role.replicas:
            found.append(Gang(f"{job.name}-{role.name.lower()}", [role], max(1, min(wanted, role.replicas))))
            wanted -= role.replicas
    return found


def render_pod_group(
    job: Job, config: PlannerConfig, gang: Gang, present_queue: str | None, placed: Sequence[Role]
) -> Manifest:
    """Return a gang's PodGroup. `placed` has the role of each pod that `minResources` is to leave out."""
    policy = job.policy.scheduling_policy
    first_pods = islice((role for role in gang.roles for _ in range(role.replicas)), gang.minimum)
    given_resources = {name: parse_quantity(each) for name, each in policy.get("minResources", {}).items()}
    held = _requests(placed)
    resources = {
        name: format_quantity(amount - held[name])
        for name, amount in (given_resources or _requests(first_pods)).items()
        if amount > held[name]
    }
    spec: Manifest = {"minMember": gang.minimum, "minResources": resources}
    if config.gang_scheduler == VOLCANO:
        spec["queue"] = present_queue or policy.get("queue") or "default"
        spec["priorityClassName"] = policy.get("priorityClass")
        spec["networkTopology"] = policy.get("networkTopology")
    else:
        spec["scheduleTimeoutSeconds"] = policy.get("scheduleTimeoutSeconds")
    given = {key: value for key, value in spec.items() if value}
    group = owned_object(job, api_version(config.gang_scheduler), KIND, gang.name, given)
    group["metadata"]["annotations"] = {
        key: value for key, value in job.annotations.items() if key != LAST_APPLIED
    }
    return group


def add_to_pod_group(job: Job, config: PlannerConfig, role: Role, pod: Manifest) -> None:
    """Give `pod` the gang scheduler's name and its PodGroup's, in place."""
    names = {each.name: gang.name for gang in gangs(job) for each in gang.roles}
    if (name := names.get(role.name)) is None:
        return
    metadata = pod["metadata"]
    pod["spec"]["schedulerName"] = pod["spec"].get("schedulerName") or config.gang_scheduler
    if config.gang_scheduler == VOLCANO:
        marks = {"scheduling.k8s.io/group-name": name, "volcano.sh/task-spec": role.name.lower()}
        metadata["annotations"] = metadata.get("annotations", {}) | marks
    else:
        metadata["labels"] = metadata["labels"] | {POD_GROUP_LABEL: name}


def _requests(pods: Iterable[Role]) -> defaultdict[str, Fraction]:
    """Return the total requests of one pod for each role given. Init containers are left out."""
    pods = list(pods)
    counts, total = Counter(role.name for role in pods), defaultdict[str, Fraction](Fraction)
    for role in {role.name: role for role in pods}.values():
        for name, amount in pod_resources({"containers": role.pod_spec["containers"]}).items():
            total[name] += amount * counts[role.name]
    return total
