"""Kubeflow's hooks, what its operator adds to a pod, and TensorBoard as Arena deploys it."""

import re
from collections.abc import Collection
from typing import Any

from torchrelay.dialects import kubeflow
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.dialects.kubeflow.environment import Endpoint, rank_environment, service_address
from torchrelay.jobspec.arena import SYNC_CONTAINER, release_labels
from torchrelay.model.job import MAIN_CONTAINER, MASTER, TENSORBOARD_IMAGE_ANNOTATION, WORKER, Job, Replica
from torchrelay.model.meta import Manifest
from torchrelay.model.pod import FIRST_SIGNAL_CODE
from torchrelay.plan import supervised
from torchrelay.plan.actions import label_pod
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.completion import LostPod
from torchrelay.plan.hooks import HOOKS, Hooks, Renderer
from torchrelay.plan.render.common import (
    LOOPBACK,
    TENSORBOARD_PORT,
    add_init_containers,
    as_helper,
    copy_fields,
    helper_resources,
    main_ports,
    owned_object,
    tensorboard_container,
    waiter_container,
    with_istio_setting,
    with_tmp_volume,
)
from torchrelay.plan.render.supervised import (
    AGENT_DIR,
    agent_command,
    agent_volume,
    log_location,
    mirrors_logs,
)
from torchrelay.plan.supervised.group import Group
from torchrelay.plan.types import InitContainerConfig, PlannerConfig, WatchResult
from torchrelay.protocol.launch import LOG_RECEIVER_PORT

_WAITER_SCRIPT = """\
for try in $(seq {tries}); do
  nslookup {host} && exit 0
  echo "waiting for {host}"
  sleep 2
done
exit 1
"""
TENSORBOARD_IMAGE = "docker.io/tensorflow/tensorflow:2.19.0"
_TENSORBOARD_INHERITS = ("priorityClassName", "tolerations", "imagePullSecrets", "securityContext")


class KubeflowRenderer(Renderer):
    sync_container = SYNC_CONTAINER
    can_mirror_logs = True

    def complete_pod(self, job: Job, replica: Replica, config: PlannerConfig, pod: Manifest) -> None:
        spec = pod["spec"]
        spec["containers"] = [_container(job, replica, config, each) for each in spec["containers"]]
        if replica.role.name == WORKER and MASTER in job.roles and not (config.local or job.supervised):
            waiters = _master_waiters(job.chief.name, config.waiter)
            add_init_containers(spec, [as_helper(each, replica.role, config) for each in waiters])

    def tensorboard(self, job: Job, config: PlannerConfig) -> Manifest:
        """Return TensorBoard's Deployment.

        Unless it is sent the logs, it runs beside the chief, to share a volume.
        """
        trainer = job.chief.role
        logdir, mounts = log_location(job)
        image = job.annotations.get(TENSORBOARD_IMAGE_ANNOTATION) or TENSORBOARD_IMAGE
        container = tensorboard_container(trainer, image, logdir, is_exposed=config.tensorboard_node_ports)
        container["imagePullPolicy"] = trainer.main_container.get("imagePullPolicy", "IfNotPresent")
        container["ports"] = [{"containerPort": TENSORBOARD_PORT, "protocol": "TCP"}]
        container["volumeMounts"] = mounts
        beside_chief = {
            "labelSelector": {"matchLabels": KUBEFLOW.replica_labels(job.name, job.chief)},
            "topologyKey": "kubernetes.io/hostname",
        }
        mounted = {each["name"] for each in mounts}
        pod = {
            "containers": [as_helper(container, trainer, config)],
            "volumes": [each for each in trainer.pod_spec.get("volumes", ()) if each["name"] in mounted],
            **copy_fields(trainer.pod_spec, _TENSORBOARD_INHERITS),
        }
        if mirrors_logs(job):
            receiver = copy_fields(container, ("image", "imagePullPolicy")) | {
                "name": "log-receiver",
                "command": [*agent_command(None), "receive-logs", literal(logdir)],
                "resources": helper_resources(trainer, "32Mi", "256Mi"),
                "volumeMounts": [*mounts, {"name": agent_volume(job)["name"], "mountPath": AGENT_DIR}],
            }
            pod["containers"].append(as_helper(receiver, trainer, config))
            pod["volumes"].append(agent_volume(job))
        else:
            pod["affinity"] = {
                "podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [beside_chief]}
            }
        metadata = with_istio_setting({"labels": _tensorboard_labels(job)}, trainer)
        spec = {
            "replicas": 1,
            "selector": {"matchLabels": _tensorboard_labels(job)},
            "template": {"metadata": metadata, "spec": with_tmp_volume(pod)},
        }
        return _tensorboard_object(job, "apps/v1", "Deployment", spec)

    def tensorboard_service(self, job: Job, config: PlannerConfig) -> Manifest:
        numbers = {"tensorboard": TENSORBOARD_PORT}
        if mirrors_logs(job):
            numbers["log-receiver"] = LOG_RECEIVER_PORT
        ports = [
            {"name": name, "port": port, "targetPort": port, "protocol": "TCP"}
            for name, port in numbers.items()
        ]
        kind = "NodePort" if config.tensorboard_node_ports else "ClusterIP"
        spec = {"type": kind, "selector": _tensorboard_labels(job), "ports": ports}
        return _tensorboard_object(job, "v1", "Service", spec)


class KubeflowHooks(Hooks):
    renderer = KubeflowRenderer()

    def service_names(self, builder: PlanBuilder) -> Collection[str]:
        """Return every replica of a plain job. Supervised ranks find each other by IP address."""
        return () if builder.job.supervised else builder.replicas

    def watch(self, group: Group) -> WatchResult:
        return supervised.watch(group)

    def adopt_pods(self, builder: PlanBuilder) -> None:
        """Give the older Kubeflow operator's pods the newer labels, by which our Services select them."""
        for replica, pod in builder.members:
            labels = pod.metadata.labels
            is_older = kubeflow.OPERATOR_LABEL not in labels and labels.get("group-name") == kubeflow.GROUP
            if is_older and not builder.is_deleted(pod):
                builder.actions.append(label_pod(pod, builder.dialect.pod_labels(builder.job.name, replica)))

    def has_succeeded(self, builder: PlanBuilder) -> bool:
        job, counts = builder.job, builder.status.replica_statuses
        if MASTER in job.roles:
            return counts[MASTER].succeeded > 0
        return counts[WORKER].succeeded >= (1 if job.elastic else job.size)

    def is_replaceable(self, lost: LostPod) -> bool:
        policy = lost.replica.role.restart_policy
        if policy == "ExitCode":  # A pod with no exit code never got to run.
            return lost.exit_code is None or lost.exit_code >= FIRST_SIGNAL_CODE
        return policy != "Never"


HOOKS[kubeflow.API_VERSION] = KubeflowHooks()


def _addresses(job: Job, config: PlannerConfig) -> tuple[Endpoint, Endpoint]:
    """Return the addresses of rank 0's store and of an elastic job's rendezvous."""
    if config.loopback_ports:
        store_port, rendezvous_port = config.loopback_ports
        return Endpoint(LOOPBACK, store_port), Endpoint(LOOPBACK, rendezvous_port)
    chief_role = job.chief.role
    return service_address(job, chief_role), service_address(job, job.roles.get(WORKER, chief_role))


def _container(job: Job, replica: Replica, config: PlannerConfig, container: Manifest) -> Manifest:
    if container["name"] == MAIN_CONTAINER:
        container = container | {"ports": main_ports(replica.role)}
    if job.supervised:
        return container  # The agent gives each rank its own environment.
    own = container.get("env", [])
    master, rendezvous = _addresses(job, config)
    ours = rank_environment(
        job, replica, master=master, rendezvous=rendezvous, users_variables={each["name"] for each in own}
    )
    return container | {"env": own + [{"name": name, "value": value} for name, value in ours.items()]}


def _master_waiters(host: str, waiter: InitContainerConfig) -> list[Manifest]:
    if waiter.template is None:
        script = _WAITER_SCRIPT.format(host=host, tries=waiter.max_tries)
        return [waiter_container(kubeflow.WAITER_NAME, waiter.image, script)]
    variables = {"MasterAddr": host, "InitContainerImage": waiter.image, "MaxTries": str(waiter.max_tries)}
    return [_fill_template(container, variables) for container in waiter.template]


def _fill_template(part: Any, variables: dict[str, str]) -> Any:
    """Return a part of a template with each `{{.Name}}` replaced by its variable."""
    if isinstance(part, str):
        return re.sub(r"\{\{\.(\w+)}}", lambda found: variables.get(found[1], found[0]), part)
    if isinstance(part, dict):
        return {key: _fill_template(value, variables) for key, value in part.items()}
    return [_fill_template(item, variables) for item in part] if isinstance(part, list) else part


def _tensorboard_labels(job: Job) -> dict[str, str]:
    labels = release_labels(job.name)
    return {key: labels[key] for key in ("app", "chart", "release")} | {"role": "tensorboard"}


def _tensorboard_object(job: Job, api_version: str, kind: str, spec: Manifest) -> Manifest:
    """Return TensorBoard's Deployment or Service, with the labels by which Arena finds it."""
    labels = release_labels(job.name) | {"role": "tensorboard"} | KUBEFLOW.job_labels(job.name)
    return owned_object(job, api_version, kind, job.tensorboard_name, spec, labels)
