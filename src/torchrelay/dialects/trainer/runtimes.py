"""Name, attach and check a TrainJob's runtime, and define the stock one."""

from typing import NamedTuple

from torchrelay.dialects import trainer
from torchrelay.dialects.trainer import schema
from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Manifest
from torchrelay.model.schema import FindField, checked, suggestion
from torchrelay.model.validation import check_dns_label

JOBS_FIELD = "spec.template.spec.replicatedJobs"
_CONTAINERS_BY_ROLE = {
    "trainer": trainer.NODE,
    "dataset-initializer": "dataset-initializer",
    "model-initializer": "model-initializer",
}
_RESERVED_NAMES = ("master", "worker", "tensorboard")
"""A job of such a name would have the labels of the trainer's pods, or of TensorBoard's."""

_STOCK_POD = {
    "containers": [{"name": trainer.NODE, "image": "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"}]
}
_STOCK_JOB = {
    "metadata": {"labels": {trainer.ROLE_LABEL: "trainer"}},
    "spec": {"template": {"spec": _STOCK_POD}},
}
TORCH_DISTRIBUTED: Manifest = {
    "apiVersion": trainer.API_VERSION,
    "kind": trainer.CLUSTER_RUNTIME,
    "metadata": {"name": "torch-distributed", "labels": {f"{trainer.GROUP}/framework": "torch"}},
    "spec": {
        "mlPolicy": {"numNodes": 1, "torch": {}},
        "template": {"spec": {"replicatedJobs": [{"name": trainer.NODE, "template": _STOCK_JOB}]}},
    },
}
"""The SDK's default runtime."""


class RuntimeRef(NamedTuple):
    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def plural(self) -> str:
        return f"{self.kind.lower()}s"

    def scope(self, namespace: str) -> str | None:
        """Return the runtime's namespace, for a job in this one."""
        return namespace if self.kind == trainer.NAMESPACED_RUNTIME else None

    def is_of(self, manifest: Manifest, namespace: str) -> bool:
        """Return whether `manifest` is this runtime, for a job in `namespace`."""
        metadata = manifest["metadata"]
        is_in_scope = self.scope(namespace) in (None, metadata.get("namespace", namespace))
        return is_in_scope and (manifest["kind"], metadata["name"]) == self


def runtime_ref(spec: Manifest) -> RuntimeRef:
    given = spec.get("runtimeRef", {})
    return RuntimeRef(given.get("kind", trainer.CLUSTER_RUNTIME), given.get("name", ""))


def with_runtime(job: Manifest, runtime_spec: Manifest | None) -> Manifest:
    """Return the TrainJob with this as its `spec.runtime`, or without that field."""
    spec = {key: value for key, value in job.get("spec", {}).items() if key != "runtime"}
    return job | {"spec": spec if runtime_spec is None else spec | {"runtime": runtime_spec}}


def normalise(document: Manifest, find_field: FindField | None) -> Manifest:
    """Validate a runtime in a user's file by itself, and return it."""
    if document["apiVersion"] != trainer.API_VERSION:
        raise InvalidJob("apiVersion", f"is {document['apiVersion'][:60]!r}; write {trainer.API_VERSION}")
    manifest: Manifest = checked(
        document, schema.object_schema("", schema.RUNTIME_SPEC), find_field=find_field
    )
    check(manifest["spec"])
    return manifest


def role_of(job: Manifest) -> str:
    """Return `trainer`, `dataset-initializer` or `model-initializer`, or "" for any other replicated job."""
    role = job["template"].get("metadata", {}).get("labels", {}).get(trainer.ROLE_LABEL)
    return role if role in _CONTAINERS_BY_ROLE else ""


def pod_template(job: Manifest) -> Manifest:
    template: Manifest = job["template"]["spec"]["template"]
    return template


def containers_of(job: Manifest, *kinds: str) -> dict[str, Manifest]:
    spec = pod_template(job).get("spec", {})
    return {each["name"]: each for kind in kinds or ("containers",) for each in spec.get(kind, ())}


def main_container(job: Manifest) -> Manifest:
    containers = containers_of(job)
    return containers[_CONTAINERS_BY_ROLE.get(role_of(job)) or next(iter(containers))]


def check(runtime: Manifest) -> None:
    """Raise InvalidJob unless jobs can be made from the well-typed spec of a runtime."""
    policy, jobset = runtime.get("mlPolicy", {}), runtime["template"]["spec"]
    for name in sorted(policy.keys() & schema.OTHER_POLICIES.keys()):
        raise InvalidJob(
            f"spec.mlPolicy.{name}",
            f"the {name} policy is not supported; use a runtime with the torch policy",
        )
    jobs: dict[str, Manifest] = {}
    for number, job in enumerate(jobset["replicatedJobs"]):
        _check_job(f"{JOBS_FIELD}[{number}]", job, jobs)
        jobs[job["name"]] = job
    trainers = [name for name, job in jobs.items() if role_of(job) == "trainer"]
    if not trainers:
        raise InvalidJob(
            JOBS_FIELD, f"none trains; give one's template.metadata the label '{trainer.ROLE_LABEL}: trainer'"
        )
    success = jobset.get("successPolicy", {})
    targets = success.get("targetReplicatedJobs") or list(jobs)
    if trainers[0] not in targets or (success.get("operator") == "Any" and targets != trainers):
        raise InvalidJob(
            "spec.template.spec.successPolicy",
            f"lets the job succeed without its trainer; use 'targetReplicatedJobs: [{trainers[0]}]'",
        )
    for number, target in enumerate(injection_targets(runtime)):
        field = f"spec.mlPolicy.torch.envInjection.targets[{number}]"
        check_among(f"{field}.jobName", target["jobName"], jobs, "job")
        for name in target["containerNames"]:
            known = containers_of(jobs[target["jobName"]], "initContainers", "containers")
            check_among(f"{field}.containerNames", name, known, "container")
    if coordinator := jobset.get("coordinator"):
        check_among("spec.template.spec.coordinator.replicatedJob", coordinator["replicatedJob"], jobs, "job")
    if subdomain := jobset.get("network", {}).get("subdomain"):
        check_dns_label("spec.template.spec.network.subdomain", subdomain)
    for number, claims in enumerate(jobset.get("volumeClaimPolicies", ())):
        for index, claim in enumerate(claims.get("templates", ())):
            _check_claim(f"spec.template.spec.volumeClaimPolicies[{number}].templates[{index}]", claim)


def injection_targets(runtime: Manifest) -> list[Manifest]:
    return list(runtime.get("mlPolicy", {}).get("torch", {}).get("envInjection", {}).get("targets", ()))


def check_among(field: str, name: str, known: dict[str, Manifest], noun: str) -> None:
    if name not in known:
        fix = suggestion(name, known) if known else "remove it"
        raise InvalidJob(field, f"the runtime has no {noun} {name[:60]!r} there; {fix}")


def _check_job(field: str, job: Manifest, earlier: dict[str, Manifest]) -> None:
    name, role, spec = job["name"], role_of(job), job["template"]["spec"]
    check_dns_label(f"{field}.name", name)
    if name in earlier or (role != "trainer" and name in _RESERVED_NAMES):
        raise InvalidJob(f"{field}.name", f"{name!r} is taken; choose another")
    if role and role in map(role_of, earlier.values()):
        raise InvalidJob(f"{field}.template.metadata.labels", f"makes it a second {role}; keep one")
    if job.get("replicas", 1) != 1:
        raise InvalidJob(
            f"{field}.replicas", f"is {job['replicas']}; use 1, and numNodes or parallelism for more pods"
        )
    pods = spec.get("parallelism", 1)
    if role != "trainer" and spec.get("completions", pods) != pods:
        raise InvalidJob(f"{field}.template.spec.completions", f"differs from parallelism; use {pods}")
    wanted, containers = _CONTAINERS_BY_ROLE.get(role), containers_of(job)
    if not containers or (wanted and wanted not in containers):
        raise InvalidJob(
            f"{field}.template.spec.template.spec.containers",
            f"none is named {wanted!r}; give the {role}'s container that name"
            if wanted
            else "is empty; add one",
        )
    for number, dependency in enumerate(job.get("dependsOn", ())):
        path, awaited = f"{field}.dependsOn[{number}]", earlier.get(dependency["name"])
        if awaited is None:
            raise InvalidJob(
                f"{path}.name", f"no job {dependency['name'][:60]!r} comes before this one; put it first"
            )
        if role_of(awaited) == "trainer" and dependency["status"] == "Complete":
            raise InvalidJob(
                path, "nothing can run after the trainer; move that work into the trainer's command"
            )


def _check_claim(field: str, claim: Manifest) -> None:
    check_dns_label(f"{field}.metadata.name", claim["metadata"].get("name", ""))
    if not claim["spec"].get("accessModes"):
        raise InvalidJob(f"{field}.spec.accessModes", "is missing; add one, such as [ReadWriteMany]")
    if "storage" not in claim["spec"].get("resources", {}).get("requests", {}):
        raise InvalidJob(f"{field}.spec.resources.requests.storage", "is missing; add a size, such as 10Gi")
