"""The schema of Kubeflow's PyTorchJob, which both the manifest validation and the CRD use."""

from torchrelay.dialects.kubeflow import API_VERSION, MULTIKUEUE, OUR_MANAGER
from torchrelay.dialects.schema import (
    POLICY_FIELDS,
    ROLE,
    fields,
    flag,
    list_of,
    manifest_schema,
    map_of,
    number,
    text,
)

_RUN_POLICY = fields(
    "When the job stops, and what is left of it.",
    {
        **POLICY_FIELDS,
        "suspend": flag("While true, the job has no pods.", default=False),
        "managedBy": text(
            "The controller that runs the job. It cannot be changed.", enum=[OUR_MANAGER, MULTIKUEUE]
        ),
        "schedulingPolicy": fields(
            "Settings for a gang scheduler.",
            {
                "minAvailable": number("Pods that must be placed together. Default: all."),
                "queue": text("The scheduler's queue. Once set, it cannot be changed."),
                "minResources": map_of("Resources that the gang needs to start.", {"format": "quantity"}),
                "priorityClass": text("The gang's priority class."),
                "scheduleTimeoutSeconds": number("How long the scheduler waits for the whole gang."),
            },
        ),
    },
    # kubeflow-training cannot read a job that has no runPolicy.
    default={},
)

_ELASTIC_POLICY = fields(
    "Settings for torchrun's elastic mode, passed as PET_* variables.",
    {
        "minReplicas": number("Fewest Workers to train with. Default: maxReplicas.", 1),
        "maxReplicas": number("Most Workers to train with. Default: minReplicas, or the Workers.", 1),
        "rdzvBackend": text("The rendezvous backend. Default: c10d.", enum=["c10d", "etcd", "etcd-v2"]),
        "rdzvHost": text("The rendezvous host. Default: Worker 0."),
        "rdzvPort": number("The rendezvous port. Default: the Worker's pytorchjob-port.", 1, maximum=65535),
        "rdzvId": text("The rendezvous id."),
        "rdzvConf": list_of(
            "More rendezvous settings.",
            fields("One setting.", {"key": text("Its name."), "value": text("Its value.")}),
        ),
        "standalone": flag("Let each pod hold its own rendezvous."),
        "nProcPerNode": number("Deprecated: use spec.nprocPerNode.", 1),
        "maxRestarts": number("How often torchrun restarts its processes."),
        "metrics": list_of("autoscaling/v2 metrics to scale the Workers by.", {"$ref": "MetricSpec"}),
    },
)

MANIFEST = manifest_schema(
    "A distributed PyTorch training job. With the annotation 'torchrelay/supervise: \"true\"', its ranks "
    "are watched, and restarted together in their pods when one fails.",
    API_VERSION,
    {
        "pytorchReplicaSpecs": map_of("The job's roles: Master, Worker or both.", ROLE),
        "nprocPerNode": {
            "x-kubernetes-int-or-string": True,
            "description": "Processes in each pod, for torchrun: a number, auto, cpu or gpu. Default: auto.",
        },
        "runPolicy": _RUN_POLICY,
        "elasticPolicy": _ELASTIC_POLICY,
        **{
            name: field | {"description": f"The older spelling of runPolicy.{name}. Give one or the other."}
            for name, field in POLICY_FIELDS.items()
        },
    },
)
