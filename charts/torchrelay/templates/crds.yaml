{{- /* Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'. */}}
{{- if .Values.crds }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pytorchjobs.kubeflow.org
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: kubeflow.org
  scope: Namespaced
  names:
    kind: PyTorchJob
    listKind: PyTorchJobList
    plural: pytorchjobs
    singular: pytorchjob
  versions:
  - name: v1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: 'A distributed PyTorch training job. With the annotation ''torchrelay/supervise: "true"'', its ranks are watched, and restarted together in their pods when one fails.'
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
          spec:
            type: object
            description: The training to run.
            properties:
              pytorchReplicaSpecs:
                type: object
                description: 'The job''s roles: Master, Worker or both.'
                additionalProperties:
                  type: object
                  description: The pods of one role.
                  properties:
                    replicas:
                      type: integer
                      format: int32
                      description: 'How many pods. Default: 1.'
                      minimum: 1
                      maximum: 10000
                    restartPolicy:
                      type: string
                      description: 'What follows a container''s exit. Default: OnFailure.'
                      enum:
                      - Always
                      - OnFailure
                      - Never
                      - ExitCode
                    template:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      description: The pod. Container 'pytorch' trains. See 'kubectl explain podtemplate.template'.
                  required:
                  - template
                maxProperties: 8
              nprocPerNode:
                x-kubernetes-int-or-string: true
                description: 'Processes in each pod, for torchrun: a number, auto, cpu or gpu. Default: auto.'
              runPolicy:
                type: object
                description: When the job stops, and what is left of it.
                properties:
                  cleanPodPolicy:
                    type: string
                    description: 'Which pods to delete when the job finishes. Default: None.'
                    enum:
                    - None
                    - Running
                    - All
                  ttlSecondsAfterFinished:
                    type: integer
                    format: int32
                    description: 'Delete the job this long after it finishes. Default: keep it.'
                    minimum: 0
                  activeDeadlineSeconds:
                    type: integer
                    format: int64
                    description: Fail the job this long after it starts or resumes.
                    minimum: 0
                    maximum: 2147483647
                  backoffLimit:
                    type: integer
                    format: int32
                    description: 'Container restarts and pod failures to allow. Default: no limit.'
                    minimum: 0
                  suspend:
                    type: boolean
                    description: While true, the job has no pods.
                    default: false
                  managedBy:
                    type: string
                    description: The controller that runs the job. It cannot be changed.
                    enum:
                    - kubeflow.org/training-operator
                    - kueue.x-k8s.io/multikueue
                  schedulingPolicy:
                    type: object
                    description: Settings for a gang scheduler.
                    properties:
                      minAvailable:
                        type: integer
                        format: int32
                        description: 'Pods that must be placed together. Default: all.'
                        minimum: 0
                      queue:
                        type: string
                        description: The scheduler's queue. Once set, it cannot be changed.
                      minResources:
                        type: object
                        description: Resources that the gang needs to start.
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                      priorityClass:
                        type: string
                        description: The gang's priority class.
                      scheduleTimeoutSeconds:
                        type: integer
                        format: int32
                        description: How long the scheduler waits for the whole gang.
                        minimum: 0
                default: {}
              elasticPolicy:
                type: object
                description: Settings for torchrun's elastic mode, passed as PET_* variables.
                properties:
                  minReplicas:
                    type: integer
                    format: int32
                    description: 'Fewest Workers to train with. Default: maxReplicas.'
                    minimum: 1
                  maxReplicas:
                    type: integer
                    format: int32
                    description: 'Most Workers to train with. Default: minReplicas, or the Workers.'
                    minimum: 1
                  rdzvBackend:
                    type: string
                    description: 'The rendezvous backend. Default: c10d.'
                    enum:
                    - c10d
                    - etcd
                    - etcd-v2
                  rdzvHost:
                    type: string
                    description: 'The rendezvous host. Default: Worker 0.'
                  rdzvPort:
                    type: integer
                    format: int32
                    description: 'The rendezvous port. Default: the Worker''s pytorchjob-port.'
                    minimum: 1
                    maximum: 65535
                  rdzvId:
                    type: string
                    description: The rendezvous id.
                  rdzvConf:
                    type: array
                    description: More rendezvous settings.
                    items:
                      type: object
                      description: One setting.
                      properties:
                        key:
                          type: string
                          description: Its name.
                        value:
                          type: string
                          description: Its value.
                  standalone:
                    type: boolean
                    description: Let each pod hold its own rendezvous.
                  nProcPerNode:
                    type: integer
                    format: int32
                    description: 'Deprecated: use spec.nprocPerNode.'
                    minimum: 1
                  maxRestarts:
                    type: integer
                    format: int32
                    description: How often torchrun restarts its processes.
                    minimum: 0
                  metrics:
                    type: array
                    description: autoscaling/v2 metrics to scale the Workers by.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      description: See 'kubectl explain hpa.spec.metrics'.
              cleanPodPolicy:
                type: string
                description: The older spelling of runPolicy.cleanPodPolicy. Give one or the other.
                enum:
                - None
                - Running
                - All
              ttlSecondsAfterFinished:
                type: integer
                format: int32
                description: The older spelling of runPolicy.ttlSecondsAfterFinished. Give one or the other.
                minimum: 0
              activeDeadlineSeconds:
                type: integer
                format: int64
                description: The older spelling of runPolicy.activeDeadlineSeconds. Give one or the other.
                minimum: 0
                maximum: 2147483647
              backoffLimit:
                type: integer
                format: int32
                description: The older spelling of runPolicy.backoffLimit. Give one or the other.
                minimum: 0
            required:
            - pytorchReplicaSpecs
          status:
            type: object
            description: What has become of the job.
            properties:
              conditions:
                type: array
                description: The last entry is the job's state.
                items:
                  type: object
                  description: One state that the job is or was in.
                  properties:
                    type:
                      type: string
                      description: Created, Running, Restarting, Suspended, Succeeded or Failed.
                    status:
                      type: string
                      description: True or False.
                    reason:
                      type: string
                      description: The cause, for programs.
                    message:
                      type: string
                      description: The cause, for people.
                    lastUpdateTime:
                      type: string
                      description: When this entry was written.
                      format: date-time
                    lastTransitionTime:
                      type: string
                      description: When its status last changed.
                      format: date-time
                  required:
                  - type
                  - status
              replicaStatuses:
                type: object
                description: Pod counts by role.
                additionalProperties:
                  type: object
                  description: The pods of one role.
                  properties:
                    active:
                      type: integer
                      format: int32
                      description: Running pods.
                      minimum: 0
                    succeeded:
                      type: integer
                      format: int32
                      description: Pods that succeeded.
                      minimum: 0
                    failed:
                      type: integer
                      format: int32
                      description: Pods that failed or are being deleted.
                      minimum: 0
                    activeIndexes:
                      type: string
                      description: The running replicas, such as 0-3,7.
                    succeededIndexes:
                      type: string
                      description: The replicas that succeeded, and will not run again.
                    selector:
                      type: string
                      description: The label selector of the role's pods.
              startTime:
                type: string
                description: When the job started or last resumed.
                format: date-time
              completionTime:
                type: string
                description: When the job finished.
                format: date-time
              lastReconcileTime:
                type: string
                description: Written by Kubeflow's operators only.
                format: date-time
              retries:
                type: object
                description: What counts against backoffLimit.
                properties:
                  containerRestarts:
                    type: integer
                    format: int32
                    description: Containers restarted in place.
                    minimum: 0
                  podFailures:
                    type: integer
                    format: int32
                    description: Pods that failed or were deleted while running.
                    minimum: 0
                  counted:
                    type: object
                    description: Restarts already counted, by pod UID prefix.
                    additionalProperties:
                      type: integer
                      format: int32
                      description: A count.
                      minimum: 0
              dismissedPods:
                type: array
                description: Pods being removed, whose end changes nothing.
                items:
                  type: string
                  description: A UID prefix.
              supervision:
                type: object
                description: A supervised job's attempts.
                properties:
                  credential:
                    type: string
                    description: The SHA-256 of its agents' token.
                  argumentsInVariables:
                    type: boolean
                    description: Whether its agents take their arguments from variables.
                  attempt:
                    type: object
                    description: 'The newest attempt: one membership of the group.'
                    properties:
                      number:
                        type: integer
                        format: int32
                        description: From 1.
                        minimum: 0
                      members:
                        type: string
                        description: Its pods in rank order, by UID prefix.
                      ranksPerPod:
                        type: array
                        description: One number if all pods have the same.
                        items:
                          type: integer
                          format: int32
                          description: A count.
                          minimum: 0
                      masterHost:
                        type: string
                        description: Rank 0's address.
                      masterPort:
                        type: integer
                        format: int32
                        description: The port of its store.
                        minimum: 0
                      startedAt:
                        type: string
                        description: When it was assigned.
                        format: date-time
                      coldReason:
                        type: string
                        description: Why its ranks start cold, if they do.
                      stepToBeat:
                        type: integer
                        format: int64
                        description: The highest step of earlier attempts.
                        minimum: 0
                      savedBefore:
                        type: integer
                        format: int64
                        description: The step of the last checkpoint when it started.
                        minimum: 0
                      succeeded:
                        type: string
                        description: The members whose ranks have all exited 0, such as 0-3,7.
                      released:
                        type: string
                        description: The members whose pods are known to be leaving.
                      handoverUntil:
                        type: string
                        description: How long it may run on while a leaving pod's replacement starts.
                        format: date-time
                      stoppedAt:
                        type: string
                        description: When it was told to stop. From then on it cannot succeed.
                        format: date-time
                      graceSeconds:
                        type: integer
                        format: int32
                        description: How long its ranks may take to stop.
                        minimum: 0
                      stalledSince:
                        type: string
                        description: Its last progress, once that is unusually long ago.
                        format: date-time
                      cause:
                        type: object
                        description: Why an attempt ended, or why none could start.
                        properties:
                          kind:
                            type: string
                            description: Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost.
                          message:
                            type: string
                            description: The cause, for people.
                          attempt:
                            type: integer
                            format: int32
                            description: The attempt that it ended.
                            minimum: 0
                          rank:
                            type: integer
                            format: int32
                            description: The rank at fault.
                            minimum: 0
                          pod:
                            type: string
                            description: Its pod.
                          node:
                            type: string
                            description: Its node.
                          exitCode:
                            type: integer
                            format: int32
                            description: Its exit code.
                            minimum: -2147483648
                          signal:
                            type: string
                            description: The signal that killed it.
                          error:
                            type: string
                            description: Its exception.
                          place:
                            type: string
                            description: The file and line that raised it.
                          traceback:
                            type: string
                            description: The end of its traceback, stack or error output.
                          lostSteps:
                            type: integer
                            format: int64
                            description: The steps that a planned stop did not save.
                            minimum: 0
                        required:
                        - kind
                        - message
                      endedAt:
                        type: string
                        description: When its last process in reach had gone.
                        format: date-time
                    required:
                    - number
                    - members
                    - ranksPerPod
                    - masterHost
                    - masterPort
                    - startedAt
                  lastCause:
                    type: object
                    description: Why an attempt ended, or why none could start.
                    properties:
                      kind:
                        type: string
                        description: Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost.
                      message:
                        type: string
                        description: The cause, for people.
                      attempt:
                        type: integer
                        format: int32
                        description: The attempt that it ended.
                        minimum: 0
                      rank:
                        type: integer
                        format: int32
                        description: The rank at fault.
                        minimum: 0
                      pod:
                        type: string
                        description: Its pod.
                      node:
                        type: string
                        description: Its node.
                      exitCode:
                        type: integer
                        format: int32
                        description: Its exit code.
                        minimum: -2147483648
                      signal:
                        type: string
                        description: The signal that killed it.
                      error:
                        type: string
                        description: Its exception.
                      place:
                        type: string
                        description: The file and line that raised it.
                      traceback:
                        type: string
                        description: The end of its traceback, stack or error output.
                      lostSteps:
                        type: integer
                        format: int64
                        description: The steps that a planned stop did not save.
                        minimum: 0
                    required:
                    - kind
                    - message
                  retriesUsed:
                    type: integer
                    format: int32
                    description: What counts against backoffLimit. An hour of progress clears it.
                    minimum: 0
                  progressSeconds:
                    type: integer
                    format: int32
                    description: Progress of ended attempts since a retry was last used.
                    minimum: 0
                  idleRestarts:
                    type: integer
                    format: int32
                    description: Restarts in a row with no progress.
                    minimum: 0
                  podRound:
                    type: integer
                    format: int32
                    description: How often pods have failed outside an attempt.
                    minimum: 0
                  notBefore:
                    type: string
                    description: The end of a back-off.
                    format: date-time
                  spareFailures:
                    type: integer
                    format: int32
                    description: Failures of pods that the job can train without.
                    minimum: 0
                  refillAt:
                    type: string
                    description: When the next such pod may be made.
                    format: date-time
                  waitingSince:
                    type: string
                    description: Since when the group has been assembling.
                    format: date-time
                  avoidedNodes:
                    type: object
                    description: Nodes that new pods keep off.
                    additionalProperties:
                      type: string
                      description: Until when.
                      format: date-time
                  faultyNodes:
                    type: object
                    description: Nodes with a device fault, which the job keeps off.
                    additionalProperties:
                      type: string
                      description: When it came.
                      format: date-time
                  allowedNodes:
                    type: object
                    description: Nodes that it needs in spite of earlier device faults.
                    additionalProperties:
                      type: string
                      description: Since when.
                      format: date-time
                  nodeFaults:
                    type: integer
                    format: int32
                    description: Faults of nodes since the last lasting progress. The first few cost no retry.
                    minimum: 0
                  cutOffSince:
                    type: string
                    description: Since when most agents are out of the operator's reach.
                    format: date-time
                  reconnectedAt:
                    type: string
                    description: When that last ended.
                    format: date-time
                  step:
                    type: integer
                    format: int64
                    description: The highest step reported.
                    minimum: 0
                  savedStep:
                    type: integer
                    format: int64
                    description: The step of the last checkpoint reported.
                    minimum: 0
                  savedPlace:
                    type: string
                    description: Its path or URL.
                  savedAt:
                    type: string
                    description: When it was reported.
                    format: date-time
                  saveFailure:
                    type: object
                    description: A checkpoint that could not be saved.
                    properties:
                      step:
                        type: integer
                        format: int64
                        description: Its step.
                        minimum: 0
                      reason:
                        type: string
                        description: Why, in the rank's words.
                    required:
                    - step
                  trainingSince:
                    type: string
                    description: The job's first optimizer step.
                    format: date-time
                  divergedAfter:
                    type: integer
                    format: int64
                    description: The saved step when the training last diverged.
                    minimum: 0
                  stepRecordedAt:
                    type: string
                    description: When the steps were written.
                    format: date-time
                  history:
                    type: object
                    description: Where the job's time went. 'torchrelay history' shows it.
                    properties:
                      bookedUntil:
                        type: string
                        description: All time from the job's creation until then is accounted for.
                        format: date-time
                      attempts:
                        type: array
                        description: The newest, oldest first.
                        items:
                          type: object
                          description: One attempt. Its texts get shorter as it gets older.
                          properties:
                            number:
                              type: integer
                              format: int32
                              description: From 1.
                              minimum: 0
                            startedAt:
                              type: string
                              description: When it was assigned.
                              format: date-time
                            pods:
                              type: integer
                              format: int32
                              description: How many it had.
                              minimum: 0
                            worldSize:
                              type: integer
                              format: int32
                              description: How many ranks.
                              minimum: 0
                            gpus:
                              type: integer
                              format: int32
                              description: How many its pods held.
                              minimum: 0
                            cold:
                              type: boolean
                              description: Whether its ranks started cold.
                            seconds:
                              type: object
                              description: Its time, and the wait before it.
                              additionalProperties:
                                type: number
                                description: Seconds of one activity.
                            delayedBy:
                              type: string
                              description: Why pods last failed to start in that wait.
                            firstStep:
                              type: integer
                              format: int64
                              description: The step that it began from.
                              minimum: 0
                            lastStep:
                              type: integer
                              format: int64
                              description: The highest that it reported.
                              minimum: 0
                            savedStep:
                              type: integer
                              format: int64
                              description: That of its last checkpoint.
                              minimum: 0
                            saveFailure:
                              type: object
                              description: A checkpoint that could not be saved.
                              properties:
                                step:
                                  type: integer
                                  format: int64
                                  description: Its step.
                                  minimum: 0
                                reason:
                                  type: string
                                  description: Why, in the rank's words.
                              required:
                              - step
                            keptFiles:
                              type: array
                              description: If it started over, where earlier checkpoints were kept.
                              items:
                                type: string
                                description: A path.
                            optimizerSteps:
                              type: integer
                              format: int64
                              description: How many it took, if it reported no steps.
                              minimum: 0
                            endedAt:
                              type: string
                              description: When it ended.
                              format: date-time
                            cause:
                              type: object
                              description: Why an attempt ended, or why none could start.
                              properties:
                                kind:
                                  type: string
                                  description: Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost.
                                message:
                                  type: string
                                  description: The cause, for people.
                                attempt:
                                  type: integer
                                  format: int32
                                  description: The attempt that it ended.
                                  minimum: 0
                                rank:
                                  type: integer
                                  format: int32
                                  description: The rank at fault.
                                  minimum: 0
                                pod:
                                  type: string
                                  description: Its pod.
                                node:
                                  type: string
                                  description: Its node.
                                exitCode:
                                  type: integer
                                  format: int32
                                  description: Its exit code.
                                  minimum: -2147483648
                                signal:
                                  type: string
                                  description: The signal that killed it.
                                error:
                                  type: string
                                  description: Its exception.
                                place:
                                  type: string
                                  description: The file and line that raised it.
                                traceback:
                                  type: string
                                  description: The end of its traceback, stack or error output.
                                lostSteps:
                                  type: integer
                                  format: int64
                                  description: The steps that a planned stop did not save.
                                  minimum: 0
                              required:
                              - kind
                              - message
                            endings:
                              type: array
                              description: How ranks ended.
                              items:
                                type: object
                                description: A text of some ranks.
                                properties:
                                  ranks:
                                    type: string
                                    description: Such as 0-3,7.
                                  text:
                                    type: string
                                    description: What they have in common.
                                required:
                                - ranks
                                - text
                            stacks:
                              type: array
                              description: Where ranks were in a hang.
                              items:
                                type: object
                                description: A text of some ranks.
                                properties:
                                  ranks:
                                    type: string
                                    description: Such as 0-3,7.
                                  text:
                                    type: string
                                    description: What they have in common.
                                required:
                                - ranks
                                - text
                            tails:
                              type: array
                              description: The end of ranks' output.
                              items:
                                type: object
                                description: A text of some ranks.
                                properties:
                                  ranks:
                                    type: string
                                    description: Such as 0-3,7.
                                  text:
                                    type: string
                                    description: What they have in common.
                                required:
                                - ranks
                                - text
                          required:
                          - number
                          - startedAt
                          - pods
                          - worldSize
                      earlier:
                        type: object
                        description: The sum of what came before those.
                        properties:
                          attempts:
                            type: integer
                            format: int32
                            description: How many.
                            minimum: 0
                          causes:
                            type: object
                            description: By the kind of cause that ended them.
                            additionalProperties:
                              type: integer
                              format: int32
                              description: A count.
                              minimum: 0
                          seconds:
                            type: object
                            description: Their time.
                            additionalProperties:
                              type: number
                              description: Seconds of one activity.
                          gpuSeconds:
                            type: object
                            description: Their time, times their GPUs.
                            additionalProperties:
                              type: number
                              description: Seconds of one activity.
                      activity:
                        type: string
                        description: 'What the job has been doing since bookedUntil. Default: queued.'
                        enum:
                        - queued
                        - unknown
                        - starting
                        - restarting
                        - redone
                        - training
                        - saving
                        - hung
                      wait:
                        type: object
                        description: The time since the last attempt.
                        additionalProperties:
                          type: number
                          description: Seconds of one activity.
                    required:
                    - bookedUntil
        required:
        - spec
        x-kubernetes-validations:
        - rule: oldSelf.hasValue() || (self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$') && size(self.metadata.name) <= 54)
          optionalOldSelf: true
          message: starts the names of the job's pods and services; use at most 54 lower-case letters, digits and '-', with a letter first
          fieldPath: ".metadata.name"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.metadata.name.matches(''^[a-z]([-a-z0-9]*[a-z0-9])?$'') && size(self.metadata.name) <= 54) || !(oldSelf.metadata.name.matches(''^[a-z]([-a-z0-9]*[a-z0-9])?$'') && size(oldSelf.metadata.name) <= 54)'
          message: starts the names of the job's pods and services; use at most 54 lower-case letters, digits and '-', with a letter first
          fieldPath: ".metadata.name"
        - rule: oldSelf.hasValue() || (self.spec.pytorchReplicaSpecs.all(role, role.matches('^(?i:Master|Worker)$')) && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches('^(?i:Master)$'))) <= 1 && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches('^(?i:Worker)$'))) <= 1)
          optionalOldSelf: true
          message: has an unknown or repeated role; use Master, Worker, each at most once
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.spec.pytorchReplicaSpecs.all(role, role.matches(''^(?i:Master|Worker)$'')) && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Master)$''))) <= 1 && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Worker)$''))) <= 1) || !(oldSelf.spec.pytorchReplicaSpecs.all(role, role.matches(''^(?i:Master|Worker)$'')) && size(oldSelf.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Master)$''))) <= 1 && size(oldSelf.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Worker)$''))) <= 1)'
          message: has an unknown or repeated role; use Master, Worker, each at most once
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: oldSelf.hasValue() || (self.spec.pytorchReplicaSpecs.exists(role, role.matches('^(?i:Master|Worker)$')))
          optionalOldSelf: true
          message: has no role that trains; add a Master, a Worker or both
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.spec.pytorchReplicaSpecs.exists(role, role.matches(''^(?i:Master|Worker)$''))) || !(oldSelf.spec.pytorchReplicaSpecs.exists(role, role.matches(''^(?i:Master|Worker)$'')))'
          message: has no role that trains; add a Master, a Worker or both
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: oldSelf.hasValue() || (self.spec.pytorchReplicaSpecs.all(role, !role.matches('^(?i:Master)$') || !has(self.spec.pytorchReplicaSpecs[role].replicas) || self.spec.pytorchReplicaSpecs[role].replicas == 1))
          optionalOldSelf: true
          message: 'a job has one Master at most; use ''replicas: 1'', and add Workers'
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.spec.pytorchReplicaSpecs.all(role, !role.matches(''^(?i:Master)$'') || !has(self.spec.pytorchReplicaSpecs[role].replicas) || self.spec.pytorchReplicaSpecs[role].replicas == 1)) || !(oldSelf.spec.pytorchReplicaSpecs.all(role, !role.matches(''^(?i:Master)$'') || !has(oldSelf.spec.pytorchReplicaSpecs[role].replicas) || oldSelf.spec.pytorchReplicaSpecs[role].replicas == 1))'
          message: 'a job has one Master at most; use ''replicas: 1'', and add Workers'
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: oldSelf.hasValue() || (!has(self.spec.cleanPodPolicy) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.cleanPodPolicy) || self.spec.cleanPodPolicy == self.spec.runPolicy.cleanPodPolicy)
          optionalOldSelf: true
          message: differs from spec.runPolicy.cleanPodPolicy; keep one
          fieldPath: ".spec.cleanPodPolicy"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.cleanPodPolicy) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.cleanPodPolicy) || self.spec.cleanPodPolicy == self.spec.runPolicy.cleanPodPolicy) || !(!has(oldSelf.spec.cleanPodPolicy) || !has(oldSelf.spec.runPolicy) || !has(oldSelf.spec.runPolicy.cleanPodPolicy) || oldSelf.spec.cleanPodPolicy == oldSelf.spec.runPolicy.cleanPodPolicy)'
          message: differs from spec.runPolicy.cleanPodPolicy; keep one
          fieldPath: ".spec.cleanPodPolicy"
        - rule: oldSelf.hasValue() || (!has(self.spec.ttlSecondsAfterFinished) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.ttlSecondsAfterFinished) || self.spec.ttlSecondsAfterFinished == self.spec.runPolicy.ttlSecondsAfterFinished)
          optionalOldSelf: true
          message: differs from spec.runPolicy.ttlSecondsAfterFinished; keep one
          fieldPath: ".spec.ttlSecondsAfterFinished"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.ttlSecondsAfterFinished) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.ttlSecondsAfterFinished) || self.spec.ttlSecondsAfterFinished == self.spec.runPolicy.ttlSecondsAfterFinished) || !(!has(oldSelf.spec.ttlSecondsAfterFinished) || !has(oldSelf.spec.runPolicy) || !has(oldSelf.spec.runPolicy.ttlSecondsAfterFinished) || oldSelf.spec.ttlSecondsAfterFinished == oldSelf.spec.runPolicy.ttlSecondsAfterFinished)'
          message: differs from spec.runPolicy.ttlSecondsAfterFinished; keep one
          fieldPath: ".spec.ttlSecondsAfterFinished"
        - rule: oldSelf.hasValue() || (!has(self.spec.activeDeadlineSeconds) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.activeDeadlineSeconds) || self.spec.activeDeadlineSeconds == self.spec.runPolicy.activeDeadlineSeconds)
          optionalOldSelf: true
          message: differs from spec.runPolicy.activeDeadlineSeconds; keep one
          fieldPath: ".spec.activeDeadlineSeconds"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.activeDeadlineSeconds) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.activeDeadlineSeconds) || self.spec.activeDeadlineSeconds == self.spec.runPolicy.activeDeadlineSeconds) || !(!has(oldSelf.spec.activeDeadlineSeconds) || !has(oldSelf.spec.runPolicy) || !has(oldSelf.spec.runPolicy.activeDeadlineSeconds) || oldSelf.spec.activeDeadlineSeconds == oldSelf.spec.runPolicy.activeDeadlineSeconds)'
          message: differs from spec.runPolicy.activeDeadlineSeconds; keep one
          fieldPath: ".spec.activeDeadlineSeconds"
        - rule: oldSelf.hasValue() || (!has(self.spec.backoffLimit) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.backoffLimit) || self.spec.backoffLimit == self.spec.runPolicy.backoffLimit)
          optionalOldSelf: true
          message: differs from spec.runPolicy.backoffLimit; keep one
          fieldPath: ".spec.backoffLimit"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.backoffLimit) || !has(self.spec.runPolicy) || !has(self.spec.runPolicy.backoffLimit) || self.spec.backoffLimit == self.spec.runPolicy.backoffLimit) || !(!has(oldSelf.spec.backoffLimit) || !has(oldSelf.spec.runPolicy) || !has(oldSelf.spec.runPolicy.backoffLimit) || oldSelf.spec.backoffLimit == oldSelf.spec.runPolicy.backoffLimit)'
          message: differs from spec.runPolicy.backoffLimit; keep one
          fieldPath: ".spec.backoffLimit"
        - rule: 'oldSelf.hasValue() || (!has(self.spec.nprocPerNode) || (type(self.spec.nprocPerNode) == int ? self.spec.nprocPerNode >= 1 && self.spec.nprocPerNode <= 9999 : self.spec.nprocPerNode.matches(''^(auto|cpu|gpu|[1-9][0-9]{0,3})$'')))'
          optionalOldSelf: true
          message: use a number from 1 to 9999, auto, cpu or gpu
          fieldPath: ".spec.nprocPerNode"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.nprocPerNode) || (type(self.spec.nprocPerNode) == int ? self.spec.nprocPerNode >= 1 && self.spec.nprocPerNode <= 9999 : self.spec.nprocPerNode.matches(''^(auto|cpu|gpu|[1-9][0-9]{0,3})$''))) || !(!has(oldSelf.spec.nprocPerNode) || (type(oldSelf.spec.nprocPerNode) == int ? oldSelf.spec.nprocPerNode >= 1 && oldSelf.spec.nprocPerNode <= 9999 : oldSelf.spec.nprocPerNode.matches(''^(auto|cpu|gpu|[1-9][0-9]{0,3})$'')))'
          message: use a number from 1 to 9999, auto, cpu or gpu
          fieldPath: ".spec.nprocPerNode"
        - rule: oldSelf.hasValue() || (!has(self.spec.nprocPerNode) || !has(self.spec.elasticPolicy) || !has(self.spec.elasticPolicy.nProcPerNode))
          optionalOldSelf: true
          message: excludes spec.nprocPerNode; keep only that one
          fieldPath: ".spec.elasticPolicy.nProcPerNode"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.nprocPerNode) || !has(self.spec.elasticPolicy) || !has(self.spec.elasticPolicy.nProcPerNode)) || !(!has(oldSelf.spec.nprocPerNode) || !has(oldSelf.spec.elasticPolicy) || !has(oldSelf.spec.elasticPolicy.nProcPerNode))'
          message: excludes spec.nprocPerNode; keep only that one
          fieldPath: ".spec.elasticPolicy.nProcPerNode"
        - rule: oldSelf.hasValue() || (!has(self.spec.elasticPolicy) || self.spec.pytorchReplicaSpecs.exists(role, role.matches('^(?i:Worker)$')))
          optionalOldSelf: true
          message: needs a Worker role; add one, or remove the policy
          fieldPath: ".spec.elasticPolicy"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.elasticPolicy) || self.spec.pytorchReplicaSpecs.exists(role, role.matches(''^(?i:Worker)$''))) || !(!has(oldSelf.spec.elasticPolicy) || oldSelf.spec.pytorchReplicaSpecs.exists(role, role.matches(''^(?i:Worker)$'')))'
          message: needs a Worker role; add one, or remove the policy
          fieldPath: ".spec.elasticPolicy"
        - rule: oldSelf.hasValue() || (!has(self.spec.elasticPolicy) || !has(self.spec.elasticPolicy.minReplicas) || !has(self.spec.elasticPolicy.maxReplicas) || self.spec.elasticPolicy.minReplicas <= self.spec.elasticPolicy.maxReplicas)
          optionalOldSelf: true
          message: is above maxReplicas; lower it
          fieldPath: ".spec.elasticPolicy.minReplicas"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.elasticPolicy) || !has(self.spec.elasticPolicy.minReplicas) || !has(self.spec.elasticPolicy.maxReplicas) || self.spec.elasticPolicy.minReplicas <= self.spec.elasticPolicy.maxReplicas) || !(!has(oldSelf.spec.elasticPolicy) || !has(oldSelf.spec.elasticPolicy.minReplicas) || !has(oldSelf.spec.elasticPolicy.maxReplicas) || oldSelf.spec.elasticPolicy.minReplicas <= oldSelf.spec.elasticPolicy.maxReplicas)'
          message: is above maxReplicas; lower it
          fieldPath: ".spec.elasticPolicy.minReplicas"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || !has(self.spec.elasticPolicy) || !(''Worker'' in self.spec.pytorchReplicaSpecs && has(self.spec.pytorchReplicaSpecs[''Worker''].replicas)) || (''Worker'' in oldSelf.spec.pytorchReplicaSpecs && has(oldSelf.spec.pytorchReplicaSpecs[''Worker''].replicas) && self.spec.pytorchReplicaSpecs[''Worker''].replicas == oldSelf.spec.pytorchReplicaSpecs[''Worker''].replicas) || (self.spec.pytorchReplicaSpecs[''Worker''].replicas >= (has(self.spec.elasticPolicy.minReplicas) ? self.spec.elasticPolicy.minReplicas : has(self.spec.elasticPolicy.maxReplicas) ? self.spec.elasticPolicy.maxReplicas : self.spec.pytorchReplicaSpecs[''Worker''].replicas) && self.spec.pytorchReplicaSpecs[''Worker''].replicas <= (has(self.spec.elasticPolicy.maxReplicas) ? self.spec.elasticPolicy.maxReplicas : has(self.spec.elasticPolicy.minReplicas) ? self.spec.elasticPolicy.minReplicas : self.spec.pytorchReplicaSpecs[''Worker''].replicas))'
          message: the Worker's replicas must be from elasticPolicy.minReplicas to maxReplicas
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (has(self.spec) && has(self.spec.runPolicy) && has(self.spec.runPolicy.managedBy) ? self.spec.runPolicy.managedBy : ''kubeflow.org/training-operator'') == (has(oldSelf.spec) && has(oldSelf.spec.runPolicy) && has(oldSelf.spec.runPolicy.managedBy) ? oldSelf.spec.runPolicy.managedBy : ''kubeflow.org/training-operator'')'
          message: spec.runPolicy.managedBy cannot be changed; create a new job
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || !(has(oldSelf.spec) && has(oldSelf.spec.runPolicy) && has(oldSelf.spec.runPolicy.schedulingPolicy) && has(oldSelf.spec.runPolicy.schedulingPolicy.queue)) || (has(self.spec) && has(self.spec.runPolicy) && has(self.spec.runPolicy.schedulingPolicy) && has(self.spec.runPolicy.schedulingPolicy.queue) && self.spec.runPolicy.schedulingPolicy.queue == oldSelf.spec.runPolicy.schedulingPolicy.queue)'
          message: spec.runPolicy.schedulingPolicy.queue cannot be changed once it is set; create a new job
    subresources:
      status: {}
      scale:
        specReplicasPath: ".spec.pytorchReplicaSpecs.Worker.replicas"
        statusReplicasPath: ".status.replicaStatuses.Worker.active"
        labelSelectorPath: ".status.replicaStatuses.Worker.selector"
    additionalPrinterColumns:
    - name: State
      type: string
      jsonPath: ".status.conditions[-1:].type"
    - name: Age
      type: date
      jsonPath: ".metadata.creationTimestamp"
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: pytorchjobs.training.kubedl.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: training.kubedl.io
  scope: Namespaced
  names:
    kind: PyTorchJob
    listKind: PyTorchJobList
    plural: pytorchjobs
    singular: pytorchjob
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        description: A distributed PyTorch training job, in KubeDL's form.
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
          spec:
            type: object
            description: The training to run.
            properties:
              pytorchReplicaSpecs:
                type: object
                description: 'The job''s roles: Master, Worker and AIMaster.'
                additionalProperties:
                  type: object
                  description: The pods of one role.
                  properties:
                    replicas:
                      type: integer
                      format: int32
                      description: 'How many pods. Default: 1.'
                      minimum: 0
                      maximum: 10000
                    restartPolicy:
                      type: string
                      description: 'Default: ExitCode for the Master, OnFailure for Workers, else Always.'
                      enum:
                      - Always
                      - OnFailure
                      - Never
                      - ExitCode
                    template:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      description: The pod. Container 'pytorch' trains. See 'kubectl explain podtemplate.template'.
                    spotReplicaSpec:
                      type: object
                      description: Settings for the role's highest indexes.
                      properties:
                        spotReplicaNumber:
                          type: integer
                          format: int32
                          description: How many of them.
                          minimum: 0
                        priorityClassName:
                          type: string
                          description: Their priority class.
                        labels:
                          type: object
                          description: More labels for them.
                          additionalProperties:
                            type: string
                            description: A value.
                  required:
                  - template
                maxProperties: 8
              cleanPodPolicy:
                type: string
                description: 'Which pods to delete when the job finishes. Default: None.'
                enum:
                - None
                - Running
                - All
              ttlSecondsAfterFinished:
                type: integer
                format: int32
                description: 'Delete the job this long after it finishes. Default: keep it.'
                minimum: 0
              activeDeadlineSeconds:
                type: integer
                format: int64
                description: Fail the job this long after it starts or resumes.
                minimum: 0
                maximum: 2147483647
              backoffLimit:
                type: integer
                format: int32
                description: 'Container restarts and pod failures to allow. Default: no limit.'
                minimum: 0
              schedulingPolicy:
                type: object
                description: Settings for a gang scheduler.
                properties:
                  minAvailable:
                    type: integer
                    format: int32
                    description: 'Pods that must be placed together. Default: all.'
                    minimum: 0
                  priority:
                    type: integer
                    format: int32
                    description: For KubeDL's own queue, and so unused.
                    minimum: -2147483648
                  priorityClassName:
                    type: string
                    description: The gang's priority class.
                  queue:
                    type: string
                    description: The scheduler's queue.
              modelVersion:
                type: object
                description: Where the model is written. Containers find the folder in KUBEDL_MODEL_PATH.
                properties:
                  modelName:
                    type: string
                    description: The model's name.
                  createdBy:
                    type: string
                    description: Its maker.
                  imageRepo:
                    type: string
                    description: 'No image is built: that is the work of KubeDL''s ModelVersion controller.'
                  imageTag:
                    type: string
                    description: As imageRepo.
                  storage:
                    type: object
                    description: One kind of storage.
                    properties:
                      localStorage:
                        type: object
                        description: A folder on each node. status.modelOutputNode names the Master's.
                        properties:
                          path:
                            type: string
                            description: The folder.
                          mountPath:
                            type: string
                            description: Where containers find it.
                          nodeName:
                            type: string
                            description: Unused.
                        required:
                        - path
                      nfs:
                        type: object
                        description: An NFS export.
                        properties:
                          server:
                            type: string
                            description: Its host.
                          path:
                            type: string
                            description: Its path.
                          mountPath:
                            type: string
                            description: Where containers find it.
                        required:
                        - server
                        - path
                      AWSEfs:
                        description: 'Refused: use nfs, or a claim in the templates.'
                        x-kubernetes-preserve-unknown-fields: true
              cronPolicy:
                description: 'Refused: the work of KubeDL''s Cron controller. Use a CronJob.'
                x-kubernetes-preserve-unknown-fields: true
              cacheBackend:
                description: 'Refused: the work of KubeDL''s CacheBackend controller. Mount a claim.'
                x-kubernetes-preserve-unknown-fields: true
            required:
            - pytorchReplicaSpecs
          status:
            type: object
            description: What has become of the job.
            properties:
              conditions:
                type: array
                description: The last entry is the job's state.
                items:
                  type: object
                  description: One state that the job is or was in.
                  properties:
                    type:
                      type: string
                      description: Created, Running, Restarting, Suspended, Succeeded or Failed.
                    status:
                      type: string
                      description: True or False.
                    reason:
                      type: string
                      description: The cause, for programs.
                    message:
                      type: string
                      description: The cause, for people.
                    lastUpdateTime:
                      type: string
                      description: When this entry was written.
                      format: date-time
                    lastTransitionTime:
                      type: string
                      description: When its status last changed.
                      format: date-time
                  required:
                  - type
                  - status
              replicaStatuses:
                type: object
                description: Pod counts by role.
                additionalProperties:
                  type: object
                  description: The pods of one role.
                  properties:
                    active:
                      type: integer
                      format: int32
                      description: Running pods.
                      minimum: 0
                    succeeded:
                      type: integer
                      format: int32
                      description: Pods that succeeded.
                      minimum: 0
                    failed:
                      type: integer
                      format: int32
                      description: Pods that failed or are being deleted.
                      minimum: 0
                    activeIndexes:
                      type: string
                      description: The running replicas, such as 0-3,7.
                    succeededIndexes:
                      type: string
                      description: The replicas that succeeded, and will not run again.
                    selector:
                      type: string
                      description: The label selector of the role's pods.
              startTime:
                type: string
                description: When the job started or last resumed.
                format: date-time
              completionTime:
                type: string
                description: When the job finished.
                format: date-time
              lastReconcileTime:
                type: string
                description: Written by Kubeflow's operators only.
                format: date-time
              retries:
                type: object
                description: What counts against backoffLimit.
                properties:
                  containerRestarts:
                    type: integer
                    format: int32
                    description: Containers restarted in place.
                    minimum: 0
                  podFailures:
                    type: integer
                    format: int32
                    description: Pods that failed or were deleted while running.
                    minimum: 0
                  counted:
                    type: object
                    description: Restarts already counted, by pod UID prefix.
                    additionalProperties:
                      type: integer
                      format: int32
                      description: A count.
                      minimum: 0
              dismissedPods:
                type: array
                description: Pods being removed, whose end changes nothing.
                items:
                  type: string
                  description: A UID prefix.
              supervision:
                type: object
                description: A supervised job's attempts.
                properties:
                  credential:
                    type: string
                    description: The SHA-256 of its agents' token.
                  argumentsInVariables:
                    type: boolean
                    description: Whether its agents take their arguments from variables.
                  attempt:
                    type: object
                    description: 'The newest attempt: one membership of the group.'
                    properties:
                      number:
                        type: integer
                        format: int32
                        description: From 1.
                        minimum: 0
                      members:
                        type: string
                        description: Its pods in rank order, by UID prefix.
                      ranksPerPod:
                        type: array
                        description: One number if all pods have the same.
                        items:
                          type: integer
                          format: int32
                          description: A count.
                          minimum: 0
                      masterHost:
                        type: string
                        description: Rank 0's address.
                      masterPort:
                        type: integer
                        format: int32
                        description: The port of its store.
                        minimum: 0
                      startedAt:
                        type: string
                        description: When it was assigned.
                        format: date-time
                      coldReason:
                        type: string
                        description: Why its ranks start cold, if they do.
                      stepToBeat:
                        type: integer
                        format: int64
                        description: The highest step of earlier attempts.
                        minimum: 0
                      savedBefore:
                        type: integer
                        format: int64
                        description: The step of the last checkpoint when it started.
                        minimum: 0
                      succeeded:
                        type: string
                        description: The members whose ranks have all exited 0, such as 0-3,7.
                      released:
                        type: string
                        description: The members whose pods are known to be leaving.
                      handoverUntil:
                        type: string
                        description: How long it may run on while a leaving pod's replacement starts.
                        format: date-time
                      stoppedAt:
                        type: string
                        description: When it was told to stop. From then on it cannot succeed.
                        format: date-time
                      graceSeconds:
                        type: integer
                        format: int32
                        description: How long its ranks may take to stop.
                        minimum: 0
                      stalledSince:
                        type: string
                        description: Its last progress, once that is unusually long ago.
                        format: date-time
                      cause:
                        type: object
                        description: Why an attempt ended, or why none could start.
                        properties:
                          kind:
                            type: string
                            description: Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost.
                          message:
                            type: string
                            description: The cause, for people.
                          attempt:
                            type: integer
                            format: int32
                            description: The attempt that it ended.
                            minimum: 0
                          rank:
                            type: integer
                            format: int32
                            description: The rank at fault.
                            minimum: 0
                          pod:
                            type: string
                            description: Its pod.
                          node:
                            type: string
                            description: Its node.
                          exitCode:
                            type: integer
                            format: int32
                            description: Its exit code.
                            minimum: -2147483648
                          signal:
                            type: string
                            description: The signal that killed it.
                          error:
                            type: string
                            description: Its exception.
                          place:
                            type: string
                            description: The file and line that raised it.
                          traceback:
                            type: string
                            description: The end of its traceback, stack or error output.
                          lostSteps:
                            type: integer
                            format: int64
                            description: The steps that a planned stop did not save.
                            minimum: 0
                        required:
                        - kind
                        - message
                      endedAt:
                        type: string
                        description: When its last process in reach had gone.
                        format: date-time
                    required:
                    - number
                    - members
                    - ranksPerPod
                    - masterHost
                    - masterPort
                    - startedAt
                  lastCause:
                    type: object
                    description: Why an attempt ended, or why none could start.
                    properties:
                      kind:
                        type: string
                        description: Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost.
                      message:
                        type: string
                        description: The cause, for people.
                      attempt:
                        type: integer
                        format: int32
                        description: The attempt that it ended.
                        minimum: 0
                      rank:
                        type: integer
                        format: int32
                        description: The rank at fault.
                        minimum: 0
                      pod:
                        type: string
                        description: Its pod.
                      node:
                        type: string
                        description: Its node.
                      exitCode:
                        type: integer
                        format: int32
                        description: Its exit code.
                        minimum: -2147483648
                      signal:
                        type: string
                        description: The signal that killed it.
                      error:
                        type: string
                        description: Its exception.
                      place:
                        type: string
                        description: The file and line that raised it.
                      traceback:
                        type: string
                        description: The end of its traceback, stack or error output.
                      lostSteps:
                        type: integer
                        format: int64
                        description: The steps that a planned stop did not save.
                        minimum: 0
                    required:
                    - kind
                    - message
                  retriesUsed:
                    type: integer
                    format: int32
                    description: What counts against backoffLimit. An hour of progress clears it.
                    minimum: 0
                  progressSeconds:
                    type: integer
                    format: int32
                    description: Progress of ended attempts since a retry was last used.
                    minimum: 0
                  idleRestarts:
                    type: integer
                    format: int32
                    description: Restarts in a row with no progress.
                    minimum: 0
                  podRound:
                    type: integer
                    format: int32
                    description: How often pods have failed outside an attempt.
                    minimum: 0
                  notBefore:
                    type: string
                    description: The end of a back-off.
                    format: date-time
                  spareFailures:
                    type: integer
                    format: int32
                    description: Failures of pods that the job can train without.
                    minimum: 0
                  refillAt:
                    type: string
                    description: When the next such pod may be made.
                    format: date-time
                  waitingSince:
                    type: string
                    description: Since when the group has been assembling.
                    format: date-time
                  avoidedNodes:
                    type: object
                    description: Nodes that new pods keep off.
                    additionalProperties:
                      type: string
                      description: Until when.
                      format: date-time
                  faultyNodes:
                    type: object
                    description: Nodes with a device fault, which the job keeps off.
                    additionalProperties:
                      type: string
                      description: When it came.
                      format: date-time
                  allowedNodes:
                    type: object
                    description: Nodes that it needs in spite of earlier device faults.
                    additionalProperties:
                      type: string
                      description: Since when.
                      format: date-time
                  nodeFaults:
                    type: integer
                    format: int32
                    description: Faults of nodes since the last lasting progress. The first few cost no retry.
                    minimum: 0
                  cutOffSince:
                    type: string
                    description: Since when most agents are out of the operator's reach.
                    format: date-time
                  reconnectedAt:
                    type: string
                    description: When that last ended.
                    format: date-time
                  step:
                    type: integer
                    format: int64
                    description: The highest step reported.
                    minimum: 0
                  savedStep:
                    type: integer
                    format: int64
                    description: The step of the last checkpoint reported.
                    minimum: 0
                  savedPlace:
                    type: string
                    description: Its path or URL.
                  savedAt:
                    type: string
                    description: When it was reported.
                    format: date-time
                  saveFailure:
                    type: object
                    description: A checkpoint that could not be saved.
                    properties:
                      step:
                        type: integer
                        format: int64
                        description: Its step.
                        minimum: 0
                      reason:
                        type: string
                        description: Why, in the rank's words.
                    required:
                    - step
                  trainingSince:
                    type: string
                    description: The job's first optimizer step.
                    format: date-time
                  divergedAfter:
                    type: integer
                    format: int64
                    description: The saved step when the training last diverged.
                    minimum: 0
                  stepRecordedAt:
                    type: string
                    description: When the steps were written.
                    format: date-time
                  history:
                    type: object
                    description: Where the job's time went. 'torchrelay history' shows it.
                    properties:
                      bookedUntil:
                        type: string
                        description: All time from the job's creation until then is accounted for.
                        format: date-time
                      attempts:
                        type: array
                        description: The newest, oldest first.
                        items:
                          type: object
                          description: One attempt. Its texts get shorter as it gets older.
                          properties:
                            number:
                              type: integer
                              format: int32
                              description: From 1.
                              minimum: 0
                            startedAt:
                              type: string
                              description: When it was assigned.
                              format: date-time
                            pods:
                              type: integer
                              format: int32
                              description: How many it had.
                              minimum: 0
                            worldSize:
                              type: integer
                              format: int32
                              description: How many ranks.
                              minimum: 0
                            gpus:
                              type: integer
                              format: int32
                              description: How many its pods held.
                              minimum: 0
                            cold:
                              type: boolean
                              description: Whether its ranks started cold.
                            seconds:
                              type: object
                              description: Its time, and the wait before it.
                              additionalProperties:
                                type: number
                                description: Seconds of one activity.
                            delayedBy:
                              type: string
                              description: Why pods last failed to start in that wait.
                            firstStep:
                              type: integer
                              format: int64
                              description: The step that it began from.
                              minimum: 0
                            lastStep:
                              type: integer
                              format: int64
                              description: The highest that it reported.
                              minimum: 0
                            savedStep:
                              type: integer
                              format: int64
                              description: That of its last checkpoint.
                              minimum: 0
                            saveFailure:
                              type: object
                              description: A checkpoint that could not be saved.
                              properties:
                                step:
                                  type: integer
                                  format: int64
                                  description: Its step.
                                  minimum: 0
                                reason:
                                  type: string
                                  description: Why, in the rank's words.
                              required:
                              - step
                            keptFiles:
                              type: array
                              description: If it started over, where earlier checkpoints were kept.
                              items:
                                type: string
                                description: A path.
                            optimizerSteps:
                              type: integer
                              format: int64
                              description: How many it took, if it reported no steps.
                              minimum: 0
                            endedAt:
                              type: string
                              description: When it ended.
                              format: date-time
                            cause:
                              type: object
                              description: Why an attempt ended, or why none could start.
                              properties:
                                kind:
                                  type: string
                                  description: Such as Exception, Diverged, Signal, OutOfMemory, Hang, Evicted or NodeLost.
                                message:
                                  type: string
                                  description: The cause, for people.
                                attempt:
                                  type: integer
                                  format: int32
                                  description: The attempt that it ended.
                                  minimum: 0
                                rank:
                                  type: integer
                                  format: int32
                                  description: The rank at fault.
                                  minimum: 0
                                pod:
                                  type: string
                                  description: Its pod.
                                node:
                                  type: string
                                  description: Its node.
                                exitCode:
                                  type: integer
                                  format: int32
                                  description: Its exit code.
                                  minimum: -2147483648
                                signal:
                                  type: string
                                  description: The signal that killed it.
                                error:
                                  type: string
                                  description: Its exception.
                                place:
                                  type: string
                                  description: The file and line that raised it.
                                traceback:
                                  type: string
                                  description: The end of its traceback, stack or error output.
                                lostSteps:
                                  type: integer
                                  format: int64
                                  description: The steps that a planned stop did not save.
                                  minimum: 0
                              required:
                              - kind
                              - message
                            endings:
                              type: array
                              description: How ranks ended.
                              items:
                                type: object
                                description: A text of some ranks.
                                properties:
                                  ranks:
                                    type: string
                                    description: Such as 0-3,7.
                                  text:
                                    type: string
                                    description: What they have in common.
                                required:
                                - ranks
                                - text
                            stacks:
                              type: array
                              description: Where ranks were in a hang.
                              items:
                                type: object
                                description: A text of some ranks.
                                properties:
                                  ranks:
                                    type: string
                                    description: Such as 0-3,7.
                                  text:
                                    type: string
                                    description: What they have in common.
                                required:
                                - ranks
                                - text
                            tails:
                              type: array
                              description: The end of ranks' output.
                              items:
                                type: object
                                description: A text of some ranks.
                                properties:
                                  ranks:
                                    type: string
                                    description: Such as 0-3,7.
                                  text:
                                    type: string
                                    description: What they have in common.
                                required:
                                - ranks
                                - text
                          required:
                          - number
                          - startedAt
                          - pods
                          - worldSize
                      earlier:
                        type: object
                        description: The sum of what came before those.
                        properties:
                          attempts:
                            type: integer
                            format: int32
                            description: How many.
                            minimum: 0
                          causes:
                            type: object
                            description: By the kind of cause that ended them.
                            additionalProperties:
                              type: integer
                              format: int32
                              description: A count.
                              minimum: 0
                          seconds:
                            type: object
                            description: Their time.
                            additionalProperties:
                              type: number
                              description: Seconds of one activity.
                          gpuSeconds:
                            type: object
                            description: Their time, times their GPUs.
                            additionalProperties:
                              type: number
                              description: Seconds of one activity.
                      activity:
                        type: string
                        description: 'What the job has been doing since bookedUntil. Default: queued.'
                        enum:
                        - queued
                        - unknown
                        - starting
                        - restarting
                        - redone
                        - training
                        - saving
                        - hung
                      wait:
                        type: object
                        description: The time since the last attempt.
                        additionalProperties:
                          type: number
                          description: Seconds of one activity.
                    required:
                    - bookedUntil
              checkpoint:
                type: object
                description: The newest round of the checkpoint handshake.
                properties:
                  version:
                    type: integer
                    format: int64
                    description: The job's generation when it was requested.
                    minimum: 0
                  requestedAt:
                    type: string
                    description: When. It fails if it is not completed within the save grace.
                    format: date-time
                  context:
                    type: string
                    description: Why.
                  outcome:
                    type: string
                    description: InProgress, if absent; Succeeded or Failed.
                  attempt:
                    type: integer
                    format: int32
                    description: The attempt that was asked to save.
                    minimum: 0
                  published:
                    type: boolean
                    description: Whether the annotation has shown the outcome.
              modelOutputNode:
                type: string
                description: With modelVersion, the node on which the Master wrote the model.
              modelVersionName:
                type: string
                description: Written by KubeDL's controller only.
              cacheBackendName:
                type: string
                description: Written by KubeDL's controller only.
        required:
        - spec
        x-kubernetes-validations:
        - rule: oldSelf.hasValue() || (self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$') && size(self.metadata.name) <= 54)
          optionalOldSelf: true
          message: starts the names of the job's pods and services; use at most 54 lower-case letters, digits and '-', with a letter first
          fieldPath: ".metadata.name"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.metadata.name.matches(''^[a-z]([-a-z0-9]*[a-z0-9])?$'') && size(self.metadata.name) <= 54) || !(oldSelf.metadata.name.matches(''^[a-z]([-a-z0-9]*[a-z0-9])?$'') && size(oldSelf.metadata.name) <= 54)'
          message: starts the names of the job's pods and services; use at most 54 lower-case letters, digits and '-', with a letter first
          fieldPath: ".metadata.name"
        - rule: oldSelf.hasValue() || (self.spec.pytorchReplicaSpecs.all(role, role.matches('^(?i:AIMaster|Master|Worker)$')) && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches('^(?i:AIMaster)$'))) <= 1 && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches('^(?i:Master)$'))) <= 1 && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches('^(?i:Worker)$'))) <= 1)
          optionalOldSelf: true
          message: has an unknown or repeated role; use AIMaster, Master, Worker, each at most once
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.spec.pytorchReplicaSpecs.all(role, role.matches(''^(?i:AIMaster|Master|Worker)$'')) && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:AIMaster)$''))) <= 1 && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Master)$''))) <= 1 && size(self.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Worker)$''))) <= 1) || !(oldSelf.spec.pytorchReplicaSpecs.all(role, role.matches(''^(?i:AIMaster|Master|Worker)$'')) && size(oldSelf.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:AIMaster)$''))) <= 1 && size(oldSelf.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Master)$''))) <= 1 && size(oldSelf.spec.pytorchReplicaSpecs.filter(role, role.matches(''^(?i:Worker)$''))) <= 1)'
          message: has an unknown or repeated role; use AIMaster, Master, Worker, each at most once
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: oldSelf.hasValue() || (self.spec.pytorchReplicaSpecs.exists(role, role.matches('^(?i:Master|Worker)$')))
          optionalOldSelf: true
          message: has no role that trains; add a Master, a Worker or both
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.spec.pytorchReplicaSpecs.exists(role, role.matches(''^(?i:Master|Worker)$''))) || !(oldSelf.spec.pytorchReplicaSpecs.exists(role, role.matches(''^(?i:Master|Worker)$'')))'
          message: has no role that trains; add a Master, a Worker or both
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: oldSelf.hasValue() || (self.spec.pytorchReplicaSpecs.all(role, !role.matches('^(?i:AIMaster|Master)$') || !has(self.spec.pytorchReplicaSpecs[role].replicas) || self.spec.pytorchReplicaSpecs[role].replicas == 1))
          optionalOldSelf: true
          message: 'a job has one AIMaster and one Master at most; use ''replicas: 1'', and add Workers'
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.spec.pytorchReplicaSpecs.all(role, !role.matches(''^(?i:AIMaster|Master)$'') || !has(self.spec.pytorchReplicaSpecs[role].replicas) || self.spec.pytorchReplicaSpecs[role].replicas == 1)) || !(oldSelf.spec.pytorchReplicaSpecs.all(role, !role.matches(''^(?i:AIMaster|Master)$'') || !has(oldSelf.spec.pytorchReplicaSpecs[role].replicas) || oldSelf.spec.pytorchReplicaSpecs[role].replicas == 1))'
          message: 'a job has one AIMaster and one Master at most; use ''replicas: 1'', and add Workers'
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || !(has(oldSelf.spec) && has(oldSelf.spec.schedulingPolicy) && has(oldSelf.spec.schedulingPolicy.queue)) || (has(self.spec) && has(self.spec.schedulingPolicy) && has(self.spec.schedulingPolicy.queue) && self.spec.schedulingPolicy.queue == oldSelf.spec.schedulingPolicy.queue)'
          message: spec.schedulingPolicy.queue cannot be changed once it is set; create a new job
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: State
      type: string
      jsonPath: ".status.conditions[-1:].type"
    - name: Age
      type: date
      jsonPath: ".metadata.creationTimestamp"
    - name: Model-Version
      type: string
      jsonPath: ".status.modelVersionName"
    - name: Cache-Backend
      type: string
      jsonPath: ".status.cacheBackendName"
    - name: Max-Lifetime
      type: integer
      jsonPath: ".spec.activeDeadlineSeconds"
    - name: TTL-After-Finished
      type: integer
      jsonPath: ".spec.ttlSecondsAfterFinished"
{{- end }}
