"""The PyTorchJob that backs a TrainJob: it holds our status and a snapshot of the runtime, and never runs.

It has the TrainJob's name, so no other job can have pods of the same names.
"""

from contextlib import suppress

import msgspec

from torchrelay.dialects import kubeflow, trainer
from torchrelay.dialects.trainer.runtimes import with_runtime
from torchrelay.model.job import MAIN_CONTAINER, WORKER
from torchrelay.model.meta import Manifest, controller_reference
from torchrelay.model.status import FAILED, SUCCEEDED

LABEL = "torchrelay/trainjob"
_SNAPSHOT = "torchrelay/runtime"
_STATES = {"Complete": SUCCEEDED, FAILED: FAILED}


def render(job: Manifest, runtime: Manifest | None) -> Manifest:
    """Return the PyTorchJob for a stored TrainJob. Its spec is the least that its CRD accepts."""
    name, namespace, uid = (job["metadata"][key] for key in ("name", "namespace", "uid"))
    snapshot = {_SNAPSHOT: msgspec.json.encode(runtime.get("spec", {})).decode()} if runtime else {}
    pod = {"containers": [{"name": MAIN_CONTAINER, "image": "none"}]}
    return {
        "apiVersion": kubeflow.API_VERSION,
        "kind": kubeflow.KIND,
        "metadata": {
            "name": name,
            "namespace": namespace,
            "labels": {LABEL: name},
            "annotations": snapshot,
            "ownerReferences": [controller_reference(trainer.API_VERSION, trainer.KIND, name, uid)],
        },
        "spec": {
            "runPolicy": {"suspend": True},
            "pytorchReplicaSpecs": {WORKER: {"template": {"spec": pod}}},
        },
    }


def owner_uid(manifest: Manifest) -> str:
    """Return the UID of the TrainJob that a PyTorchJob backs, or "" if it is a job of its own."""
    for owner in manifest.get("metadata", {}).get("ownerReferences", ()):
        if (owner.get("apiVersion"), owner.get("kind")) == (trainer.API_VERSION, trainer.KIND):
            return str(owner.get("uid", ""))
    return ""


def joined(job: Manifest, backing: Manifest | None) -> Manifest:
    """Return a stored TrainJob as it is read: with its runtime in `spec.runtime`, and with our status.

    With no PyTorchJob of its own it has no runtime, and its status tells only whether it has ended.
    """
    if not (backing and owner_uid(backing) == job["metadata"]["uid"]):
        ended = [
            {key: each[key] for key in ("status", "reason", "message", "lastTransitionTime") if key in each}
            | {"type": _STATES[each["type"]]}
            for each in job.get("status", {}).get("conditions", ())
            if each.get("type") in _STATES and each.get("status") == "True"
        ]
        return with_runtime(job, None) | {"status": {"conditions": ended}}
    runtime = None
    with suppress(msgspec.DecodeError):
        runtime = msgspec.json.decode(backing["metadata"].get("annotations", {}).get(_SNAPSHOT, ""))
    return with_runtime(job, runtime) | {"status": backing.get("status", {})}
