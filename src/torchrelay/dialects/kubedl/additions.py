"""The containers and volumes that the git-sync annotation and `modelVersion` add to every pod template.

They are added when a job is read, and never stored.
"""

import posixpath
import re
from collections.abc import Mapping

from torchrelay.dialects.expansion import literal
from torchrelay.dialects.kubedl import ANNOTATION_GIT_SYNC
from torchrelay.dialects.kubedl.annotations import read_json
from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Manifest, Record
from torchrelay.model.schema import checked

SYNC_CONTAINER = "git-sync-code"
SYNC_VOLUME = "git-sync"
SYNC_IMAGE = "kubedl/git-sync:v1"
MODEL_VOLUME = "modelvolume"
MODEL_VARIABLE = "KUBEDL_MODEL_PATH"

_SYNC_FIELD = f"metadata.annotations.{ANNOTATION_GIT_SYNC}"
_DEFAULT_MODEL_PATH = "/kubedl-model"


class _GitSync(Record, frozen=True):
    source: str
    image: str = ""
    envs: list[Manifest] | None = None
    root_path: str = ""
    dest_path: str = ""
    branch: str = ""
    revision: str = ""
    depth: str | int = ""
    max_failures: int = 0
    ssh: bool = False
    ssh_file: str = ""
    user: str = ""
    password: str = ""


def with_code_sync(spec: Manifest, annotations: Mapping[str, str]) -> Manifest:
    """Return the pod spec with the git-sync init container, if the annotation asks for one."""
    sync = read_json(annotations, ANNOTATION_GIT_SYNC, _GitSync)
    # KubeDL's own controller may have stored its container in the template.
    if sync is None or any(each["name"] == SYNC_CONTAINER for each in spec.get("initContainers", ())):
        return spec
    root = sync.root_path or "/code"
    directory = sync.dest_path or re.split("[/:]", sync.source.rstrip("/"))[-1].removesuffix(".git")
    if not sync.source.strip():
        raise InvalidJob(f"{_SYNC_FIELD}.source", "is empty; give the repository's address")
    if directory in ("", ".") or directory.startswith("/") or ".." in directory.split("/"):
        raise InvalidJob(
            f"{_SYNC_FIELD}.destPath", "must be a directory below the working directory; give its name"
        )
    variables = {
        "GIT_SYNC_REPO": sync.source,
        "GIT_SYNC_ONE_TIME": "true",
        "GIT_SYNC_ROOT": root,
        "GIT_SYNC_DEST": directory,
        "GIT_SYNC_BRANCH": sync.branch,
        "GIT_SYNC_REV": sync.revision,
        "GIT_SYNC_DEPTH": str(sync.depth),
        "GIT_SYNC_MAX_SYNC_FAILURES": str(sync.max_failures or 3),
        "GIT_SYNC_SSH": "true" if sync.ssh else "",
        "GIT_SSH_KEY_FILE": sync.ssh_file if sync.ssh else "",
        "GIT_SYNC_USERNAME": sync.user,
        "GIT_SYNC_PASSWORD": sync.password,
    }
    own = checked(sync.envs or [], {"type": "array", "items": {"$ref": "EnvVar"}}, f"{_SYNC_FIELD}.envs")
    fetcher = {
        "name": SYNC_CONTAINER,
        "image": sync.image or SYNC_IMAGE,
        "imagePullPolicy": "IfNotPresent",
        "env": [
            *own,
            *({"name": name, "value": literal(value)} for name, value in variables.items() if value),
        ],
        "resources": spec["containers"][0].get("resources", {}),
        "volumeMounts": [{"name": SYNC_VOLUME, "mountPath": root}],
    }

    def with_code(container: Manifest) -> Manifest:
        path = posixpath.join("/", container.get("workingDir", ""), directory)
        return _extended(
            container, volumeMounts={"name": SYNC_VOLUME, "mountPath": path, "subPath": directory}
        )

    spec = spec | {"containers": [*map(with_code, spec["containers"])]}
    return _extended(spec, initContainers=fetcher, volumes={"name": SYNC_VOLUME, "emptyDir": {}})


def with_model_directory(spec: Manifest, storage: Manifest) -> Manifest:
    """Return the pod spec with `modelVersion.storage` mounted in every container."""
    storage = {kind: storage[kind] for kind in ("localStorage", "nfs", "AWSEfs") if kind in storage}
    if not storage or any(each["name"] == MODEL_VOLUME for each in spec.get("volumes", ())):
        return spec
    if "AWSEfs" in storage:
        raise InvalidJob("spec.modelVersion.storage.AWSEfs", "is not supported; use nfs, or mount a claim")
    if len(storage) > 1:
        raise InvalidJob("spec.modelVersion.storage", "has both localStorage and nfs; keep one")
    [given] = storage.values()
    source = (
        {"nfs": {"server": given["server"], "path": given["path"]}}
        if "nfs" in storage
        else {"hostPath": {"path": given["path"], "type": "DirectoryOrCreate"}}
    )
    path = given.get("mountPath") or _DEFAULT_MODEL_PATH

    def with_mount(container: Manifest) -> Manifest:
        if all(each["name"] != MODEL_VARIABLE for each in container.get("env", ())):
            container = _extended(container, env={"name": MODEL_VARIABLE, "value": literal(path)})
        return _extended(container, volumeMounts={"name": MODEL_VOLUME, "mountPath": path})

    spec = spec | {"containers": [*map(with_mount, spec["containers"])]}
    return _extended(spec, volumes={"name": MODEL_VOLUME, **source})


def _extended(holder: Manifest, **items: Manifest) -> Manifest:
    return holder | {key: [*holder.get(key, ()), item] for key, item in items.items()}
