"""TensorBoard's Deployment and Service, with the labels by which Arena finds them.

TensorBoard has no login, so unless the administrator exposes it, it listens on loopback, for a port-forward.
"""

from torchrelay.dialects.expansion import literal
from torchrelay.dialects.kubeflow import JOB_LABEL, OPERATOR_LABEL, OPERATOR_NAME
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.jobspec.arena import release_labels
from torchrelay.model.job import TENSORBOARD_IMAGE_ANNOTATION, Job
from torchrelay.model.meta import Manifest
from torchrelay.plan.hooks import hooks_for
from torchrelay.plan.render.common import (
    LOOPBACK,
    as_helper,
    helper_resources,
    owned_metadata,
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
from torchrelay.plan.types import CLUSTER, PlannerConfig
from torchrelay.protocol.launch import LOG_RECEIVER_PORT

PORT = 6006
MEMORY = ("256Mi", "4Gi")
"""The request and the limit."""
DEFAULT_IMAGE = "docker.io/tensorflow/tensorflow:2.19.0"
_INHERITED = ("priorityClassName", "tolerations", "imagePullSecrets", "securityContext")


def render_tensorboard(job: Job, config: PlannerConfig = CLUSTER) -> Manifest:
    return hooks_for(job).renderer.tensorboard(job, config)


def render_tensorboard_service(job: Job, config: PlannerConfig = CLUSTER) -> Manifest:
    return hooks_for(job).renderer.tensorboard_service(job, config)


def render_deployment(job: Job, config: PlannerConfig) -> Manifest:
    """Return TensorBoard's Deployment.

    Unless it is sent the logs, it runs beside the chief, to share a volume.
    """
    trainer = job.chief.role
    logdir, mounts = log_location(job)
    host = "0.0.0.0" if config.tensorboard_node_ports else LOOPBACK
    container = {
        "name": "tensorboard",
        "image": job.annotations.get(TENSORBOARD_IMAGE_ANNOTATION) or DEFAULT_IMAGE,
        "imagePullPolicy": trainer.main_container.get("imagePullPolicy", "IfNotPresent"),
        "command": ["tensorboard", "--logdir", literal(logdir), "--host", host],
        "ports": [{"containerPort": PORT, "protocol": "TCP"}],
        "resources": helper_resources(trainer, *MEMORY),
        "volumeMounts": mounts,
    }
    beside_chief = {
        "labelSelector": {"matchLabels": KUBEFLOW.replica_labels(job.name, job.chief)},
        "topologyKey": "kubernetes.io/hostname",
    }
    mounted = {each["name"] for each in mounts}
    pod = {
        "containers": [as_helper(container, trainer, config)],
        "volumes": [each for each in trainer.pod_spec.get("volumes", ()) if each["name"] in mounted],
        **{key: trainer.pod_spec[key] for key in _INHERITED if key in trainer.pod_spec},
    }
    if mirrors_logs(job):
        receiver = {key: container[key] for key in ("image", "imagePullPolicy")} | {
            "name": "log-receiver",
            "command": [*agent_command(None), "receive-logs", literal(logdir)],
            "resources": helper_resources(trainer, "32Mi", "256Mi"),
            "volumeMounts": [*mounts, {"name": agent_volume(job)["name"], "mountPath": AGENT_DIR}],
        }
        pod["containers"].append(as_helper(receiver, trainer, config))
        pod["volumes"].append(agent_volume(job))
    else:
        pod["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [beside_chief]}}
    metadata = with_istio_setting({"labels": _pod_labels(job)}, trainer)
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": _metadata(job),
        "spec": {
            "replicas": 1,
            "selector": {"matchLabels": _pod_labels(job)},
            "template": {"metadata": metadata, "spec": with_tmp_volume(pod)},
        },
    }


def render_deployment_service(job: Job, config: PlannerConfig) -> Manifest:
    numbers = {"tensorboard": PORT} | ({"log-receiver": LOG_RECEIVER_PORT} if mirrors_logs(job) else {})
    ports = [
        {"name": name, "port": port, "targetPort": port, "protocol": "TCP"} for name, port in numbers.items()
    ]
    kind = "NodePort" if config.tensorboard_node_ports else "ClusterIP"
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _metadata(job),
        "spec": {"type": kind, "selector": _pod_labels(job), "ports": ports},
    }


def _pod_labels(job: Job) -> dict[str, str]:
    labels = release_labels(job.name)
    return {key: labels[key] for key in ("app", "chart", "release")} | {"role": "tensorboard"}


def _metadata(job: Job) -> Manifest:
    labels = release_labels(job.name) | {
        "role": "tensorboard",
        OPERATOR_LABEL: OPERATOR_NAME,
        JOB_LABEL: job.name,
    }
    return owned_metadata(job, job.tensorboard_name, labels)
