"""The fields of a job's status, in both dialects."""

from torchrelay.dialects.schema import fields, flag, list_of, map_of, number, text, time
from torchrelay.model.history import Times
from torchrelay.model.schema import Schema

_CONDITION = fields(
    "One state that the job is or was in.",
    {
        "type": text("Created, Running, Restarting, Suspended, Succeeded or Failed; or ReplicaFailure."),
        "status": text("True or False."),
        "reason": text("The cause, for programs."),
        "message": text("The cause, for people."),
        "lastUpdateTime": time("When this entry was written."),
        "lastTransitionTime": time("When its status last changed."),
    },
    required=["type", "status"],
)

_CAUSE = fields(
    "Why an attempt ended, or why none could start.",
    {
        "kind": text("Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost."),
        "message": text("The cause, for people."),
        "attempt": number("The attempt that it ended."),
        "rank": number("The rank at fault."),
        "pod": text("Its pod."),
        "node": text("Its node."),
        "container": text("The container that failed the pod."),
        "exitCode": number("Its exit code.", -(2**31)),
        "signal": text("The signal that killed it."),
        "error": text("Its exception."),
        "place": text("The file and line that raised it."),
        "traceback": text("The end of its traceback, stack or error output."),
        "lostSteps": number("The steps that a planned stop did not save.", format="int64"),
    },
    required=["kind", "message"],
)

_FAILURE = fields(
    "Why the job has failed.",
    {
        "reason": text("Stopped, DeadlineExceeded, BackoffLimitExceeded, PodFailed, Fault or RetriesUsedUp."),
        "message": text("The cause, for people."),
        "pod": text("The pod at fault, in a job that is not supervised."),
        "container": text("Its container that failed."),
        "exitCode": number("That container's exit code.", -(2**31)),
        "podReason": text("Such as OOMKilled, Evicted or Deleted."),
    },
    required=["reason", "message"],
)

_SAVE_FAILURE = fields(
    "A checkpoint that could not be saved.",
    {"step": number("Its step.", format="int64"), "reason": text("Why, in the rank's words.")},
    required=["step"],
)

_ATTEMPT = fields(
    "The newest attempt: one membership of the group.",
    {
        "number": number("From 1."),
        "members": text("Its pods in rank order, by UID prefix."),
        "ranksPerPod": list_of("One number if all pods have the same.", number("A count.")),
        "masterHost": text("Rank 0's address."),
        "masterPort": number("The port of its store."),
        "startedAt": time("When it was assigned."),
        "coldReason": text("Why its ranks start cold, if they do."),
        "stepToBeat": number("The highest step of earlier attempts.", format="int64"),
        "savedBefore": number("The step of the last checkpoint when it started.", format="int64"),
        "succeeded": text("The members whose ranks have all exited 0, such as 0-3,7."),
        "released": text("The members whose pods are known to be leaving."),
        "handoverUntil": time("How long it may run on while a leaving pod's replacement starts."),
        "stoppedAt": time("When it was told to stop. From then on it cannot succeed."),
        "graceSeconds": number("How long its ranks may take to stop."),
        "stalledSince": time("Its last progress, once that is unusually long ago."),
        "cause": _CAUSE,
        "endedAt": time("When its last process in reach had gone."),
    },
    required=["number", "members", "ranksPerPod", "masterHost", "masterPort", "startedAt"],
)


def _times(description: str) -> Schema:
    return map_of(description, {"type": "number", "description": "Seconds of one activity."})


def _excerpts(description: str) -> Schema:
    shared = {"ranks": text("Such as 0-3,7."), "text": text("What they have in common.")}
    return list_of(description, fields("A text of some ranks.", shared, required=list(shared)))


_RECORD = fields(
    "One attempt. Its texts get shorter as it gets older.",
    {
        "number": number("From 1."),
        "startedAt": time("When it was assigned."),
        "pods": number("How many it had."),
        "worldSize": number("How many ranks."),
        "gpus": number("How many its pods held."),
        "cold": flag("Whether its ranks started cold."),
        "seconds": _times("Its time, and the wait before it."),
        "delayedBy": text("Why pods last failed to start in that wait."),
        "firstStep": number("The step that it began from.", format="int64"),
        "lastStep": number("The highest that it reported.", format="int64"),
        "savedStep": number("That of its last checkpoint.", format="int64"),
        "saveFailure": _SAVE_FAILURE,
        "keptFiles": list_of("If it started over, where earlier checkpoints were kept.", text("A path.")),
        "optimizerSteps": number("How many it took, if it reported no steps.", format="int64"),
        "endedAt": time("When it ended."),
        "cause": _CAUSE,
        "endings": _excerpts("How ranks ended."),
        "stacks": _excerpts("Where ranks were in a hang."),
        "tails": _excerpts("The end of ranks' output."),
    },
    required=["number", "startedAt", "pods", "worldSize"],
)

_HISTORY = fields(
    "Where the job's time went. 'torchrelay history' shows it.",
    {
        "bookedUntil": time("All time from the job's creation until then is accounted for."),
        "attempts": list_of("The newest, oldest first.", _RECORD),
        "earlier": fields(
            "The sum of what came before those.",
            {
                "attempts": number("How many."),
                "causes": map_of("By the kind of cause that ended them.", number("A count.")),
                "seconds": _times("Their time."),
                "gpuSeconds": _times("Their time, times their GPUs."),
            },
        ),
        "activity": text(
            "What the job has been doing since bookedUntil. Default: queued.",
            enum=[name for name, _ in Times().items()],
        ),
        "wait": _times("The time since the last attempt."),
    },
    required=["bookedUntil"],
)

_SUPERVISION = fields(
    "A supervised job's attempts.",
    {
        "credential": text("The SHA-256 of its agents' token."),
        "argumentsInVariables": flag("Whether its agents take their arguments from variables."),
        "attempt": _ATTEMPT,
        "lastCause": _CAUSE,
        "retriesUsed": number("What counts against backoffLimit. An hour of progress clears it."),
        "progressSeconds": number("Progress of ended attempts since a retry was last used."),
        "idleRestarts": number("Restarts in a row with no progress."),
        "podRound": number("How often pods have failed outside an attempt."),
        "notBefore": time("The end of a back-off."),
        "spareFailures": number("Failures of pods that the job can train without."),
        "refillAt": time("When the next such pod may be made."),
        "waitingSince": time("Since when the group has been assembling."),
        "avoidedNodes": map_of("Nodes that new pods keep off.", time("Until when.")),
        "faultyNodes": map_of("Nodes with a device fault, which the job keeps off.", time("When it came.")),
        "allowedNodes": map_of("Nodes that it needs in spite of earlier device faults.", time("Since when.")),
        "nodeFaults": number("Faults of nodes since the last lasting progress. The first few cost no retry."),
        "cutOffSince": time("Since when most agents are out of the operator's reach."),
        "reconnectedAt": time("When that last ended."),
        "step": number("The highest step reported.", format="int64"),
        "savedStep": number("The step of the last checkpoint reported.", format="int64"),
        "savedPlace": text("Its path or URL."),
        "savedAt": time("When it was reported."),
        "saveFailure": _SAVE_FAILURE,
        "trainingSince": time("The job's first optimizer step."),
        "divergedAfter": number("The saved step when the training last diverged.", format="int64"),
        "stepRecordedAt": time("When the steps were written."),
        "history": _HISTORY,
    },
)

STATUS = fields(
    "What has become of the job.",
    {
        "conditions": list_of("The last entry is the job's state.", _CONDITION),
        "replicaStatuses": map_of(
            "Pod counts by role.",
            fields(
                "The pods of one role.",
                {
                    "active": number("Running pods."),
                    "succeeded": number("Pods that succeeded."),
                    "failed": number("Pods that failed or are being deleted."),
                    "activeIndexes": text("The running replicas, such as 0-3,7."),
                    "succeededIndexes": text("The replicas that succeeded, and will not run again."),
                    "selector": text("The label selector of the role's pods."),
                },
            ),
        ),
        "startTime": time("When the job started or last resumed."),
        "completionTime": time("When the job finished."),
        "lastReconcileTime": time("Written by Kubeflow's operators only."),
        "retries": fields(
            "What counts against backoffLimit.",
            {
                "containerRestarts": number("Containers restarted in place."),
                "podFailures": number("Pods that failed or were deleted while running."),
                "counted": map_of("Restarts already counted, by pod UID prefix.", number("A count.")),
            },
        ),
        "dismissedPods": list_of("Pods being removed, whose end changes nothing.", text("A UID prefix.")),
        "failure": _FAILURE,
        "codeCommit": text("The commit that the first git sync fetched, and that later pods get too."),
        "supervision": _SUPERVISION,
    },
)
