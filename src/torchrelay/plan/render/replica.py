"""A replica's pod. The user's template is copied where it changes, never altered."""

from torchrelay.dialects.expansion import literal
from torchrelay.dialects.kubedl.names import GENERATION_LABEL, WARMUP_NAME
from torchrelay.dialects.kubeflow.names import PORT_NAME
from torchrelay.dialects.registry import DIALECTS
from torchrelay.model.job import Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.plan import code_sync
from torchrelay.plan.actions import NO_BANS, NodeBans
from torchrelay.plan.render import affinity, gang, kubedl, kubeflow
from torchrelay.plan.render.common import SYNC_CONTAINERS, as_helper, main_ports, owned_metadata
from torchrelay.plan.render.supervised import supervised_spec, supervision_labels, with_secret_names
from torchrelay.plan.restarts import pod_restart_policy
from torchrelay.plan.types import CLUSTER, PlannerConfig
from torchrelay.protocol.variables import ELASTIC_VARIABLE, JOB_UID_VARIABLE, JOB_VARIABLE


def render_pod(
    job: Job, replica: Replica, config: PlannerConfig = CLUSTER, name: str = "", bans: NodeBans = NO_BANS
) -> Manifest:
    role = replica.role
    has_agent = job.supervised and role.name in job.roles
    users_metadata = role.template.get("metadata", {})
    labels = users_metadata.get("labels", {}) | DIALECTS[job.api_version].pod_labels(job.name, replica)
    if has_agent:
        labels |= supervision_labels(job, config)
        if mark := affinity.template_bans_digest(job):
            labels[affinity.TEMPLATE_BANS_LABEL] = mark
    metadata = owned_metadata(job, name or replica.name, labels)
    metadata |= {key: users_metadata[key] for key in ("annotations", "finalizers") if key in users_metadata}
    spec: Manifest = role.pod_spec | {"restartPolicy": pod_restart_policy(job, role)}
    pod: Manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    (kubedl if job.kubedl else kubeflow).complete(job, replica, config, pod)
    if role.name in job.roles:
        main_name = role.main_container["name"]
        spec["containers"] = [
            _as_trainer(job, each, spec) if each["name"] == main_name else each for each in spec["containers"]
        ]
    if "initContainers" in spec and not config.local:
        users = {each["name"] for each in role.pod_spec.get("initContainers", ())} - {*SYNC_CONTAINERS}
        users.add(WARMUP_NAME)  # It is a copy of the trainer.
        spec["initContainers"] = [
            each if each["name"] in users else as_helper(each, role, config)
            for each in spec["initContainers"]
        ]
    code_sync.pin_commit(job, spec)
    if config.gang_scheduler:
        gang.add_to_pod_group(job, config, role, pod)
    if has_agent and not config.local:
        pod["spec"] = supervised_spec(job, role, config, spec)
    affinity.add_bans(pod, bans, is_required=has_agent)
    return pod


def _as_trainer(job: Job, container: Manifest, spec: Manifest) -> Manifest:
    return _with_identity(job, with_secret_names(container, spec) if job.supervised else container)


def _with_identity(job: Job, container: Manifest) -> Manifest:
    """Add the variables that tell a script which job it runs in, and so whose checkpoints are its own."""
    variables = {JOB_VARIABLE: f"{job.namespace}/{job.name}", JOB_UID_VARIABLE: job.metadata.uid}
    if job.elastic and job.elastic.min_replicas < job.elastic.max_replicas:
        variables[ELASTIC_VARIABLE] = "1"
    added = ({"name": name, "value": literal(value)} for name, value in variables.items())
    return container | {"env": [*container.get("env", ()), *added]}


def render_service(job: Job, replica: Replica, generation: str = "") -> Manifest:
    """`generation` is that of the Master that a KubeDL job's service is for. By default, the job's."""
    labels = selector = DIALECTS[job.api_version].replica_labels(job.name, replica)
    ports = {}
    # A service needs every port named and none twice. The training port comes last, so its name stays.
    for port in main_ports(replica.role):
        number, protocol = port["containerPort"], port.get("protocol", "TCP")
        name = port.get("name") or f"{protocol.lower()}-{number}"
        ports[number, protocol] = {"name": name, "port": number, "protocol": protocol}
    spec: Manifest = {"clusterIP": "None"}
    if job.kubedl and job.kubedl.elastic:
        labels = labels | {GENERATION_LABEL: generation or str(job.metadata.generation)}
        # That keeps new Workers from an old Master. Agents do so without a gap in the DNS.
        selector = selector if job.supervised else labels
    if job.kubedl and job.kubedl.host_network:
        # By name, the port follows the Master from pod to pod.
        spec = {}
        ports = {
            key: port | {"targetPort": PORT_NAME} if port["name"] == PORT_NAME else port
            for key, port in ports.items()
        }
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owned_metadata(job, replica.name, labels),
        "spec": spec | {"selector": selector, "ports": list(ports.values())},
    }
