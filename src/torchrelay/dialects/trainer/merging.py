"""Merge a TrainJob's patches, trainer and initializers into its runtime's template."""

import copy
import re
from typing import Any

from torchrelay.dialects import trainer
from torchrelay.dialects.expansion import literal
from torchrelay.dialects.trainer.runtimes import check_among, containers_of, main_container, role_of
from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Manifest
from torchrelay.model.validation import check_variable_name

_MERGE_KEYS = {
    "volumeMounts": "mountPath",
    **dict.fromkeys(
        (
            "replicatedJobs",
            "containers",
            "initContainers",
            "env",
            "volumes",
            "imagePullSecrets",
            "schedulingGates",
        ),
        "name",
    ),
}
"""The lists that are merged, with the field that tells their items apart. Any other list is replaced."""
_SDK_FUNCTION = re.compile(
    r"""(.*?^read -r -d '' SCRIPT << )EOM(\n.*\nEOM\n)(printf "%s" "\$SCRIPT" > "[^"\n]*"\n\w+ "[^"\n]*")""",
    re.DOTALL | re.MULTILINE,
)


def merged_template(runtime: Manifest, spec: Manifest) -> Manifest:
    """Return the JobSet template of a checked runtime with the job's changes, or raise InvalidJob."""
    template = runtime["template"]
    for number, entry in enumerate(spec.get("runtimePatches", ())):
        patch = entry.get("trainingRuntimeSpec", {}).get("template", {})
        _check_patch(f"spec.runtimePatches[{number}].trainingRuntimeSpec.template", patch, template)
        template = strategic_merge(template, patch)
    merged: Manifest = copy.deepcopy(template)
    by_role = {role_of(job): job for job in merged["spec"]["replicatedJobs"]}
    _merge_trainer(main_container(by_role["trainer"]), spec.get("trainer", {}))
    for what, settings in spec.get("initializer", {}).items():
        if (job := by_role.get(f"{what}-initializer")) is None:
            raise InvalidJob(
                f"spec.initializer.{what}",
                f"the runtime has no {what}-initializer; remove this, or use one that has",
            )
        _merge_initializer(f"spec.initializer.{what}", main_container(job), settings)
    return merged


def strategic_merge(target: Any, patch: Any, field: str = "") -> Any:
    """Return `target` with the patch merged in. A list's items keep their place, and new ones go last."""
    if isinstance(target, dict) and isinstance(patch, dict):
        return target | {key: strategic_merge(target.get(key), value, key) for key, value in patch.items()}
    if not (isinstance(target, list) and isinstance(patch, list) and (key := _MERGE_KEYS.get(field))):
        return patch
    changes = {item.get(key): item for item in patch}
    # A variable or a volume has one source, and merging two would give it both.
    is_whole = field in ("env", "volumes")
    merged = [
        item
        if (change := changes.get(item.get(key))) is None
        else change
        if is_whole
        else strategic_merge(item, change)
        for item in target
    ]
    present = {item.get(key) for item in target}
    return merged + [item for name, item in changes.items() if name not in present]


def _check_patch(field: str, patch: Manifest, template: Manifest) -> None:
    jobs = {job["name"]: job for job in template["spec"]["replicatedJobs"]}
    for number, changed in enumerate(patch.get("spec", {}).get("replicatedJobs", ())):
        path = f"{field}.spec.replicatedJobs[{number}]"
        check_among(f"{path}.name", changed["name"], jobs, "job")
        job = jobs[changed["name"]]
        pod = changed.get("template", {}).get("spec", {}).get("template", {}).get("spec", {})
        for kind in ("initContainers", "containers"):
            for index, container in enumerate(pod.get(kind, ())):
                place = f"{path}.template.spec.template.spec.{kind}[{index}]"
                check_among(f"{place}.name", container["name"], containers_of(job, kind), "container")
                if container.get("env") and role_of(job) and container["name"] == main_container(job)["name"]:
                    home = "trainer" if role_of(job) == "trainer" else "initializer"
                    raise InvalidJob(f"{place}.env", f"cannot be patched here; set it under spec.{home}")


def _merge_trainer(container: Manifest, settings: Manifest) -> None:
    for number, variable in enumerate(settings.get("env", ())):
        if variable["name"] in trainer.RANK_VARIABLES:
            raise InvalidJob(
                f"spec.trainer.env[{number}].name",
                f"{variable['name']} is set for each pod; remove it, and use numNodes and numProcPerNode",
            )
    container |= {key: settings[key] for key in ("image", "command", "args") if settings.get(key)}
    if "command" in container:
        container["command"] = [_quote_function(word) for word in container["command"]]
    if resources := settings.get("resourcesPerNode"):
        container["resources"] = strategic_merge(container.get("resources"), resources)
    _merge_variables("spec.trainer", container, settings)


def _quote_function(word: str) -> str:
    """Quote the here-document in which the SDK sends a function, so that no `$` or backslash changes."""
    found = _SDK_FUNCTION.fullmatch(word)
    return f"{found[1]}'EOM'{literal(found[2])}{found[3]}" if found else word


def _merge_initializer(field: str, container: Manifest, settings: Manifest) -> None:
    if uri := settings.get("storageUri"):
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]*://.+", uri):
            raise InvalidJob(f"{field}.storageUri", f"is {uri[:60]!r}; write a URI, such as hf://OWNER/NAME")
        variable = {"name": "STORAGE_URI", "value": literal(uri)}
        container["env"] = strategic_merge(container.get("env"), [variable], "env")
    _merge_variables(field, container, settings)
    if secret := settings.get("secretRef"):
        container["envFrom"] = [*container.get("envFrom", ()), {"secretRef": secret}]


def _merge_variables(field: str, container: Manifest, settings: Manifest) -> None:
    for number, variable in enumerate(settings.get("env", ())):
        check_variable_name(f"{field}.env[{number}].name", variable["name"])
    if variables := settings.get("env"):
        container["env"] = strategic_merge(container.get("env"), variables, "env")
