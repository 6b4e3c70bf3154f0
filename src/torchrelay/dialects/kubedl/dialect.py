"""The `Dialect` of `training.kubedl.io/v1alpha1`.

The git-sync annotation and `modelVersion` add containers and volumes to every pod template. They are added
when a job is read, and never stored.
"""

import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import base, cel, kubedl
from torchrelay.dialects.base import ROLES_FIELD, Dialect
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.kubedl import schema
from torchrelay.dialects.schema import MAX_SECONDS, POLICY_FIELDS, status_schema, text
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import (
    MASTER,
    SUSPEND_ANNOTATION,
    WORKER,
    DialectTraits,
    Job,
    Replica,
    Role,
    RunPolicy,
)
from torchrelay.model.kubedl import AI_MASTER, KubeDLFeatures, SpotReplicaSpec, TensorBoardConfig
from torchrelay.model.meta import Manifest, Record
from torchrelay.model.options import read_switch
from torchrelay.model.patch import merge_patch
from torchrelay.model.schema import Schema, checked
from torchrelay.model.validation import check_labels, check_template

_OTHER_CONTROLLERS = {
    "cronPolicy": "Cron controller, which torchrelay does not replace; "
    "remove it, and create the job from a Kubernetes CronJob",
    "cacheBackend": "CacheBackend controller, which torchrelay does not replace; "
    "remove it, make the Fluid Dataset yourself, and mount its claim in the templates",
}
Shape = TypeVar("Shape")
SYNC_CONTAINER = "git-sync-code"
SYNC_VOLUME = "git-sync"
SYNC_IMAGE = "kubedl/git-sync:v1"
MODEL_VOLUME = "modelvolume"
MODEL_VARIABLE = "KUBEDL_MODEL_PATH"

_SYNC_FIELD = f"metadata.annotations.{kubedl.ANNOTATION_GIT_SYNC}"
_DEFAULT_MODEL_PATH = "/kubedl-model"


class KubeDL(Dialect):
    GROUP = kubedl.GROUP
    VERSION = kubedl.VERSION
    API_VERSION = kubedl.API_VERSION

    SCHEMA = schema.MANIFEST
    PRINTER_COLUMNS = (
        {"name": "Model-Version", "type": "string", "jsonPath": ".status.modelVersionName"},
        {"name": "Cache-Backend", "type": "string", "jsonPath": ".status.cacheBackendName"},
        {"name": "Max-Lifetime", "type": "integer", "jsonPath": ".spec.activeDeadlineSeconds"},
        {"name": "TTL-After-Finished", "type": "integer", "jsonPath": ".spec.ttlSecondsAfterFinished"},
    )
    RESTART_POLICIES = {AI_MASTER: "Always", MASTER: "ExitCode", WORKER: "OnFailure"}
    ALLOWS_ZERO_WORKERS = True
    ALLOWS_SPARES = False  # Its pods and its AIMaster take the number of replicas for the world size.

    JOB_LABEL = kubedl.JOB_LABEL
    ROLE_LABEL = kubedl.ROLE_LABEL
    INDEX_LABEL = kubedl.INDEX_LABEL
    CHILDREN_SELECTOR = f"{base.GROUP_LABEL}={kubedl.GROUP}"
    WAITER_NAME = kubedl.WAITER_NAME
    POD_FINALIZER = kubedl.FINALIZER
    HAS_TENSORBOARD_INGRESS = True
    HAS_METRICS_BY_KIND = True

    REASON_PREFIX = "Job"
    INVALID_REASON = "JobFailed"
    OVERWRITTEN_POLICY_REASON = "SettedPodTemplateRestartPolicy"
    RESUMED_REASON = "JobResumed"

    def status_schema(self) -> Schema:
        foreign = text("Written by KubeDL's controller only.")
        return status_schema(modelVersionName=foreign, cacheBackendName=foreign)

    def cel_rules(self) -> list[Manifest]:
        return [*cel.common_rules(list(self.RESTART_POLICIES)), cel.queue_rule("spec.schedulingPolicy.queue")]

    def with_spec(self, job: Job, spec: Manifest) -> Job:
        annotations = job.annotations
        for field, owner in _OTHER_CONTROLLERS.items():
            if field in spec:
                raise InvalidJob(f"spec.{field}", f"belongs to KubeDL's {owner}")
        roles = {
            name: _complete_role(role, spec, annotations)
            for name, role in base.read_roles(spec, self.RESTART_POLICIES).items()
        }
        features = _features(spec, annotations, roles)
        if not any(role.replicas for role in roles.values() if role.name != AI_MASTER):
            raise InvalidJob(ROLES_FIELD, "has no pod that trains; add a Master or a Worker")
        scheduling = {
            {"priorityClassName": "priorityClass"}.get(key, key): value
            for key, value in spec.get("schedulingPolicy", {}).items()
        }
        suspend = read_switch(
            f"metadata.annotations.{SUSPEND_ANNOTATION}", annotations.get(SUSPEND_ANNOTATION, "false")
        )
        policy = {key: spec[key] for key in POLICY_FIELDS if key in spec}
        policy |= {"suspend": suspend, "schedulingPolicy": scheduling}
        return _with_features(replace(job, roles=roles, policy=msgspec.convert(policy, RunPolicy)), features)

    def with_unchecked_spec(self, job: Job, spec: Manifest) -> Job:
        features = KubeDLFeatures()
        with suppress(InvalidJob):
            features = _features(spec, job.annotations, job.roles)
        policy = RunPolicy(
            ttl_seconds_after_finished=spec.get("ttlSecondsAfterFinished"),
            suspend=job.annotations.get(SUSPEND_ANNOTATION) == "true",
        )
        return _with_features(replace(job, policy=policy), features)

    def advice(self, job: Job) -> Iterator[str]:
        if job.kubedl and job.kubedl.wants_model_image:
            yield (
                "modelVersion.imageRepo has no effect: KubeDL's ModelVersion controller built that image; "
                "build it from the model's directory with kaniko or BuildKit"
            )

    def awaited_annotation(self, job: Job) -> str:
        is_waiting = job.ai_master and job.annotations.get(kubedl.ANNOTATION_AI_MASTER) != "ready"
        return f"{kubedl.ANNOTATION_AI_MASTER}=ready" if is_waiting else ""

    def tensorboard_path(self, job: Job) -> str:
        ingress = job.kubedl and job.kubedl.tensorboard and job.kubedl.tensorboard.ingress_spec
        parts = (ingress.path_prefix.strip("/"), job.namespace, job.name) if ingress else ()
        return "".join(f"/{part}" for part in parts if part)

    def updated_spec(self, stored: Manifest, wanted: Manifest) -> Manifest:
        """Keep the operator's generation annotation, since removing it would count as another edit."""
        for key, role in stored.get("pytorchReplicaSpecs", {}).items():
            annotations = role.get("template", {}).get("metadata", {}).get("annotations") or {}
            generation = annotations.get(kubedl.ANNOTATION_NEXT_GENERATION)
            if generation is not None and key in wanted["pytorchReplicaSpecs"]:
                wanted = merge_patch(wanted, generation_patch(key, generation))
        return wanted

    def suspend_patch(self, suspend: bool) -> Manifest:
        return {"metadata": {"annotations": {SUSPEND_ANNOTATION: "true" if suspend else None}}}

    def job_labels(self, job_name: str) -> dict[str, str]:
        return {base.GROUP_LABEL: self.GROUP, self.JOB_LABEL: job_name}

    def pod_labels(self, job_name: str, replica: Replica) -> dict[str, str]:
        return self.replica_labels(job_name, replica) | ({"job-role": "master"} if replica.rank == 0 else {})

    def job_of_orphan(self, labels: Mapping[str, str]) -> str | None:
        return labels.get(self.JOB_LABEL, "") if labels.get(base.GROUP_LABEL) == self.GROUP else None


KUBEDL = KubeDL()


def generation_patch(role_key: str, generation: int | str) -> Manifest:
    """Return a merge patch to the spec that only raises the job's generation."""
    template = {"metadata": {"annotations": {kubedl.ANNOTATION_NEXT_GENERATION: str(generation)}}}
    return {"pytorchReplicaSpecs": {role_key: {"template": template}}}


def _with_features(job: Job, features: KubeDLFeatures) -> Job:
    """Return the job with KubeDL's features and traits, and its AIMaster apart from the roles that train."""
    traits = DialectTraits(
        supervised_by_default=features.elastic,
        ordered_start=True,
        known_to_kueue=False,
        tensorboard_logdir=features.tensorboard.log_dir if features.tensorboard else "",
        tensorboard_suffix="-tensorboard-0",
    )
    trainers = {name: role for name, role in job.roles.items() if name != AI_MASTER}
    return replace(job, roles=trainers, ai_master=job.roles.get(AI_MASTER), kubedl=features, traits=traits)


def _complete_role(role: Role, spec: Manifest, annotations: dict[str, str]) -> Role:
    """Validate a role, and return it with its spot settings and the additions to its template."""
    field = f"{ROLES_FIELD}.{role.name}"
    base.check_replicas(role)
    if spot := msgspec.convert(
        spec["pytorchReplicaSpecs"][role.key].get("spotReplicaSpec"), SpotReplicaSpec | None
    ):
        check_labels(f"{field}.spotReplicaSpec.labels", spot.labels)
    check_template(f"{field}.template", role.template, trains=role.name != AI_MASTER)
    pod_spec = _with_code_sync(role.pod_spec, annotations)
    pod_spec = _with_model_directory(pod_spec, spec.get("modelVersion", {}).get("storage", {}))
    return replace(role, spot=spot, template=role.template | {"spec": pod_spec})


def _features(spec: Manifest, annotations: dict[str, str], roles: dict[str, Role]) -> KubeDLFeatures:
    board = read_json(annotations, kubedl.ANNOTATION_TENSORBOARD, TensorBoardConfig)
    field = f"metadata.annotations.{kubedl.ANNOTATION_TENSORBOARD}"
    if board and not board.log_dir:
        raise InvalidJob(f"{field}.logDir", "is empty; give the directory to show")
    if board and not 0 <= board.ttl_seconds_after_job_finished <= MAX_SECONDS:
        raise InvalidJob(
            f"{field}.ttlSecondsAfterJobFinished", f"is out of range; use from 0 to {MAX_SECONDS}"
        )
    return KubeDLFeatures(
        elastic=annotations.get(kubedl.ANNOTATION_ELASTIC) == "true",
        monitored=AI_MASTER in roles and annotations.get(kubedl.ANNOTATION_ERROR_MONITORING) == "true",
        host_network=annotations.get(kubedl.ANNOTATION_NETWORK_MODE) == "host",
        tensorboard=board,
        has_model="modelVersion" in spec,
        wants_model_image=bool(spec.get("modelVersion", {}).get("imageRepo")),
    )


def read_json(annotations: Mapping[str, str], key: str, shape: type[Shape]) -> Shape | None:
    """Return an annotation parsed as `shape`, or None if it is absent or blank.

    Errors never quote the text, which may hold a password.
    """
    if not annotations.get(key, "").strip():
        return None
    try:
        return msgspec.convert(_without_nulls(msgspec.json.decode(annotations[key])), shape)
    except (msgspec.DecodeError, RecursionError) as error:
        problem = str(error).replace("`", "")[:200]
        raise InvalidJob(
            f"metadata.annotations.{key}", f"cannot be read ({problem}); correct its JSON"
        ) from None


def _without_nulls(value: object) -> object:
    """Drop null fields, as Go's decoder does."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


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


def _with_code_sync(spec: Manifest, annotations: Mapping[str, str]) -> Manifest:
    """Return the pod spec with the git-sync init container, if the annotation asks for one."""
    sync = read_json(annotations, kubedl.ANNOTATION_GIT_SYNC, _GitSync)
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
        return _with_appended(
            container, volumeMounts={"name": SYNC_VOLUME, "mountPath": path, "subPath": directory}
        )

    spec = spec | {"containers": [*map(with_code, spec["containers"])]}
    return _with_appended(spec, initContainers=fetcher, volumes={"name": SYNC_VOLUME, "emptyDir": {}})


def _with_model_directory(spec: Manifest, storage: Manifest) -> Manifest:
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
            container = _with_appended(container, env={"name": MODEL_VARIABLE, "value": literal(path)})
        return _with_appended(container, volumeMounts={"name": MODEL_VOLUME, "mountPath": path})

    spec = spec | {"containers": [*map(with_mount, spec["containers"])]}
    return _with_appended(spec, volumes={"name": MODEL_VOLUME, **source})


def _with_appended(holder: Manifest, **items: Manifest) -> Manifest:
    return holder | {key: [*holder.get(key, ()), item] for key, item in items.items()}
