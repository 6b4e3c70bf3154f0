"""The `Dialect` of TrainJobs. The runtime's trainer becomes the role Worker."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from torchrelay.dialects import base, trainer
from torchrelay.dialects.kubeflow.dialect import Kubeflow
from torchrelay.dialects.schema import MAX_REPLICAS
from torchrelay.dialects.trainer import runtimes, schema, torchtune
from torchrelay.dialects.trainer.merging import merged_template, strategic_merge
from torchrelay.dialects.trainer.runtimes import main_container, pod_template, role_of, runtime_ref
from torchrelay.model import kueue
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import (
    SUPERVISE_ANNOTATION,
    WORKER,
    DialectTraits,
    ElasticPolicy,
    Job,
    Replica,
    Role,
    RunPolicy,
)
from torchrelay.model.meta import Manifest
from torchrelay.model.options import read_options
from torchrelay.model.pod import MAIN_CONTAINER_LABEL
from torchrelay.model.schema import FindField, checked
from torchrelay.model.status import JobStatus
from torchrelay.model.trainer import ReplicatedJob, TrainerFeatures
from torchrelay.model.units import parse_quantity
from torchrelay.model.validation import MAX_LABEL_LENGTH, check_metadata, check_template

DEFAULT_BACKOFF_LIMIT = 6
"""That of a batch Job."""
_SIZE_ANNOTATIONS = (trainer.NODES_ANNOTATION, trainer.MIN_NODES_ANNOTATION, trainer.MAX_NODES_ANNOTATION)
_COORDINATOR = "jobset.sigs.k8s.io/coordinator"
_VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
_OLDER_FIELDS = ("labels", "annotations", "podTemplateOverrides")


class Trainer(Kubeflow):
    GROUP = trainer.GROUP
    VERSION = trainer.VERSION
    API_VERSION = trainer.API_VERSION
    KIND = trainer.KIND
    PLURAL = trainer.PLURAL

    SCHEMA = schema.MANIFEST
    ANNOTATIONS = _SIZE_ANNOTATIONS
    SUSPEND_PATH = ("suspend",)

    REASON_PREFIX = trainer.KIND
    INVALID_REASON = trainer.INVALID_REASON
    RESUMED_REASON = "TrainJobResumed"

    def with_spec(self, job: Job, spec: Manifest) -> Job:
        reference = runtime_ref(spec)
        if "runtime" not in spec:
            raise InvalidJob(
                "spec.runtimeRef.name",
                f"there is no {reference.kind} {reference.name[:253]!r}; "
                "create it before the job, or name another",
            )
        with _errors_in(reference):
            runtime = checked(spec["runtime"], schema.RUNTIME_SPEC, "spec", strict=False)
            runtimes.check(runtime)
        template = merged_template(runtime, spec)
        features = _features(job, spec, runtime, template["spec"])
        with _errors_in(f"{reference} with spec.runtimePatches" if spec.get("runtimePatches") else reference):
            roles = _roles(job, template["spec"], features)
        size, elastic = _read_size(job, features.num_nodes)
        worker = replace(roles.pop(WORKER), replicas=size)
        ranks = _ranks_per_node(spec, worker) if "torch" in runtime.get("mlPolicy", ()) else "1"
        if spec.get("trainer", {}).get("command") == torchtune.COMMAND:
            worker.main_container["command"] += _torchtune_arguments(
                job, spec, runtime, worker, features, ranks
            )
        is_supervised = _is_supervised(job, worker, elastic)
        limit = features.jobs[worker.key].backoff_limit
        job = replace(
            job,
            roles={WORKER: worker},
            auxiliary_roles=roles,
            nproc_per_node=ranks,
            elastic=elastic,
            policy=RunPolicy(
                # A supervised job's pods end by themselves, and so keep their logs.
                clean_pod_policy="None" if is_supervised else "Running",
                active_deadline_seconds=spec.get("activeDeadlineSeconds"),
                backoff_limit=DEFAULT_BACKOFF_LIMIT if limit is None and not is_supervised else limit,
                suspend=spec.get("suspend", False),
                scheduling_policy=_scheduling_policy(runtime, template, worker),
            ),
            traits=DialectTraits(supervised_by_default=is_supervised, has_fixed_pod_sets=True),
            trainer=features,
        )
        _check_host_names(job)
        return job

    def outline(self, manifest: Manifest) -> Job:
        bare, spec = self._bare_job(manifest, base.read_status(manifest)), manifest["spec"]
        for annotations in (bare.annotations, {}):  # They are the likeliest thing to be edited wrongly.
            with suppress(InvalidJob):
                job = self.with_spec(replace(bare, annotations=annotations), spec)
                return replace(job, annotations=bare.annotations)
        return replace(bare, policy=RunPolicy(suspend=spec.get("suspend", False)))

    def normalise(self, document: object, find_field: FindField | None) -> Manifest:
        """Validate a user's TrainJob. Without its runtime, only its own fields can be checked."""
        base.check_kind(document, self.KIND, self.API_VERSION)
        match document:
            case {"spec": dict(given)} if older := [name for name in _OLDER_FIELDS if name in given]:
                raise InvalidJob(
                    f"spec.{older[0]}", "is from before Trainer 2.2; move it to spec.runtimePatches"
                )
        manifest = checked(document, self.SCHEMA, find_field=find_field)
        metadata, spec = base.users_metadata(manifest["metadata"]), manifest["spec"]
        if "runtime" in spec:
            self.build({"metadata": base.with_sample_name(metadata), "spec": spec}, JobStatus())
        else:
            base.check_identity(base.with_sample_name(metadata))
            check_metadata("metadata", metadata)
            read_options(metadata.get("annotations", {}))
        return {"apiVersion": self.API_VERSION, "kind": self.KIND, "metadata": metadata, "spec": spec}

    def other_manager(self, manifest: Manifest) -> str:
        manager = str(manifest.get("spec", {}).get("managedBy", trainer.OUR_MANAGER))
        return "" if manager == trainer.OUR_MANAGER else manager

    def advice(self, job: Job) -> Iterator[str]:
        if job.trainer and job.trainer.ignored:
            yield f"these fields of its runtime have no effect: {', '.join(job.trainer.ignored)}"

    def awaited_roles(self, job: Job) -> list[Role]:
        if not (job.trainer and job.roles):
            return []
        awaited = job.trainer.jobs[job.roles[WORKER].key].depends_on
        roles = (job.auxiliary_roles[name] for name, state in awaited.items() if state == "Complete")
        return [role for role in roles if not job.has_completed(role)]

    def updated_spec(self, stored: Manifest, wanted: Manifest) -> Manifest:
        """Keep the job's runtime, what a queue has set, and the defaults that the API server has added."""
        spec = {key: stored[key] for key in ("suspend", "managedBy") if key in stored} | wanted
        if "runtime" in stored:
            spec["runtime"] = stored["runtime"]
        if runtime_ref(stored) != runtime_ref(wanted):
            raise InvalidJob("spec.runtimeRef", "cannot be changed; delete the job, and apply it again")
        own = [each for each in wanted.get("runtimePatches", ()) if each["manager"] != trainer.KUEUE_MANAGER]
        queues = [
            each for each in stored.get("runtimePatches", ()) if each["manager"] == trainer.KUEUE_MANAGER
        ]
        spec.pop("runtimePatches", None)
        return (
            spec
            | {"runtimeRef": stored["runtimeRef"]}
            | ({"runtimePatches": own + queues} if own or queues else {})
        )

    def suspend_patch(self, suspend: bool) -> Manifest:
        return {"spec": {"suspend": suspend}}

    def size_patch(self, job: Job, workers: int) -> Manifest:
        return {"metadata": {"annotations": {trainer.NODES_ANNOTATION: str(workers)}}}

    def pod_labels(self, job_name: str, replica: Replica) -> dict[str, str]:
        return self.replica_labels(job_name, replica) | {
            trainer.JOBSET_LABEL: job_name,
            trainer.REPLICATED_JOB_LABEL: replica.role.key,
            trainer.COMPLETION_INDEX: str(replica.number),
        }


TRAINER = Trainer()


@contextmanager
def _errors_in(runtime: runtimes.RuntimeRef | str) -> Iterator[None]:
    try:
        yield
    except InvalidJob as error:
        raise InvalidJob(f"{runtime}: {error.field}", error.problem) from None


def _features(job: Job, spec: Manifest, runtime: Manifest, jobset: Manifest) -> TrainerFeatures:
    network, failure_policy = jobset.get("network", {}), jobset.get("failurePolicy", {})
    is_in_order = jobset.get("startupPolicy", {}).get("startupPolicyOrder") == "InOrder"
    jobs: dict[str, ReplicatedJob] = {}
    ignored = ["failurePolicy.rules"] if failure_policy.get("rules") else []
    for each in jobset["replicatedJobs"]:
        name, batch = each["name"], each["template"]["spec"]
        limit = batch.get("backoffLimit")
        if restarts := failure_policy.get("maxRestarts"):
            limit = ((DEFAULT_BACKOFF_LIMIT if limit is None else limit) + 1) * (restarts + 1) - 1
        targets = (target for target in runtimes.injection_targets(runtime) if target["jobName"] == name)
        containers = [container for target in targets for container in target["containerNames"]]
        if role_of(each) == "trainer" and "torch" in runtime.get("mlPolicy", ()):
            containers.append(trainer.NODE)
        awaited = dict.fromkeys(jobs if is_in_order else (), "Ready")
        awaited |= {dependency["name"]: dependency["status"] for dependency in each.get("dependsOn", ())}
        jobs[name] = ReplicatedJob(awaited, limit, tuple(containers))
        ignored += [f"{field} of job {name}" for field in schema.IGNORED_JOB_FIELDS if field in batch]
    claims = [
        (claim, policy.get("retentionPolicy", {}).get("whenDeleted") == "Retain")
        for policy in jobset.get("volumeClaimPolicies", ())
        for claim in policy.get("templates", ())
    ]
    return TrainerFeatures(
        jobs=jobs,
        num_nodes=spec.get("trainer", {}).get("numNodes") or runtime.get("mlPolicy", {}).get("numNodes", 1),
        subdomain=(network.get("subdomain") or job.name) if network.get("enableDNSHostnames", True) else "",
        publishes_unready=network.get("publishNotReadyAddresses", True),
        claims={claim["metadata"]["name"]: claim for claim, _ in claims},
        retained_claims=frozenset(claim["metadata"]["name"] for claim, is_retained in claims if is_retained),
        ttl_seconds=jobset.get("ttlSecondsAfterFinished"),
        ignored=tuple(ignored),
    )


def _roles(job: Job, jobset: Manifest, features: TrainerFeatures) -> dict[str, Role]:
    """Return a role for each replicated job, or raise InvalidJob if its pods could not be created."""
    shared = {}
    if coordinator := jobset.get("coordinator"):
        host = trainer.host_name(job.name, coordinator["replicatedJob"], coordinator.get("podIndex", 0))
        shared[_COORDINATOR] = f"{host}.{features.subdomain or job.name}"
    roles = {}
    for number, each in enumerate(jobset["replicatedJobs"]):
        mounted = {
            mount["name"]
            for container in runtimes.containers_of(each, "initContainers", "containers").values()
            for mount in container.get("volumeMounts", ())
        }
        volumes = [
            {"name": name, "persistentVolumeClaim": {"claimName": trainer.claim_name(job.name, name)}}
            for name in features.claims
            if name in mounted
        ]
        metadata = {
            "labels": shared | {MAIN_CONTAINER_LABEL: main_container(each)["name"]},
            "annotations": shared,
        }
        added = {"metadata": metadata, "spec": {"volumes": volumes} if volumes else {}}
        template = strategic_merge(pod_template(each), added)
        check_template(f"{runtimes.JOBS_FIELD}[{number}].template.spec.template", template)
        policy = template["spec"].pop("restartPolicy", "OnFailure")
        # The planner itself starts any other job's pod again, so that the last one keeps its log.
        name, policy = (WORKER, policy) if role_of(each) == "trainer" else (each["name"], "Never")
        roles[name] = Role(
            name, each["template"]["spec"].get("parallelism", 1), policy, template, each["name"]
        )
    return roles


def _read_size(job: Job, num_nodes: int) -> tuple[int, ElasticPolicy | None]:
    """Return the job's present size and its elastic range, from its annotations."""
    given = {}
    for key in _SIZE_ANNOTATIONS:
        if (text := job.annotations.get(key)) is None:
            continue
        field = f"metadata.annotations.{key}"
        if not (re.fullmatch(r"[1-9][0-9]{0,4}", text) and int(text) <= MAX_REPLICAS):
            raise InvalidJob(field, f'is {text[:60]!r}; use a number of pods from "1" to "{MAX_REPLICAS}"')
        if int(text) > num_nodes and kueue.is_submitted(job):
            raise InvalidJob(
                field, f"is {text}, but Kueue admits only numNodes pods; use {num_nodes} or less"
            )
        given[key] = int(text)
    size = given.pop(trainer.NODES_ANNOTATION, num_nodes)
    if not given:
        return size, None
    fewest, most = (given.get(key, num_nodes) for key in _SIZE_ANNOTATIONS[1:])
    if not fewest <= size <= most:
        key = trainer.MIN_NODES_ANNOTATION if size < fewest else trainer.MAX_NODES_ANNOTATION
        fix = f"use {size} or {'less' if size < fewest else 'more'}"
        raise InvalidJob(f"metadata.annotations.{key}", f"leaves out the job's size of {size}; {fix}")
    return size, ElasticPolicy(fewest, most)


def _is_supervised(job: Job, worker: Role, elastic: ElasticPolicy | None) -> bool:
    choice, has_command = (
        job.annotations.get(SUPERVISE_ANNOTATION),
        bool(worker.main_container.get("command")),
    )
    if not has_command and (choice == "true" or elastic or job.status.supervision):
        raise InvalidJob(
            "spec.trainer.command", "is missing, and an image's entry point cannot be supervised; add it"
        )
    if choice == "false" and elastic:
        field = f"metadata.annotations.{SUPERVISE_ANNOTATION}"
        raise InvalidJob(field, "is false, and only a supervised job can be elastic; remove it")
    return has_command and (choice != "false" or job.status.supervision is not None)


def _ranks_per_node(spec: Manifest, worker: Role) -> str:
    if given := spec.get("trainer", {}).get("numProcPerNode"):
        return str(given)
    resources = worker.main_container.get("resources", {})
    amounts = {
        name: amount
        for side in ("limits", "requests")
        for name, text in resources.get(side, {}).items()
        if (amount := parse_quantity(text)) > 0
    }
    return "auto" if any("gpu" in name.lower() for name in amounts) else str(math.ceil(amounts.get("cpu", 1)))


def _torchtune_arguments(
    job: Job, spec: Manifest, runtime: Manifest, worker: Role, features: TrainerFeatures, ranks: str
) -> list[str]:
    [original] = (
        each for each in runtime["template"]["spec"]["replicatedJobs"] if each["name"] == worker.key
    )
    count = int(ranks) if ranks.isdecimal() else worker.gpus
    words = torchtune.recipe_arguments(
        runtime_ref(spec).name,
        main_container(original).get("command", ()),
        worker.main_container.get("args", ()),
        nodes=worker.replicas,
        ranks=count,
    )
    address = f"{trainer.host_name(job.name, worker.key, 0)}.{features.subdomain}:{trainer.PORT}"
    return words if worker.replicas == count == 1 else [f"--rdzv_endpoint={address}", *words]


def _scheduling_policy(runtime: Manifest, template: Manifest, worker: Role) -> Manifest:
    policy = runtime.get("podGroupPolicy", {})
    if "volcano" in policy:
        return {
            "queue": template.get("metadata", {}).get("annotations", {}).get(_VOLCANO_QUEUE),
            "priorityClass": worker.pod_spec.get("priorityClassName"),
            "networkTopology": policy["volcano"].get("networkTopology"),
        }
    if "coscheduling" in policy:
        return {"scheduleTimeoutSeconds": policy["coscheduling"].get("scheduleTimeoutSeconds") or 60}
    return {}


def _check_host_names(job: Job) -> None:
    sizes = {role.key: role.replicas for role in job.all_roles}
    if job.elastic:
        sizes[job.roles[WORKER].key] = job.elastic.max_replicas
    room = MAX_LABEL_LENGTH - max(len(trainer.host_name("", name, size - 1)) for name, size in sizes.items())
    if len(job.name) > room:
        raise InvalidJob(
            "metadata.name",
            f"has {len(job.name)} characters, too many for its pods' names; use at most {room}",
        )
