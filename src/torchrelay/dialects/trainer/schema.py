"""The schemas of a TrainJob and of a runtime, which both the manifest validation and the CRDs use.

Every field has a type, even one that we refuse or ignore: one object that Kueue cannot decode stops its
watch of them all.
"""

from torchrelay.dialects import trainer
from torchrelay.dialects.kubeflow import MULTIKUEUE
from torchrelay.dialects.schema import MAX_REPLICAS, MAX_SECONDS, fields, flag, list_of, number, text
from torchrelay.model.schema import Schema

_METADATA = {"$ref": "ObjectMeta"}
_IMMUTABLE = {"x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "cannot be changed"}]}
_IGNORED = "It has no effect."


def _fixed_presence(*paths: str) -> Schema:
    """Return rules against adding or removing these fields, as a field's own rule sees only its value."""

    def has(root: str, path: str) -> str:
        parts = path.split(".")
        return " && ".join(f"has({root}.{'.'.join(parts[: end + 1])})" for end in range(len(parts)))

    rules = [
        {"rule": f"({has('self', path)}) == ({has('oldSelf', path)})", "message": f"{path} cannot be changed"}
        for path in paths
    ]
    return {"x-kubernetes-validations": rules}


def _many(description: str, kubernetes_type: str) -> Schema:
    return list_of(description, {"$ref": kubernetes_type})


def _texts(description: str) -> Schema:
    return list_of(description, {"type": "string"})


def _seconds(description: str) -> Schema:
    return number(description, 1, format="int64", maximum=MAX_SECONDS)


def _template(description: str, spec: Schema, *required: str) -> Schema:
    rules = {"required": list(required)} if required else {}
    return fields(description, {"metadata": _METADATA, "spec": spec}, **rules)


def _words(description: str) -> Schema:
    """Return the schema of a command. The API server estimates a rule's cost from these bounds."""
    return list_of(description, {"type": "string", "maxLength": 1 << 20}) | {"maxItems": 128} | _IMMUTABLE


def _initializer(what: str) -> Schema:
    return fields(
        f"Settings for the runtime's {what}-initializer.",
        {
            "storageUri": text(f"Where the {what} is, as its STORAGE_URI.", **_IMMUTABLE),
            "env": _many("More variables.", "EnvVar"),
            "secretRef": {"$ref": "LocalObjectReference", "description": "A Secret with more variables."},
        },
    )


_CONTAINER_PATCH = fields(
    "Additions to one of the runtime's containers.",
    {
        "name": text("Its name."),
        "env": _many("Merged by name.", "EnvVar"),
        "volumeMounts": _many("Merged by mountPath.", "VolumeMount"),
        "securityContext": {"$ref": "SecurityContext"},
    },
    required=["name"],
)
_POD_PATCH = fields(
    "Changes to the pod's spec.",
    {
        "serviceAccountName": text("Replaces the runtime's."),
        "terminationGracePeriodSeconds": number("Replaces the runtime's.", format="int64"),
        "volumes": _many("Merged by name.", "Volume"),
        "imagePullSecrets": _many("Merged by name.", "LocalObjectReference"),
        "securityContext": {"$ref": "PodSecurityContext"},
        "containers": list_of("Merged by name.", _CONTAINER_PATCH),
        "initContainers": list_of("Merged by name.", _CONTAINER_PATCH),
        "nodeSelector": {"type": "object", "additionalProperties": {"type": "string"}},
        "affinity": {"$ref": "Affinity"},
        "tolerations": _many("Replaces the runtime's list.", "Toleration"),
        "schedulingGates": _many("Merged by name.", "PodSchedulingGate"),
    },
)
_JOB_PATCH = fields(
    "Changes to one replicated job.",
    {
        "name": text("Its name."),
        "template": _template(
            "Its Job.", fields("The Job's spec.", {"template": _template("Its pods.", _POD_PATCH)})
        ),
    },
    required=["name"],
)
_JOBSET_PATCH = fields("Its spec.", {"replicatedJobs": list_of("Merged by name.", _JOB_PATCH)})
_PATCH = fields(
    "One manager's changes to the runtime.",
    {
        "manager": text("Who owns this entry, such as example.com/team."),
        "time": text(_IGNORED, format="date-time"),
        "trainingRuntimeSpec": fields(
            "The changes.", {"template": _template("To the JobSet.", _JOBSET_PATCH)}
        ),
    },
    required=["manager"],
)

JOB_SPEC = fields(
    "The training to run.",
    {
        "runtimeRef": fields(
            "The runtime that this job starts from.",
            {
                "name": text("Its name."),
                "apiGroup": text("Its API group.", enum=[trainer.GROUP], default=trainer.GROUP),
                "kind": text("Its kind.", enum=list(trainer.RUNTIME_KINDS), default=trainer.CLUSTER_RUNTIME),
            },
            required=["name"],
            **_IMMUTABLE,
        ),
        "trainer": fields(
            "Settings for the runtime's container 'node'.",
            {
                "image": text("Replaces the runtime's.", **_IMMUTABLE),
                "command": _words("Replaces the runtime's."),
                "args": _words("Replaces the runtime's."),
                "env": _many("Merged by name.", "EnvVar"),
                "numNodes": number("Pods. Default: the runtime's.", 1, maximum=MAX_REPLICAS, **_IMMUTABLE),
                "numProcPerNode": number(
                    "Ranks in each pod. Default: one for each GPU, or else each CPU.",
                    1,
                    maximum=9999,
                    **_IMMUTABLE,
                ),
                "resourcesPerNode": {"$ref": "ResourceRequirements", "description": "Merged by resource."},
            },
        ),
        "initializer": fields(
            "What to fetch before training.", {what: _initializer(what) for what in ("dataset", "model")}
        ),
        "runtimePatches": list_of("Changes to the runtime, applied in order.", _PATCH),
        "suspend": flag("While true, the job has no running pods.", default=False),
        "activeDeadlineSeconds": _seconds("Fail the job this long after it starts or resumes.") | _IMMUTABLE,
        "managedBy": text(
            "The controller that runs the job.",
            enum=[trainer.OUR_MANAGER, MULTIKUEUE],
            default=trainer.OUR_MANAGER,
            **_IMMUTABLE,
        ),
    },
    required=["runtimeRef"],
    **_fixed_presence(
        "activeDeadlineSeconds", "trainer.numNodes", "trainer.numProcPerNode", "trainer.resourcesPerNode"
    ),
)

_POD_FAILURE_RULE = fields(
    _IGNORED,
    {
        "action": text(_IGNORED),
        "onExitCodes": fields(
            _IGNORED,
            {
                "containerName": text(_IGNORED),
                "operator": text(_IGNORED),
                "values": list_of(_IGNORED, number(_IGNORED, -(2**31))),
            },
        ),
        "onPodConditions": list_of(
            _IGNORED, fields(_IGNORED, {"type": text(_IGNORED), "status": text(_IGNORED)})
        ),
    },
)
_SUCCESS_RULE = fields(_IGNORED, {"succeededCount": number(_IGNORED), "succeededIndexes": text(_IGNORED)})
IGNORED_JOB_FIELDS = {
    "activeDeadlineSeconds": _seconds(_IGNORED),
    "backoffLimitPerIndex": number(_IGNORED),
    "maxFailedIndexes": number(_IGNORED),
    "podFailurePolicy": fields(_IGNORED, {"rules": list_of(_IGNORED, _POD_FAILURE_RULE)}),
    "podReplacementPolicy": text(_IGNORED),
    "successPolicy": fields(_IGNORED, {"rules": list_of(_IGNORED, _SUCCESS_RULE)}),
    "ttlSecondsAfterFinished": number(_IGNORED),
}
_BATCH_JOB = fields(
    "The Job's spec.",
    {
        "template": {"$ref": "PodTemplateSpec", "description": "Its pods."},
        "parallelism": number("How many pods, in a job other than the trainer.", 1, maximum=MAX_REPLICAS),
        "completions": number("The same as parallelism.", 1, maximum=MAX_REPLICAS),
        "completionMode": text("Pods always have an index.", enum=["Indexed", "NonIndexed"]),
        "backoffLimit": number("Failures to allow."),
        **IGNORED_JOB_FIELDS,
    },
    required=["template"],
)
_DEPENDENCY = fields(
    "An earlier job.",
    {"name": text("Its name."), "status": text("What to wait for.", enum=["Ready", "Complete"])},
    required=["name", "status"],
)
_REPLICATED_JOB = fields(
    "The trainer, an initializer or another job.",
    {
        "name": text("Its name."),
        "groupName": text(_IGNORED),
        "replicas": number("It must be 1.", default=1),
        "dependsOn": list_of("It has no pod until these have come this far.", _DEPENDENCY),
        "template": _template("Its Job.", _BATCH_JOB, "spec"),
    },
    required=["name", "template"],
)
_FAILURE_RULE = fields(
    _IGNORED,
    {
        "name": text(_IGNORED),
        "action": text(_IGNORED),
        "onJobFailureReasons": _texts(_IGNORED),
        "onJobFailureMessagePatterns": _texts(_IGNORED),
        "targetReplicatedJobs": _texts(_IGNORED),
    },
)
_CLAIM = _template("A PersistentVolumeClaim.", {"$ref": "PersistentVolumeClaimSpec"}, "metadata", "spec")
_CLAIM["properties"] |= {"apiVersion": text(_IGNORED), "kind": text(_IGNORED), "status": fields(_IGNORED, {})}
_CLAIM_POLICY = fields(
    "Claims that a job's pods share.",
    {
        "templates": list_of("Each gives a claim <template>-<job>, and a volume <template>.", _CLAIM),
        "retentionPolicy": fields(
            "What becomes of them.",
            {"whenDeleted": text("When the job is deleted. Default: Delete.", enum=["Delete", "Retain"])},
        ),
    },
)
_JOBSET = fields(
    "The jobs, and what they share.",
    {
        "replicatedJobs": list_of("The jobs.", _REPLICATED_JOB),
        "network": fields(
            "The pods' DNS names.",
            {
                "enableDNSHostnames": flag("Whether they have any. Default: true."),
                "publishNotReadyAddresses": flag("Whether unready pods have. Default: true."),
                "subdomain": text("The headless Service. Default: the job's name."),
            },
        ),
        "successPolicy": fields(
            "It must let the trainer decide.",
            {
                "operator": text("Default: All.", enum=["All", "Any"]),
                "targetReplicatedJobs": _texts("Default: all."),
            },
        ),
        "failurePolicy": fields(
            "More tries.",
            {
                "maxRestarts": number("How often a job gets its backoffLimit anew."),
                "restartStrategy": text(_IGNORED),
                "rules": list_of(_IGNORED, _FAILURE_RULE),
            },
        ),
        "startupPolicy": fields(
            "The order of the jobs.",
            {"startupPolicyOrder": text("InOrder waits for each to be ready.", enum=["AnyOrder", "InOrder"])},
        ),
        "coordinator": fields(
            "The pod whose address all pods get as a label and an annotation.",
            {"replicatedJob": text("Its job."), "jobIndex": number("0."), "podIndex": number("Its index.")},
            required=["replicatedJob"],
        ),
        "suspend": flag(_IGNORED),
        "managedBy": text(_IGNORED),
        "ttlSecondsAfterFinished": number("Delete the pods this long after the job finishes."),
        "volumeClaimPolicies": list_of("Claims to create for each job.", _CLAIM_POLICY),
    },
    required=["replicatedJobs"],
)

_REFUSED = "A job of this policy is refused."
OTHER_POLICIES = {
    "mpi": fields(
        _REFUSED,
        {
            "numProcPerNode": number(_REFUSED),
            "mpiImplementation": text(_REFUSED),
            "sshAuthMountPath": text(_REFUSED),
            "runLauncherAsNode": flag(_REFUSED),
        },
    ),
    "flux": fields(_REFUSED, {"numProcPerNode": number(_REFUSED)}),
    "jax": fields(_REFUSED, {}),
    "xgboost": fields(_REFUSED, {}),
}
_INJECTION_TARGET = fields(
    "Containers of one job.",
    {"jobName": text("The job."), "containerNames": _texts("Its containers or init containers.")},
    required=["jobName", "containerNames"],
)
_INJECTION = fields("Who else gets the PET_* variables.", {"targets": list_of("By job.", _INJECTION_TARGET)})
_TOPOLOGY = fields(
    "Passed on to the PodGroup.",
    {
        "mode": text("hard or soft."),
        "highestTierAllowed": number("The widest tier."),
        "highestTierName": text("The same, by name."),
    },
)
RUNTIME_SPEC = fields(
    "What TrainJobs start from.",
    {
        "mlPolicy": fields(
            "The framework.",
            {
                "numNodes": number("Pods that train. Default: 1.", 1, maximum=MAX_REPLICAS),
                "torch": fields(
                    "Gives the trainer torchrun's PET_* variables.", {"envInjection": _INJECTION}
                ),
                **OTHER_POLICIES,
            },
        ),
        "podGroupPolicy": fields(
            "Settings for the operator's gang scheduler.",
            {
                "coscheduling": fields(
                    "For scheduler-plugins.",
                    {"scheduleTimeoutSeconds": number("How long it waits for the whole gang. Default: 60.")},
                ),
                "volcano": fields("For Volcano.", {"networkTopology": _TOPOLOGY}),
            },
        ),
        "template": _template("A JobSet. None is created: the operator makes its pods.", _JOBSET, "spec"),
    },
    required=["template"],
)

_CONDITION = fields(
    "One state.",
    {
        "type": text("Suspended, Complete or Failed."),
        "status": text("True or False."),
        "reason": text("The cause, for programs."),
        "message": text("The cause, for people."),
        "lastTransitionTime": text("Since when.", format="date-time"),
        "observedGeneration": number(_IGNORED, format="int64"),
    },
)
_JOB_COUNTS = {
    state: number(f"1 if it counts as {state}, and otherwise 0.")
    for state in ("ready", "succeeded", "failed", "active", "suspended")
}
_METRIC = fields("One logged number.", {"name": text("Its name."), "value": text("Its latest value.")})
STATUS = fields(
    "The job's state. The PyTorchJob of the same name has the details.",
    {
        "conditions": list_of("There is none while the job waits or runs.", _CONDITION),
        "jobsStatus": list_of(
            "The runtime's jobs.", fields("One job.", {"name": text("Its name."), **_JOB_COUNTS})
        ),
        "trainerStatus": fields(
            "The training's progress.",
            {
                "progressPercentage": number("From 0 to 100.", maximum=100),
                "estimatedRemainingSeconds": number("The time left at the present speed."),
                "metrics": list_of("The step, the speed and what the script logs.", _METRIC),
                "lastUpdatedTime": text("When these last changed.", format="date-time"),
            },
        ),
    },
)


def object_schema(description: str, spec: Schema) -> Schema:
    properties = {
        "apiVersion": text(trainer.API_VERSION),
        "kind": text("The kind."),
        "metadata": _METADATA,
        "spec": spec,
        "status": {},
    }
    return fields(description, properties, required=["metadata", "spec"])


MANIFEST = object_schema(
    "A distributed training job, made from a runtime.",
    # `runtime` is in no CRD. It holds the runtime's spec wherever a job is read.
    JOB_SPEC | {"properties": JOB_SPEC["properties"] | {"runtime": {}}},
)
