"""The schema of KubeDL's PyTorchJob, which both the manifest validation and the CRD use."""

from torchrelay.dialects.kubedl import API_VERSION
from torchrelay.dialects.schema import (
    MAX_REPLICAS,
    POLICY_FIELDS,
    ROLE,
    fields,
    manifest_schema,
    map_of,
    number,
    text,
)
from torchrelay.model.schema import Schema


def _foreign(description: str) -> Schema:
    return {"description": description, "x-kubernetes-preserve-unknown-fields": True}


_ROLE = fields(
    "The pods of one role.",
    {
        "replicas": number("How many pods. Default: 1.", maximum=MAX_REPLICAS),
        "restartPolicy": ROLE["properties"]["restartPolicy"]
        | {"description": "Default: ExitCode for the Master, OnFailure for Workers, else Always."},
        "template": ROLE["properties"]["template"],
        "spotReplicaSpec": fields(
            "Settings for the role's highest indexes.",
            {
                "spotReplicaNumber": number("How many of them."),
                "priorityClassName": text("Their priority class."),
                "labels": map_of("More labels for them.", text("A value.")),
            },
        ),
    },
    required=["template"],
)

_MOUNT_PATH = text("Where containers find it.")

_MODEL_VERSION = fields(
    "Where the model is written. Containers find the directory in KUBEDL_MODEL_PATH.",
    {
        "modelName": text("The model's name."),
        "createdBy": text("Its maker."),
        "imageRepo": text("No image is built: that is the work of KubeDL's ModelVersion controller."),
        "imageTag": text("As imageRepo."),
        "storage": fields(
            "One kind of storage.",
            {
                "localStorage": fields(
                    "A directory on each node. status.modelOutputNode names the Master's.",
                    {"path": text("The directory."), "mountPath": _MOUNT_PATH, "nodeName": text("Unused.")},
                    required=["path"],
                ),
                "nfs": fields(
                    "An NFS export.",
                    {"server": text("Its host."), "path": text("Its path."), "mountPath": _MOUNT_PATH},
                    required=["server", "path"],
                ),
                "AWSEfs": _foreign("Refused: use nfs, or a claim in the templates."),
            },
        ),
    },
)

MANIFEST = manifest_schema(
    "A distributed PyTorch training job, in KubeDL's form.",
    API_VERSION,
    {
        "pytorchReplicaSpecs": map_of("The job's roles: Master, Worker and AIMaster.", _ROLE),
        **POLICY_FIELDS,
        "schedulingPolicy": fields(
            "Settings for a gang scheduler.",
            {
                "minAvailable": number("Pods that must be placed together. Default: all."),
                "priority": number("For KubeDL's own queue, and so unused.", -(2**31)),
                "priorityClassName": text("The gang's priority class."),
                "queue": text("The scheduler's queue."),
            },
        ),
        "modelVersion": _MODEL_VERSION,
        "cronPolicy": _foreign("Refused: the work of KubeDL's Cron controller. Use a CronJob."),
        "cacheBackend": _foreign("Refused: the work of KubeDL's CacheBackend controller. Mount a claim."),
    },
)
