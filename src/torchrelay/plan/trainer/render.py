"""What a TrainJob's pods have of JobSet's: names, variables, a headless Service and shared claims."""

from dataclasses import replace

from torchrelay.dialects import trainer
from torchrelay.dialects.expansion import expand_only
from torchrelay.dialects.kubeflow import PORT_NAME
from torchrelay.dialects.trainer.dialect import TRAINER
from torchrelay.dialects.trainer.merging import strategic_merge
from torchrelay.model.job import WORKER, Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.model.trainer import TrainerFeatures
from torchrelay.plan.kubeflow import KubeflowRenderer
from torchrelay.plan.render.common import LOOPBACK, owned_object
from torchrelay.plan.types import PlannerConfig
from torchrelay.protocol.launch import TORCHRUN_VARIABLES, AgentSettings, placeholder


def features_of(job: Job) -> TrainerFeatures:
    assert job.trainer
    return job.trainer


class TrainerRenderer(KubeflowRenderer):
    def complete_pod(self, job: Job, replica: Replica, config: PlannerConfig, pod: Manifest) -> None:
        features, metadata, spec = features_of(job), pod["metadata"], pod["spec"]
        index = str(replica.number)
        metadata["annotations"] = metadata.get("annotations", {}) | {trainer.COMPLETION_INDEX: index}
        if replica.role.name == WORKER and replica.number >= features.num_nodes:
            del metadata["labels"][trainer.JOBSET_LABEL]  # The SDK reads a pod too many as Created.
        if features.subdomain:
            spec["hostname"] = trainer.host_name(job.name, replica.role.key, replica.number)
            spec["subdomain"] = features.subdomain

        def complete(container: Manifest) -> Manifest:
            variables = {"JOB_COMPLETION_INDEX": index}
            if container["name"] in features.jobs[replica.role.key].rank_containers:
                variables |= _rank_variables(job, replica, config)
            added = [{"name": name, "value": value} for name, value in variables.items()]
            container = container | {"env": strategic_merge(container.get("env"), added, "env")}
            is_trainer = replica.role.name == WORKER and container["name"] == trainer.NODE
            if is_trainer and job.supervised:
                container = _with_placeholders(container)
            return _with_port(container) if is_trainer else container

        for kind in spec.keys() & {"containers", "initContainers"}:
            spec[kind] = [complete(each) for each in spec[kind]]

    def complete_agent_settings(self, job: Job, settings: AgentSettings) -> AgentSettings:
        return replace(settings, needs_launcher=True)


def _rank_variables(job: Job, replica: Replica, config: PlannerConfig) -> dict[str, str]:
    """Return what torchrun reads. In a supervised job, each attempt brings its own size and address."""
    host = f"{trainer.host_name(job.name, job.roles[WORKER].key, 0)}.{features_of(job).subdomain or job.name}"
    host, port = (LOOPBACK, config.loopback_ports[0]) if config.loopback_ports else (host, trainer.PORT)
    values = (job.training_size, job.nproc_per_node, replica.number, host, port)
    return dict(zip(trainer.RANK_VARIABLES, map(str, values), strict=True))


def _with_placeholders(container: Manifest) -> Manifest:
    """Leave `$(PET_NNODES)` and its like for the agent to fill in at each attempt. A kubelet does it once."""
    placeholders = {name: placeholder(name) for name in TORCHRUN_VARIABLES}
    return container | {
        key: [expand_only(word, placeholders) for word in container[key]]
        for key in container.keys() & {"command", "args"}
    }


def _with_port(container: Manifest) -> Manifest:
    """Declare torchrun's port, under the name by which a NetworkPolicy keeps it closed."""
    ports = container.get("ports", [])
    if any(each["containerPort"] == trainer.PORT or each.get("name") == PORT_NAME for each in ports):
        return container
    return container | {"ports": [*ports, {"name": PORT_NAME, "containerPort": trainer.PORT}]}


def headless_service(job: Job) -> Manifest:
    features = features_of(job)
    spec = {
        "clusterIP": "None",
        "selector": TRAINER.job_labels(job.name),
        "publishNotReadyAddresses": features.publishes_unready,
    }
    return owned_object(job, "v1", "Service", features.subdomain, spec)


def claim(job: Job, template_name: str) -> Manifest:
    """Return a PersistentVolumeClaim. One that is to be retained has no owner."""
    template = features_of(job).claims[template_name]
    labels = template["metadata"].get("labels", {}) | {trainer.JOBSET_LABEL: job.name}
    name = trainer.claim_name(job.name, template_name)
    manifest = owned_object(job, "v1", "PersistentVolumeClaim", name, template["spec"], labels)
    manifest["metadata"]["annotations"] = template["metadata"].get("annotations", {})
    if template_name in features_of(job).retained_claims:
        del manifest["metadata"]["ownerReferences"]
    return manifest
