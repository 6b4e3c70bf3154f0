"""KubeDL's TensorBoard: a Pod like the Master's, a headless Service, and optionally an Ingress."""

import posixpath
from datetime import timedelta

from torchrelay.dialects import kubedl
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.kubedl.dialect import KUBEDL
from torchrelay.model.job import TENSORBOARD_IMAGE_ANNOTATION, Job
from torchrelay.model.meta import Manifest
from torchrelay.plan.builder import PlanBuilder
from torchrelay.plan.render.common import (
    LOOPBACK,
    as_helper,
    helper_resources,
    owned_metadata,
    owned_object,
    with_istio_setting,
    with_tmp_volume,
)
from torchrelay.plan.render.tensorboard import MEMORY, PORT
from torchrelay.plan.types import PlannerConfig

_INHERITED_POD_FIELDS = (
    "volumes",
    "imagePullSecrets",
    "serviceAccountName",
    "securityContext",
    "tolerations",
    "nodeSelector",
)
_INHERITED_CONTAINER_FIELDS = ("env", "envFrom", "volumeMounts", "workingDir", "imagePullPolicy")


def render_pod(job: Job, config: PlannerConfig) -> Manifest:
    """Return TensorBoard's Pod. It has the Master's volumes and environment, but none of its devices."""
    role, board = job.chief.role, job.kubedl and job.kubedl.tensorboard
    main = role.main_container
    host = "0.0.0.0" if config.tensorboard_ingresses and board and board.ingress_spec else LOOPBACK
    command = ["tensorboard", "--logdir", literal(job.logdir or ""), "--host", host, "--port", str(PORT)]
    if board and board.ingress_spec:
        command += ["--path_prefix", literal(_path(job, board.ingress_spec.path_prefix))]
    container = {key: main[key] for key in _INHERITED_CONTAINER_FIELDS if key in main} | {
        "name": "tensorboard",
        "image": (board and board.image)
        or job.annotations.get(TENSORBOARD_IMAGE_ANNOTATION)
        or main["image"],
        "command": command,
        "ports": [{"name": "tensorboard", "containerPort": PORT}],
        "resources": helper_resources(role, *MEMORY),
    }
    spec = {key: role.pod_spec[key] for key in _INHERITED_POD_FIELDS if key in role.pod_spec} | {
        "containers": [as_helper(container, role, config)]
    }
    metadata = with_istio_setting(_metadata(job), role)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": with_tmp_volume(spec)}


def render_service(job: Job) -> Manifest:
    metadata = _metadata(job)
    spec = {
        "clusterIP": "None",
        "selector": metadata["labels"],
        "ports": [{"name": "tensorboard", "port": PORT}],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def render_ingress(job: Job) -> Manifest | None:
    board = job.kubedl.tensorboard if job.kubedl else None
    wanted = board.ingress_spec if board else None
    if wanted is None:
        return None
    backend = {"service": {"name": job.tensorboard_name, "port": {"number": PORT}}}
    route = {"path": _path(job, wanted.path_prefix), "pathType": "Prefix", "backend": backend}
    rule = ({"host": wanted.host} if wanted.host else {}) | {"http": {"paths": [route]}}
    ingress = owned_object(job, "networking.k8s.io/v1", "Ingress", job.tensorboard_name, {"rules": [rule]})
    ingress["metadata"]["annotations"] = wanted.annotations
    return ingress


def _path(job: Job, prefix: str) -> str:
    return posixpath.join("/", prefix.strip("/"), job.namespace, job.name)


def _metadata(job: Job) -> Manifest:
    labels = KUBEDL.role_labels(job.name, "tensorboard") | {kubedl.INDEX_LABEL: "0"}
    return owned_metadata(job, job.tensorboard_name, labels)


def expire(builder: PlanBuilder) -> bool:
    """Remove the annotation that asks for TensorBoard once its TTL has run out. Return whether it has."""
    board, finished_at = builder.job.kubedl and builder.job.kubedl.tensorboard, builder.status.finished_at
    if not (board and finished_at):
        return False
    expiry = finished_at + timedelta(seconds=board.ttl_seconds_after_job_finished)
    builder.requeue_at(expiry)
    if builder.has_passed(expiry):
        builder.annotate({kubedl.ANNOTATION_TENSORBOARD: None})
    return builder.has_passed(expiry)
