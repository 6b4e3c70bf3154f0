"""A replica's pod. The user's template is copied where it changes, never altered."""

from torchrelay.dialects.kubedl.names import WARMUP_NAME
from torchrelay.dialects.naming import NAMES
from torchrelay.dialects.text import literal
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan import code_sync
from torchrelay.plan.render import affinity, gang, kubedl, kubeflow
from torchrelay.plan.render.helpers import SYNC_CONTAINERS, as_helper
from torchrelay.plan.render.owned import LOOPBACK, owned_metadata
from torchrelay.plan.render.secrets import naming_its_secrets
from torchrelay.plan.render.supervised import supervised_spec, supervision_labels
from torchrelay.plan.restarts import pod_restart_policy
from torchrelay.plan.types import CLUSTER, NO_BANS, NodeBans, PlannerConfig
from torchrelay.protocol.variables import ELASTIC_VARIABLE, JOB_UID_VARIABLE, JOB_VARIABLE

__all__ = ["LOOPBACK", "render_pod"]


def render_pod(
    job: Job, replica: Replica, site: PlannerConfig = CLUSTER, name: str = "", bans: NodeBans = NO_BANS
) -> Manifest:
    role = replica.role
    has_agent = job.supervised and role.name in job.roles
    users_metadata = role.template.get("metadata", {})
    labels = users_metadata.get("labels", {}) | NAMES[job.api_version].pod_labels(job.name, replica)
    if has_agent:
        labels |= supervision_labels(job, site)
        if mark := affinity.template_bans_mark(job):
            labels[affinity.TEMPLATE_BANS_LABEL] = mark
    metadata = owned_metadata(job, name or replica.name, labels)
    metadata |= {key: users_metadata[key] for key in ("annotations", "finalizers") if key in users_metadata}
    spec: Manifest = role.pod_spec | {"restartPolicy": pod_restart_policy(job, role)}
    pod: Manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    (kubedl if job.kubedl else kubeflow).complete(job, replica, site, pod)
    if role.name in job.roles:
        main_name = role.main_container["name"]
        spec["containers"] = [
            _as_trainer(job, each, spec) if each["name"] == main_name else each for each in spec["containers"]
        ]
    if "initContainers" in spec and not site.local:
        users = {each["name"] for each in role.pod_spec.get("initContainers", ())} - {*SYNC_CONTAINERS}
        users.add(WARMUP_NAME)  # It is a copy of the trainer.
        spec["initContainers"] = [
            each if each["name"] in users else as_helper(each, role, site) for each in spec["initContainers"]
        ]
    code_sync.pin_commit(job, spec)
    if site.gang_scheduler:
        gang.enlist(job, site, role, pod)
    if has_agent and not site.local:
        pod["spec"] = supervised_spec(job, role, site, spec)
    affinity.keep_off(pod, bans, is_required=has_agent)
    return pod


def _as_trainer(job: Job, container: Manifest, spec: Manifest) -> Manifest:
    return _with_identity(job, naming_its_secrets(container, spec) if job.supervised else container)


def _with_identity(job: Job, container: Manifest) -> Manifest:
    """Add the variables that tell a script which job it runs in, and so whose checkpoints are its own."""
    variables = {JOB_VARIABLE: f"{job.namespace}/{job.name}", JOB_UID_VARIABLE: job.metadata.uid}
    if job.elastic and job.elastic.min_replicas < job.elastic.max_replicas:
        variables[ELASTIC_VARIABLE] = "1"
    added = ({"name": name, "value": literal(value)} for name, value in variables.items())
    return container | {"env": [*container.get("env", ()), *added]}
