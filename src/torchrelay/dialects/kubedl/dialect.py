"""Read KubeDL's PyTorchJob: check it, and fill in its defaults."""

from contextlib import suppress

import msgspec
from msgspec.structs import replace

from torchrelay.dialects import common
from torchrelay.dialects.common import ROLE_NAMES, ROLES_FIELD, read_status
from torchrelay.dialects.kubedl import additions, names, schema
from torchrelay.dialects.kubedl.annotations import read_json
from torchrelay.dialects.schema import MAX_SECONDS, POLICY_FIELDS
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import MASTER, SUSPEND_ANNOTATION, WORKER, Job, Role, RunPolicy
from torchrelay.model.kubedl import AI_MASTER, Features, Spot, TensorBoardConfig
from torchrelay.model.meta import Manifest, Meta
from torchrelay.model.options import read_options, read_switch
from torchrelay.model.patch import merge_patch, replacing_patch
from torchrelay.model.schema import FindField, checked
from torchrelay.model.status import JobStatus
from torchrelay.model.validation import check_labels, check_metadata, check_template

_RESTART_POLICIES = {AI_MASTER: "Always", MASTER: "ExitCode", WORKER: "OnFailure"}
_OTHER_CONTROLLERS = {
    "cronPolicy": "Cron controller, which torchrelay does not replace; "
    "remove it, and create the job from a Kubernetes CronJob",
    "cacheBackend": "CacheBackend controller, which torchrelay does not replace; "
    "remove it, make the Fluid Dataset yourself, and mount its claim in the templates",
}


def normalise(document: object, find_field: FindField | None = None) -> Manifest:
    """What to store for a user's document: checked strictly, less what a server added, with no defaults."""
    common.check_kind(document, names.KIND, names.API_VERSION)
    manifest = checked(document, schema.MANIFEST, find_field=find_field)
    metadata, spec = common.users_metadata(manifest["metadata"]), manifest["spec"]
    specs = spec["pytorchReplicaSpecs"]
    spec["pytorchReplicaSpecs"] = {
        name: specs[key] for name, key in common.role_keys(specs, ROLE_NAMES).items()
    }
    _build({"metadata": common.with_some_name(metadata), "spec": spec}, JobStatus())
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def to_job(manifest: Manifest) -> Job:
    return _build(checked(manifest, schema.MANIFEST, strict=False), read_status(manifest))


def outline(manifest: Manifest) -> Job:
    """What can be said of any stored job without checking it. Unreadable roles are left out."""
    spec, annotations = manifest.get("spec", {}), manifest["metadata"].get("annotations", {})
    roles = common.readable_roles(spec, _RESTART_POLICIES)
    features = Features()
    with suppress(InvalidJob):
        features = _features(spec, annotations, roles)
    return Job(
        api_version=names.API_VERSION,
        metadata=msgspec.convert(manifest["metadata"], Meta),
        annotations=annotations,
        ai_master=roles.pop(AI_MASTER, None),
        roles={name: role for name, role in roles.items() if role.pod_spec["containers"]},
        policy=RunPolicy(
            ttl_seconds_after_finished=spec.get("ttlSecondsAfterFinished"),
            suspend=annotations.get(SUSPEND_ANNOTATION) == "true",
        ),
        kubedl=features,
        status=read_status(manifest),
    )


def update_patch(stored: Manifest, wanted: Manifest) -> Manifest:
    """Gives `stored` the spec of `wanted`. The operator's mark stays, as losing it would be an edit."""
    spec = wanted["spec"]
    for key, role in stored["spec"]["pytorchReplicaSpecs"].items():
        marks = role.get("template", {}).get("metadata", {}).get("annotations") or {}
        if names.ANNOTATION_NEXT_GENERATION in marks and key in spec["pytorchReplicaSpecs"]:
            spec = merge_patch(spec, generation_patch(key, marks[names.ANNOTATION_NEXT_GENERATION]))
    metadata = {
        key: wanted["metadata"][key] for key in ("labels", "annotations") if key in wanted["metadata"]
    }
    return {"metadata": metadata, "spec": replacing_patch(stored["spec"], spec)}


def generation_patch(role_key: str, generation: int | str) -> Manifest:
    """A change to the spec that does nothing but raise the job's generation."""
    template = {"metadata": {"annotations": {names.ANNOTATION_NEXT_GENERATION: str(generation)}}}
    return {"pytorchReplicaSpecs": {role_key: {"template": template}}}


def suspend_patch(suspend: bool) -> Manifest:
    return {"metadata": {"annotations": {SUSPEND_ANNOTATION: "true" if suspend else None}}}


def is_ours(manifest: Manifest) -> bool:
    return True


def _build(manifest: Manifest, status: JobStatus) -> Job:
    spec, annotations = manifest["spec"], manifest["metadata"].get("annotations", {})
    for field, owner in _OTHER_CONTROLLERS.items():
        if field in spec:
            raise InvalidJob(f"spec.{field}", f"belongs to KubeDL's {owner}")
    roles = {
        name: _completed(role, spec, annotations)
        for name, role in common.read_roles(spec, _RESTART_POLICIES).items()
    }
    features = _features(spec, annotations, roles)
    ai_master = roles.pop(AI_MASTER, None)
    if not any(role.replicas for role in roles.values()):
        raise InvalidJob(ROLES_FIELD, "has no pod that trains; add a Master or a Worker")
    scheduling = {
        {"priorityClassName": "priorityClass"}.get(key, key): value
        for key, value in spec.get("schedulingPolicy", {}).items()
    }
    suspend = read_switch(
        f"metadata.annotations.{SUSPEND_ANNOTATION}", annotations.get(SUSPEND_ANNOTATION, "false")
    )
    policy = {key: spec[key] for key in POLICY_FIELDS if key in spec}
    job = Job(
        api_version=names.API_VERSION,
        metadata=msgspec.convert(manifest["metadata"], Meta),
        annotations=annotations,
        roles=roles,
        ai_master=ai_master,
        policy=msgspec.convert(policy | {"suspend": suspend, "schedulingPolicy": scheduling}, RunPolicy),
        options=read_options(annotations),
        kubedl=features,
        status=status,
    )
    check_metadata("metadata", manifest["metadata"])
    common.check_names(job)
    if job.supervised:
        common.check_commands(job)
    return job


def _completed(role: Role, spec: Manifest, annotations: dict[str, str]) -> Role:
    field = f"{ROLES_FIELD}.{role.name}"
    if role.name != WORKER:
        common.check_single(role)
    if spot := msgspec.convert(spec["pytorchReplicaSpecs"][role.key].get("spotReplicaSpec"), Spot | None):
        check_labels(f"{field}.spotReplicaSpec.labels", spot.labels)
    check_template(f"{field}.template", role.template, trains=role.name != AI_MASTER)
    pod_spec = additions.with_code_sync(role.pod_spec, annotations)
    pod_spec = additions.with_model_folder(pod_spec, spec.get("modelVersion", {}).get("storage", {}))
    return replace(role, spot=spot, template=role.template | {"spec": pod_spec})


def _features(spec: Manifest, annotations: dict[str, str], roles: dict[str, Role]) -> Features:
    board = read_json(annotations, names.ANNOTATION_TENSORBOARD, TensorBoardConfig)
    field = f"metadata.annotations.{names.ANNOTATION_TENSORBOARD}"
    if board and not board.log_dir:
        raise InvalidJob(f"{field}.logDir", "is empty; give the folder to show")
    if board and not 0 <= board.ttl_seconds_after_job_finished <= MAX_SECONDS:
        raise InvalidJob(
            f"{field}.ttlSecondsAfterJobFinished", f"is out of range; use from 0 to {MAX_SECONDS}"
        )
    return Features(
        elastic=annotations.get(names.ANNOTATION_ELASTIC) == "true",
        monitored=AI_MASTER in roles and annotations.get(names.ANNOTATION_ERROR_MONITORING) == "true",
        host_network=annotations.get(names.ANNOTATION_NETWORK_MODE) == "host",
        tensorboard=board,
        has_model="modelVersion" in spec,
        wants_model_image=bool(spec.get("modelVersion", {}).get("imageRepo")),
    )
