"""Builders of manifests."""

from tests.lab import BASE_IMAGE, SPARE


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


def on_spare(node, *, only=True):
    """The fields that put a pod on a spare node. Without `only`, it goes elsewhere when that node is lost."""
    tolerations = [{"key": SPARE, "value": node, "effect": "NoSchedule"}]
    if only:
        return {"tolerations": tolerations, "nodeSelector": {SPARE: node}}
    wish = {
        "weight": 100,
        "preference": {"matchExpressions": [{"key": SPARE, "operator": "In", "values": [node]}]},
    }
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
    return {"tolerations": tolerations, "affinity": affinity}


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
