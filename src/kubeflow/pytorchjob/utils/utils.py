"""The SDK's public helpers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kubeflow.pytorchjob import constants
from kubeflow.pytorchjob.models.base import to_wire

__all__ = [
    "get_current_k8s_namespace",
    "get_default_target_namespace",
    "get_labels",
    "is_running_in_k8s",
    "set_pytorchjob_namespace",
    "to_selector",
]

_SECRETS = Path("/var/run/secrets/kubernetes.io")


def is_running_in_k8s() -> bool:
    return _SECRETS.is_dir()


def get_current_k8s_namespace() -> str:
    return (_SECRETS / "serviceaccount/namespace").read_text().strip()


def get_default_target_namespace() -> str:
    """Return the pod's own namespace inside a cluster, or else `default`. The kubeconfig is ignored."""
    return get_current_k8s_namespace() if is_running_in_k8s() else "default"


def set_pytorchjob_namespace(pytorchjob: Any) -> str:
    """Return the namespace that a job, model or dict, would go to. Despite the name, it changes nothing."""
    metadata = to_wire(pytorchjob).get("metadata") or {}
    return metadata.get("namespace") or get_default_target_namespace()


def get_labels(
    name: str, master: bool = False, replica_type: str | None = None, replica_index: int | str | None = None
) -> dict[str, str]:
    labels = {
        constants.PYTORCHJOB_GROUP_LABEL: constants.PYTORCHJOB_GROUP,
        constants.PYTORCHJOB_CONTROLLER_LABEL: "pytorch-operator",
        constants.PYTORCHJOB_NAME_LABEL: name,
    }
    if master:
        labels[constants.PYTORCHJOB_ROLE_LABEL] = "master"
    if replica_type:
        labels[constants.PYTORCHJOB_TYPE_LABEL] = replica_type.lower()
    if replica_index not in (None, ""):
        labels[constants.PYTORCHJOB_INDEX_LABEL] = str(replica_index)
    return labels


def to_selector(labels: Mapping[str, object]) -> str:
    return ",".join(f"{key}={value}" for key, value in labels.items())
