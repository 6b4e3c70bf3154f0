"""The fields of a PyTorchJob. The manifest reader and the CRD both come from here."""

from typing import Any

from torchrelay.dialects.kubeflow.names import MULTIKUEUE, OUR_MANAGER
from torchrelay.model.schema import Schema

MAX_REPLICAS = 10_000
MAX_SECONDS = 2**31 - 1


def _text(description: str, **rules: Any) -> Schema:
    return {"type": "string", "description": description, **rules}


def _number(description: str, minimum: int = 0, **rules: Any) -> Schema:
    return {"type": "integer", "format": "int32", "description": description, "minimum": minimum, **rules}


def _flag(description: str, **rules: Any) -> Schema:
    return {"type": "boolean", "description": description, **rules}


def _time(description: str) -> Schema:
    return _text(description, format="date-time")


def _fields(description: str, properties: dict[str, Schema], **rules: Any) -> Schema:
    return {"type": "object", "description": description, "properties": properties, **rules}


def _list(description: str, item: Schema) -> Schema:
    return {"type": "array", "description": description, "items": item}


def _map(description: str, value: Schema) -> Schema:
    return {"type": "object", "description": description, "additionalProperties": value}


POLICY_FIELDS = {
    "cleanPodPolicy": _text(
        "Which pods to delete when the job finishes. Default: None.", enum=["None", "Running", "All"]
    ),
    "ttlSecondsAfterFinished": _number("Delete the job this long after it finishes. Default: keep it."),
    "activeDeadlineSeconds": _number(
        "Fail the job this long after it starts or resumes.", format="int64", maximum=MAX_SECONDS
    ),
    "backoffLimit": _number("Container restarts and pod failures to allow. Default: no limit."),
}
"""The older operator has these directly under `spec`, the newer under `spec.runPolicy`."""

_RUN_POLICY = _fields(
    "When the job stops, and what is left of it.",
    {
        **POLICY_FIELDS,
        "suspend": _flag("While true, the job has no pods.", default=False),
        "managedBy": _text("The controller that runs the job.", enum=[OUR_MANAGER, MULTIKUEUE]),
        "schedulingPolicy": _fields(
            "Settings for a gang scheduler.",
            {
                "minAvailable": _number("Pods that must be placed together. Default: all."),
                "queue": _text("The scheduler's queue."),
                "minResources": _map("Resources that the gang needs to start.", {"format": "quantity"}),
                "priorityClass": _text("The gang's priority class."),
                "scheduleTimeoutSeconds": _number("How long the scheduler waits for the whole gang."),
            },
        ),
    },
    # kubeflow-training cannot read a job that has no runPolicy.
    default={},
)

_ELASTIC_POLICY = _fields(
    "Settings for torchrun's elastic mode, passed as PET_* variables.",
    {
        "minReplicas": _number("Fewest Workers to train with. Default: maxReplicas.", 1),
        "maxReplicas": _number("Most Workers to train with. Default: minReplicas, or the Workers.", 1),
        "rdzvBackend": _text("The rendezvous backend. Default: c10d.", enum=["c10d", "etcd", "etcd-v2"]),
        "rdzvHost": _text("The rendezvous host. Default: Worker 0."),
        "rdzvPort": _number("The rendezvous port. Default: the Worker's pytorchjob-port.", 1, maximum=65535),
        "rdzvId": _text("The rendezvous id."),
        "rdzvConf": _list(
            "More rendezvous settings.",
            _fields("One setting.", {"key": _text("Its name."), "value": _text("Its value.")}),
        ),
        "standalone": _flag("Let each pod hold its own rendezvous."),
        "nProcPerNode": _number("Deprecated: use spec.nprocPerNode.", 1),
        "maxRestarts": _number("How often torchrun restarts its processes."),
        "metrics": _list("autoscaling/v2 metrics to scale the Workers by.", {"$ref": "MetricSpec"}),
    },
)

ROLE = _fields(
    "The pods of one role.",
    {
        "replicas": _number("How many pods. Default: 1.", 1, maximum=MAX_REPLICAS),
        "restartPolicy": _text(
            "What follows a container's exit. Default: OnFailure.",
            enum=["Always", "OnFailure", "Never", "ExitCode"],
        ),
        "template": {"$ref": "PodTemplateSpec", "description": "The pod. Container 'pytorch' trains."},
    },
    required=["template"],
)

SPEC = _fields(
    "The training to run.",
    {
        "pytorchReplicaSpecs": _map("The job's roles: Master, Worker or both.", ROLE),
        "nprocPerNode": {
            "x-kubernetes-int-or-string": True,
            "description": "Processes in each pod, for torchrun: a number, auto, cpu or gpu. Default: auto.",
        },
        "runPolicy": _RUN_POLICY,
        "elasticPolicy": _ELASTIC_POLICY,
        **POLICY_FIELDS,
    },
    required=["pytorchReplicaSpecs"],
)

_CONDITION = _fields(
    "One state that the job is or was in.",
    {
        "type": _text("Created, Running, Restarting, Suspended, Succeeded or Failed."),
        "status": _text("True or False."),
        "reason": _text("The cause, for programs."),
        "message": _text("The cause, for people."),
        "lastUpdateTime": _time("When this entry was written."),
        "lastTransitionTime": _time("When its status last changed."),
    },
    required=["type", "status"],
)

_CAUSE = _fields(
    "Why an attempt ended, or why none could start.",
    {
        "kind": _text("Such as Exception, Signal, OutOfMemory, Hang, Evicted or NodeLost."),
        "message": _text("The cause, for people."),
        "attempt": _number("The attempt that it ended."),
        "rank": _number("The rank at fault."),
        "pod": _text("Its pod."),
        "node": _text("Its node."),
        "exitCode": _number("Its exit code.", -(2**31)),
        "signal": _text("The signal that killed it."),
        "error": _text("Its exception."),
        "place": _text("The file and line that raised it."),
        "traceback": _text("The end of its traceback, stack or error output."),
    },
)

_ATTEMPT = _fields(
    "The newest attempt: one membership of the group.",
    {
        "number": _number("From 1."),
        "members": _text("Its pods in rank order, by UID prefix."),
        "ranksPerPod": _list("One number if all pods have the same.", _number("A count.")),
        "masterHost": _text("Rank 0's address."),
        "masterPort": _number("The port of its store."),
        "startedAt": _time("When it was assigned."),
        "coldReason": _text("Why its ranks start cold, if they do."),
        "stepToBeat": _number("The highest step of earlier attempts.", format="int64"),
        "succeeded": _text("The members whose ranks have all exited 0, such as 0-3,7."),
        "released": _text("The members whose pods are known to be leaving."),
        "handoverUntil": _time("How long it may run on while a leaving pod's replacement starts."),
        "stoppedAt": _time("When it was told to stop. From then on it cannot succeed."),
        "graceSeconds": _number("How long its ranks may take to stop."),
        "cause": _CAUSE,
        "endedAt": _time("When its last process in reach had gone."),
    },
)

_SUPERVISION = _fields(
    "A supervised job's attempts.",
    {
        "credential": _text("The SHA-256 of its agents' token."),
        "attempt": _ATTEMPT,
        "lastCause": _CAUSE,
        "retriesUsed": _number("What counts against backoffLimit. An hour of progress clears it."),
        "progressSeconds": _number("Progress of ended attempts since a retry was last used."),
        "idleRestarts": _number("Restarts in a row with no progress."),
        "podRound": _number("How often pods have failed outside an attempt."),
        "notBefore": _time("The end of a back-off."),
        "spareFailures": _number("Failures of pods that the job can train without."),
        "refillAt": _time("When the next such pod may be made."),
        "waitingSince": _time("Since when the group has been assembling."),
        "avoidedNodes": _map("Nodes that new pods keep off.", _time("Until when.")),
        "step": _number("The highest step reported.", format="int64"),
        "savedStep": _number("The step of the last checkpoint reported.", format="int64"),
        "stepRecordedAt": _time("When these two were written."),
    },
)

STATUS = _fields(
    "What has become of the job.",
    {
        "conditions": _list("The last entry is the job's state.", _CONDITION),
        "replicaStatuses": _map(
            "Pod counts by role.",
            _fields(
                "The pods of one role.",
                {
                    "active": _number("Running pods."),
                    "succeeded": _number("Pods that succeeded."),
                    "failed": _number("Pods that failed or are being deleted."),
                    "activeIndexes": _text("The running replicas, such as 0-3,7."),
                    "succeededIndexes": _text("The replicas that succeeded, and will not run again."),
                    "selector": _text("The label selector of the role's pods."),
                },
            ),
        ),
        "startTime": _time("When the job started or last resumed."),
        "completionTime": _time("When the job finished."),
        "lastReconcileTime": _time("Written by Kubeflow's operators only."),
        "retries": _fields(
            "What counts against backoffLimit.",
            {
                "containerRestarts": _number("Containers restarted in place."),
                "podFailures": _number("Pods that failed or were deleted while running."),
                "counted": _map("Restarts already counted, by pod UID prefix.", _number("A count.")),
            },
        ),
        "dismissedPods": _list("Pods being removed, whose end changes nothing.", _text("A UID prefix.")),
        "supervision": _SUPERVISION,
    },
)

MANIFEST = _fields(
    "A distributed PyTorch training job.",
    {
        "apiVersion": _text("kubeflow.org/v1"),
        "kind": _text("PyTorchJob"),
        "metadata": {"$ref": "ObjectMeta"},
        "spec": SPEC,
        "status": {},
    },
    required=["metadata", "spec"],
)
