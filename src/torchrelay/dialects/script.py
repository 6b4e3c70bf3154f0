"""The job that `run` makes of a script: Workers only, and supervised."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath

from torchrelay.dialects import kubeflow
from torchrelay.dialects.text import literal
from torchrelay.model.job import GPU, MAIN_CONTAINER, SUPERVISE_ANNOTATION, WORKER
from torchrelay.model.meta import Manifest
from torchrelay.model.names import as_job_name

NO_IMAGE = "none"
"""Stands where the schema wants an image, in a job that is only meant for this machine."""


def script_manifest(
    script: str,
    arguments: Sequence[str],
    *,
    name: str | None,
    workers: int,
    nproc_per_node: str | None,
    gpus: int,
    env: Mapping[str, str],
) -> Manifest:
    command = ["python", f"./{script}" if script.startswith("-") else script, *arguments]
    naming = {"generateName": f"{as_job_name(PurePath(script).stem)}-"} if name is None else {"name": name}
    container = {
        "name": MAIN_CONTAINER,
        "image": NO_IMAGE,
        "command": [literal(word) for word in command],
        "env": [{"name": key, "value": literal(value)} for key, value in env.items()] or None,
        "resources": {"limits": {GPU: gpus}} if gpus else None,
    }
    role = {"replicas": workers, "restartPolicy": "Never", "template": {"spec": {"containers": [container]}}}
    return kubeflow.normalise(
        {
            "apiVersion": kubeflow.API_VERSION,
            "kind": kubeflow.KIND,
            "metadata": {**naming, "annotations": {SUPERVISE_ANNOTATION: "true"}},
            "spec": {"nprocPerNode": nproc_per_node, "pytorchReplicaSpecs": {WORKER: role}},
        }
    )
