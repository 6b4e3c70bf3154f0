"""Builders of manifests."""

from tests.lab import BASE_IMAGE


def role(command=("true",), replicas=None, policy=None, *, pod=None, metadata=None, **container):
    main = {
        "name": "pytorch",
        "image": BASE_IMAGE,
        **({"command": list(command)} if command else {}),
        **container,
    }
    fields = {"template": {"spec": {"containers": [main], **(pod or {})}}}
    if metadata:
        fields["template"]["metadata"] = metadata
    optional = {"replicas": replicas, "restartPolicy": policy}
    return fields | {key: value for key, value in optional.items() if value is not None}


def job(name="train", *, master=None, worker=None, annotations=None, **spec):
    roles = {key: value for key, value in (("Master", master), ("Worker", worker)) if value}
    return {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "metadata": {"name": name, **({"annotations": annotations} if annotations else {})},
        "spec": {"pytorchReplicaSpecs": roles, **spec},
    }


def env_of(container):
    return {each["name"]: each.get("value") for each in container.get("env", ())}
