"""TensorBoard's Deployment and Service, with the labels by which Arena finds them.

TensorBoard has no login, so unless the administrator exposes it, it listens on loopback, for a port-forward.
"""

from torchrelay.dialects.arena.marks import release_labels
from torchrelay.dialects.kubeflow.names import JOB_LABEL, OPERATOR_LABEL, OPERATOR_NAME, replica_labels
from torchrelay.dialects.text import literal
from torchrelay.model.job import TENSORBOARD_IMAGE_ANNOTATION, Job, is_within, resolve_logdir
from torchrelay.model.meta import Manifest
from torchrelay.plan.objects import kubedl_tensorboard
from torchrelay.plan.objects.kubedl_tensorboard import PORT
from torchrelay.plan.objects.owned import LOOPBACK, owned_metadata
from torchrelay.plan.types import CLUSTER, Site

DEFAULT_IMAGE = "docker.io/tensorflow/tensorflow:2.19.0"
_INHERITED = ("priorityClassName", "tolerations", "imagePullSecrets")


def render_tensorboard(job: Job, site: Site = CLUSTER) -> Manifest:
    """It runs on the chief's node, where a host folder or a ReadWriteOnce claim can be shared."""
    if job.kubedl:
        return kubedl_tensorboard.render_pod(job, site)
    trainer = job.chief.role
    logdir = resolve_logdir(job.logdir or "", trainer.main_container.get("workingDir", "/"))
    mounts = [
        each
        for each in trainer.main_container.get("volumeMounts", ())
        if is_within(logdir, each["mountPath"])
    ]
    mounts = sorted(mounts, key=lambda each: len(each["mountPath"]))[-1:]
    host = "0.0.0.0" if site.tensorboard_node_ports else LOOPBACK
    container = {
        "name": "tensorboard",
        "image": job.annotations.get(TENSORBOARD_IMAGE_ANNOTATION) or DEFAULT_IMAGE,
        "imagePullPolicy": trainer.main_container.get("imagePullPolicy", "IfNotPresent"),
        "command": ["tensorboard", "--logdir", literal(logdir), "--host", host],
        "ports": [{"containerPort": PORT, "protocol": "TCP"}],
        "volumeMounts": mounts,
    }
    beside_chief = {
        "labelSelector": {"matchLabels": replica_labels(job.name, job.chief)},
        "topologyKey": "kubernetes.io/hostname",
    }
    mounted = {each["name"] for each in mounts}
    pod = {
        "containers": [container],
        "volumes": [each for each in trainer.pod_spec.get("volumes", ()) if each["name"] in mounted],
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [beside_chief]}},
        **{key: trainer.pod_spec[key] for key in _INHERITED if key in trainer.pod_spec},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": _metadata(job),
        "spec": {
            "replicas": 1,
            "selector": {"matchLabels": _pod_labels(job)},
            "template": {"metadata": {"labels": _pod_labels(job)}, "spec": pod},
        },
    }


def render_tensorboard_service(job: Job, site: Site = CLUSTER) -> Manifest:
    if job.kubedl:
        return kubedl_tensorboard.render_service(job)
    port = {"name": "tensorboard", "port": PORT, "targetPort": PORT, "protocol": "TCP"}
    kind = "NodePort" if site.tensorboard_node_ports else "ClusterIP"
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _metadata(job),
        "spec": {"type": kind, "selector": _pod_labels(job), "ports": [port]},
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
