"""Render the manifests of a job's children: its replicas' Pods and Services, and its TensorBoard."""

from torchrelay.dialects.expansion import literal
from torchrelay.dialects.registry import DIALECTS
from torchrelay.jobspec.arena import SYNC_CONTAINER
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan import node_bans
from torchrelay.plan.actions import NO_BANS, NodeBans
from torchrelay.plan.hooks import HOOKS, hooks_for
from torchrelay.plan.render import gang
from torchrelay.plan.render.common import as_helper, copy_fields, main_ports, owned_metadata, owned_object
from torchrelay.plan.render.supervised import (
    COORDINATOR_LABEL,
    ROUND_LABEL,
    supervised_spec,
    with_secret_names,
)
from torchrelay.plan.types import CLUSTER, PlannerConfig
from torchrelay.protocol.variables import ELASTIC_VARIABLE, JOB_UID_VARIABLE, JOB_VARIABLE


def render_pod(
    job: Job, replica: Replica, config: PlannerConfig = CLUSTER, name: str = "", bans: NodeBans = NO_BANS
) -> Manifest:
    """Return a replica's Pod. The user's template is copied where it changes, and never altered."""
    role = replica.role
    has_agent = job.supervised and role.name in job.roles
    users_metadata = role.template.get("metadata", {})
    labels = users_metadata.get("labels", {}) | DIALECTS[job.api_version].pod_labels(job.name, replica)
    if has_agent:
        labels[COORDINATOR_LABEL] = config.coordinator.digest
        labels[ROUND_LABEL] = str(job.status.supervision_state.pod_round)
        if mark := node_bans.template_bans_digest(job):
            labels[node_bans.TEMPLATE_BANS_LABEL] = mark
    metadata = owned_metadata(job, name or replica.name, labels)
    metadata |= copy_fields(users_metadata, ("annotations", "finalizers"))
    # The planner applies `ExitCode` itself, so the kubelet must leave such a pod ended.
    policy = "Never" if has_agent or role.restart_policy == "ExitCode" else role.restart_policy
    spec: Manifest = role.pod_spec | {"restartPolicy": policy}
    pod: Manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    hooks_for(job).renderer.complete_pod(job, replica, config, pod)
    if role.name in job.roles:
        main_name = role.main_container["name"]
        spec["containers"] = [
            _as_trainer(job, each, spec) if each["name"] == main_name else each for each in spec["containers"]
        ]
    if "initContainers" in spec and not config.local:
        helpers = {hooks.renderer.sync_container for hooks in HOOKS.values()}
        spec["initContainers"] = [
            as_helper(each, role, config) if each["name"] in helpers else each
            for each in spec["initContainers"]
        ]
    _pin_commit(job, spec)
    if config.gang_scheduler:
        gang.add_to_pod_group(job, config, role, pod)
    if has_agent and not config.local:
        pod["spec"] = supervised_spec(job, role, config, spec, metadata["name"])
    node_bans.add_bans(pod, bans, is_required=has_agent)
    return pod


def _as_trainer(job: Job, container: Manifest, spec: Manifest) -> Manifest:
    """Add the variables that tell a script which job it runs in, and so whose checkpoints are its own."""
    container = with_secret_names(container, spec) if job.supervised else container
    variables = {JOB_VARIABLE: f"{job.namespace}/{job.name}", JOB_UID_VARIABLE: job.metadata.uid}
    if job.elastic and job.elastic.min_replicas < job.elastic.max_replicas:
        variables[ELASTIC_VARIABLE] = "1"
    added = ({"name": name, "value": literal(value)} for name, value in variables.items())
    return container | {"env": [*container.get("env", ()), *added]}


def _pin_commit(job: Job, spec: Manifest) -> None:
    """Make the init container fetch the commit in the job's status, so that all ranks run the same code."""
    if job.status.code_commit and "initContainers" in spec:
        pin = {"name": "GIT_SYNC_PINNED", "value": job.status.code_commit}
        spec["initContainers"] = [
            each | {"env": [*each.get("env", ()), pin]} if each["name"] == SYNC_CONTAINER else each
            for each in spec["initContainers"]
        ]


def render_service(job: Job, replica: Replica) -> Manifest:
    """Return the Service that gives a replica's pod its DNS name."""
    labels = DIALECTS[job.api_version].replica_labels(job.name, replica)
    ports = {}
    # A service needs every port named and none twice. The training port comes last, so its name stays.
    for port in main_ports(replica.role):
        number, protocol = port["containerPort"], port.get("protocol", "TCP")
        name = port.get("name") or f"{protocol.lower()}-{number}"
        ports[number, protocol] = {"name": name, "port": number, "protocol": protocol}
    spec = {"clusterIP": "None", "selector": labels, "ports": list(ports.values())}
    service = owned_object(job, "v1", "Service", replica.name, spec, labels)
    return hooks_for(job).renderer.complete_service(job, service)


def render_tensorboard(job: Job, config: PlannerConfig = CLUSTER) -> Manifest:
    return hooks_for(job).renderer.tensorboard(job, config)


def render_tensorboard_service(job: Job, config: PlannerConfig = CLUSTER) -> Manifest:
    return hooks_for(job).renderer.tensorboard_service(job, config)
