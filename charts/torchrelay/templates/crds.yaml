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
                      minimum: 1
                      maximum: 10000
                      type: integer
                      format: int32
                      description: 'How many pods. Default: 1.'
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
                      properties:
                        metadata:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            annotations:
                              type: object
                              additionalProperties:
                                type: string
                            creationTimestamp:
                              type: string
                              format: date-time
                            deletionGracePeriodSeconds:
                              type: integer
                              format: int64
                            deletionTimestamp:
                              type: string
                              format: date-time
                            finalizers:
                              type: array
                              items:
                                type: string
                            generateName:
                              type: string
                            generation:
                              type: integer
                              format: int64
                            labels:
                              type: object
                              additionalProperties:
                                type: string
                            managedFields:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  apiVersion:
                                    type: string
                                  fieldsType:
                                    type: string
                                  fieldsV1:
                                    x-kubernetes-preserve-unknown-fields: true
                                  manager:
                                    type: string
                                  operation:
                                    type: string
                                  subresource:
                                    type: string
                                  time:
                                    type: string
                                    format: date-time
                            name:
                              type: string
                            namespace:
                              type: string
                            ownerReferences:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  apiVersion:
                                    type: string
                                  blockOwnerDeletion:
                                    type: boolean
                                  controller:
                                    type: boolean
                                  kind:
                                    type: string
                                  name:
                                    type: string
                                  uid:
                                    type: string
                            resourceVersion:
                              type: string
                            selfLink:
                              type: string
                            uid:
                              type: string
                        spec:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            activeDeadlineSeconds:
                              type: integer
                              format: int64
                            affinity:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                nodeAffinity:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          preference:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchFields:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                          weight:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        nodeSelectorTerms:
                                          type: array
                                          items:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchFields:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                podAffinity:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          podAffinityTerm:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              labelSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              matchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              mismatchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              namespaceSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              namespaces:
                                                type: array
                                                items:
                                                  type: string
                                              topologyKey:
                                                type: string
                                          weight:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          labelSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          matchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          mismatchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          namespaceSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          namespaces:
                                            type: array
                                            items:
                                              type: string
                                          topologyKey:
                                            type: string
                                podAntiAffinity:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          podAffinityTerm:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              labelSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              matchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              mismatchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              namespaceSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              namespaces:
                                                type: array
                                                items:
                                                  type: string
                                              topologyKey:
                                                type: string
                                          weight:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          labelSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          matchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          mismatchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          namespaceSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          namespaces:
                                            type: array
                                            items:
                                              type: string
                                          topologyKey:
                                            type: string
                            automountServiceAccountToken:
                              type: boolean
                            containers:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  args:
                                    type: array
                                    items:
                                      type: string
                                  command:
                                    type: array
                                    items:
                                      type: string
                                  env:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            configMapKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            fileKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            secretKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                  envFrom:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        configMapRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                        prefix:
                                          type: string
                                        secretRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      postStart:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      preStop:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      stopSignal:
                                        type: string
                                  livenessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  name:
                                    type: string
                                  ports:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        containerPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        hostIP:
                                          type: string
                                        hostPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                  readinessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  resizePolicy:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                  resources:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claims:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                      limits:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                      requests:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                type: integer
                                                format: int32
                                  securityContext:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      capabilities:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          add:
                                            type: array
                                            items:
                                              type: string
                                          drop:
                                            type: array
                                            items:
                                              type: string
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        type: integer
                                        format: int64
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        type: integer
                                        format: int64
                                      seLinuxOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                      seccompProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      windowsOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                  startupProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                  volumeMounts:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        bindMountOptions:
                                          type: array
                                          items:
                                            type: string
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                  workingDir:
                                    type: string
                            dnsConfig:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                nameservers:
                                  type: array
                                  items:
                                    type: string
                                options:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      name:
                                        type: string
                                      value:
                                        type: string
                                searches:
                                  type: array
                                  items:
                                    type: string
                            dnsPolicy:
                              type: string
                            enableServiceLinks:
                              type: boolean
                            ephemeralContainers:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  args:
                                    type: array
                                    items:
                                      type: string
                                  command:
                                    type: array
                                    items:
                                      type: string
                                  env:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            configMapKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            fileKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            secretKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                  envFrom:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        configMapRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                        prefix:
                                          type: string
                                        secretRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      postStart:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      preStop:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      stopSignal:
                                        type: string
                                  livenessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  name:
                                    type: string
                                  ports:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        containerPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        hostIP:
                                          type: string
                                        hostPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                  readinessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  resizePolicy:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                  resources:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claims:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                      limits:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                      requests:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                type: integer
                                                format: int32
                                  securityContext:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      capabilities:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          add:
                                            type: array
                                            items:
                                              type: string
                                          drop:
                                            type: array
                                            items:
                                              type: string
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        type: integer
                                        format: int64
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        type: integer
                                        format: int64
                                      seLinuxOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                      seccompProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      windowsOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                  startupProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  targetContainerName:
                                    type: string
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                  volumeMounts:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        bindMountOptions:
                                          type: array
                                          items:
                                            type: string
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                  workingDir:
                                    type: string
                            evictionResponders:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                                  priority:
                                    minimum: -2147483648
                                    maximum: 2147483647
                                    type: integer
                                    format: int32
                            hostAliases:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  hostnames:
                                    type: array
                                    items:
                                      type: string
                                  ip:
                                    type: string
                            hostIPC:
                              type: boolean
                            hostNetwork:
                              type: boolean
                            hostPID:
                              type: boolean
                            hostUsers:
                              type: boolean
                            hostname:
                              type: string
                            hostnameOverride:
                              type: string
                            imagePullSecrets:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                            initContainers:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  args:
                                    type: array
                                    items:
                                      type: string
                                  command:
                                    type: array
                                    items:
                                      type: string
                                  env:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            configMapKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            fileKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            secretKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                  envFrom:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        configMapRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                        prefix:
                                          type: string
                                        secretRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      postStart:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      preStop:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      stopSignal:
                                        type: string
                                  livenessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  name:
                                    type: string
                                  ports:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        containerPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        hostIP:
                                          type: string
                                        hostPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                  readinessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  resizePolicy:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                  resources:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claims:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                      limits:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                      requests:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                type: integer
                                                format: int32
                                  securityContext:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      capabilities:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          add:
                                            type: array
                                            items:
                                              type: string
                                          drop:
                                            type: array
                                            items:
                                              type: string
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        type: integer
                                        format: int64
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        type: integer
                                        format: int64
                                      seLinuxOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                      seccompProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      windowsOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                  startupProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                  volumeMounts:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        bindMountOptions:
                                          type: array
                                          items:
                                            type: string
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                  workingDir:
                                    type: string
                            nodeName:
                              type: string
                            nodeSelector:
                              type: object
                              additionalProperties:
                                type: string
                            os:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  type: string
                            overhead:
                              type: object
                              additionalProperties:
                                x-kubernetes-preserve-unknown-fields: true
                                pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                minProperties: 1
                                maxProperties: 0
                                minItems: 1
                                maxItems: 0
                                not:
                                  enum:
                                  - true
                                  - false
                            preemptionPolicy:
                              type: string
                            priority:
                              minimum: -2147483648
                              maximum: 2147483647
                              type: integer
                              format: int32
                            priorityClassName:
                              type: string
                            readinessGates:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  conditionType:
                                    type: string
                            resourceClaims:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                                  resourceClaimName:
                                    type: string
                                  resourceClaimTemplateName:
                                    type: string
                            resources:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      name:
                                        type: string
                                      request:
                                        type: string
                                limits:
                                  type: object
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                    pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                    minProperties: 1
                                    maxProperties: 0
                                    minItems: 1
                                    maxItems: 0
                                    not:
                                      enum:
                                      - true
                                      - false
                                requests:
                                  type: object
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                    pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                    minProperties: 1
                                    maxProperties: 0
                                    minItems: 1
                                    maxItems: 0
                                    not:
                                      enum:
                                      - true
                                      - false
                            restartPolicy:
                              type: string
                            runtimeClassName:
                              type: string
                            schedulerName:
                              type: string
                            schedulingGates:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                            schedulingGroup:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                podGroupName:
                                  type: string
                            securityContext:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                appArmorProfile:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    localhostProfile:
                                      type: string
                                    type:
                                      type: string
                                fsGroup:
                                  type: integer
                                  format: int64
                                fsGroupChangePolicy:
                                  type: string
                                runAsGroup:
                                  type: integer
                                  format: int64
                                runAsNonRoot:
                                  type: boolean
                                runAsUser:
                                  type: integer
                                  format: int64
                                seLinuxChangePolicy:
                                  type: string
                                seLinuxOptions:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    level:
                                      type: string
                                    role:
                                      type: string
                                    type:
                                      type: string
                                    user:
                                      type: string
                                seccompProfile:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    localhostProfile:
                                      type: string
                                    type:
                                      type: string
                                supplementalGroups:
                                  type: array
                                  items:
                                    type: integer
                                    format: int64
                                supplementalGroupsPolicy:
                                  type: string
                                sysctls:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      name:
                                        type: string
                                      value:
                                        type: string
                                windowsOptions:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    gmsaCredentialSpec:
                                      type: string
                                    gmsaCredentialSpecName:
                                      type: string
                                    hostProcess:
                                      type: boolean
                                    runAsUserName:
                                      type: string
                            serviceAccount:
                              type: string
                            serviceAccountName:
                              type: string
                            setHostnameAsFQDN:
                              type: boolean
                            shareProcessNamespace:
                              type: boolean
                            subdomain:
                              type: string
                            terminationGracePeriodSeconds:
                              type: integer
                              format: int64
                            tolerations:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  effect:
                                    type: string
                                  key:
                                    type: string
                                  operator:
                                    type: string
                                  tolerationSeconds:
                                    type: integer
                                    format: int64
                                  value:
                                    type: string
                            topologySpreadConstraints:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  labelSelector:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      matchExpressions:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            key:
                                              type: string
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                type: string
                                      matchLabels:
                                        type: object
                                        additionalProperties:
                                          type: string
                                  matchLabelKeys:
                                    type: array
                                    items:
                                      type: string
                                  maxSkew:
                                    minimum: -2147483648
                                    maximum: 2147483647
                                    type: integer
                                    format: int32
                                  minDomains:
                                    minimum: -2147483648
                                    maximum: 2147483647
                                    type: integer
                                    format: int32
                                  nodeAffinityPolicy:
                                    type: string
                                  nodeTaintsPolicy:
                                    type: string
                                  topologyKey:
                                    type: string
                                  whenUnsatisfiable:
                                    type: string
                            volumes:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  awsElasticBlockStore:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      partition:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      readOnly:
                                        type: boolean
                                      volumeID:
                                        type: string
                                  azureDisk:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      cachingMode:
                                        type: string
                                      diskName:
                                        type: string
                                      diskURI:
                                        type: string
                                      fsType:
                                        type: string
                                      kind:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  azureFile:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      readOnly:
                                        type: boolean
                                      secretName:
                                        type: string
                                      shareName:
                                        type: string
                                  cephfs:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      monitors:
                                        type: array
                                        items:
                                          type: string
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretFile:
                                        type: string
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      user:
                                        type: string
                                  cinder:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      volumeID:
                                        type: string
                                  configMap:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      items:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            key:
                                              type: string
                                            mode:
                                              minimum: -2147483648
                                              maximum: 2147483647
                                              type: integer
                                              format: int32
                                            path:
                                              type: string
                                            user:
                                              type: integer
                                              format: int64
                                      name:
                                        type: string
                                      optional:
                                        type: boolean
                                  csi:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      driver:
                                        type: string
                                      fsType:
                                        type: string
                                      nodePublishSecretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      readOnly:
                                        type: boolean
                                      volumeAttributes:
                                        type: object
                                        additionalProperties:
                                          type: string
                                  downwardAPI:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      items:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            mode:
                                              minimum: -2147483648
                                              maximum: 2147483647
                                              type: integer
                                              format: int32
                                            path:
                                              type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            user:
                                              type: integer
                                              format: int64
                                  emptyDir:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      medium:
                                        type: string
                                      mode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      sizeLimit:
                                        x-kubernetes-preserve-unknown-fields: true
                                        pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                        minProperties: 1
                                        maxProperties: 0
                                        minItems: 1
                                        maxItems: 0
                                        not:
                                          enum:
                                          - true
                                          - false
                                  ephemeral:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      volumeClaimTemplate:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          metadata:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              annotations:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                              creationTimestamp:
                                                type: string
                                                format: date-time
                                              deletionGracePeriodSeconds:
                                                type: integer
                                                format: int64
                                              deletionTimestamp:
                                                type: string
                                                format: date-time
                                              finalizers:
                                                type: array
                                                items:
                                                  type: string
                                              generateName:
                                                type: string
                                              generation:
                                                type: integer
                                                format: int64
                                              labels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                              managedFields:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    apiVersion:
                                                      type: string
                                                    fieldsType:
                                                      type: string
                                                    fieldsV1:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    manager:
                                                      type: string
                                                    operation:
                                                      type: string
                                                    subresource:
                                                      type: string
                                                    time:
                                                      type: string
                                                      format: date-time
                                              name:
                                                type: string
                                              namespace:
                                                type: string
                                              ownerReferences:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    apiVersion:
                                                      type: string
                                                    blockOwnerDeletion:
                                                      type: boolean
                                                    controller:
                                                      type: boolean
                                                    kind:
                                                      type: string
                                                    name:
                                                      type: string
                                                    uid:
                                                      type: string
                                              resourceVersion:
                                                type: string
                                              selfLink:
                                                type: string
                                              uid:
                                                type: string
                                          spec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              accessModes:
                                                type: array
                                                items:
                                                  type: string
                                              dataSource:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  apiGroup:
                                                    type: string
                                                  kind:
                                                    type: string
                                                  name:
                                                    type: string
                                              dataSourceRef:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  apiGroup:
                                                    type: string
                                                  kind:
                                                    type: string
                                                  name:
                                                    type: string
                                                  namespace:
                                                    type: string
                                              resources:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  limits:
                                                    type: object
                                                    additionalProperties:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                      minProperties: 1
                                                      maxProperties: 0
                                                      minItems: 1
                                                      maxItems: 0
                                                      not:
                                                        enum:
                                                        - true
                                                        - false
                                                  requests:
                                                    type: object
                                                    additionalProperties:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                      minProperties: 1
                                                      maxProperties: 0
                                                      minItems: 1
                                                      maxItems: 0
                                                      not:
                                                        enum:
                                                        - true
                                                        - false
                                              selector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              storageClassName:
                                                type: string
                                              volumeAttributesClassName:
                                                type: string
                                              volumeMode:
                                                type: string
                                              volumeName:
                                                type: string
                                  fc:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      lun:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      readOnly:
                                        type: boolean
                                      targetWWNs:
                                        type: array
                                        items:
                                          type: string
                                      wwids:
                                        type: array
                                        items:
                                          type: string
                                  flexVolume:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      driver:
                                        type: string
                                      fsType:
                                        type: string
                                      options:
                                        type: object
                                        additionalProperties:
                                          type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                  flocker:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      datasetName:
                                        type: string
                                      datasetUUID:
                                        type: string
                                  gcePersistentDisk:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      partition:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      pdName:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  gitRepo:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      directory:
                                        type: string
                                      repository:
                                        type: string
                                      revision:
                                        type: string
                                  glusterfs:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      endpoints:
                                        type: string
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  hostPath:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      path:
                                        type: string
                                      type:
                                        type: string
                                  image:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      pullPolicy:
                                        type: string
                                      reference:
                                        type: string
                                  iscsi:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      chapAuthDiscovery:
                                        type: boolean
                                      chapAuthSession:
                                        type: boolean
                                      fsType:
                                        type: string
                                      initiatorName:
                                        type: string
                                      iqn:
                                        type: string
                                      iscsiInterface:
                                        type: string
                                      lun:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      portals:
                                        type: array
                                        items:
                                          type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      targetPortal:
                                        type: string
                                  name:
                                    type: string
                                  nfs:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      server:
                                        type: string
                                  persistentVolumeClaim:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claimName:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  photonPersistentDisk:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      pdID:
                                        type: string
                                  portworxVolume:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      volumeID:
                                        type: string
                                  projected:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      sources:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            clusterTrustBundle:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                labelSelector:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    matchExpressions:
                                                      type: array
                                                      items:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                        properties:
                                                          key:
                                                            type: string
                                                          operator:
                                                            type: string
                                                          values:
                                                            type: array
                                                            items:
                                                              type: string
                                                    matchLabels:
                                                      type: object
                                                      additionalProperties:
                                                        type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                signerName:
                                                  type: string
                                                user:
                                                  type: integer
                                                  format: int64
                                            configMap:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                items:
                                                  type: array
                                                  items:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                    properties:
                                                      key:
                                                        type: string
                                                      mode:
                                                        minimum: -2147483648
                                                        maximum: 2147483647
                                                        type: integer
                                                        format: int32
                                                      path:
                                                        type: string
                                                      user:
                                                        type: integer
                                                        format: int64
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            downwardAPI:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                items:
                                                  type: array
                                                  items:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                    properties:
                                                      fieldRef:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                        properties:
                                                          apiVersion:
                                                            type: string
                                                          fieldPath:
                                                            type: string
                                                      mode:
                                                        minimum: -2147483648
                                                        maximum: 2147483647
                                                        type: integer
                                                        format: int32
                                                      path:
                                                        type: string
                                                      resourceFieldRef:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                        properties:
                                                          containerName:
                                                            type: string
                                                          divisor:
                                                            x-kubernetes-preserve-unknown-fields: true
                                                            pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                            minProperties: 1
                                                            maxProperties: 0
                                                            minItems: 1
                                                            maxItems: 0
                                                            not:
                                                              enum:
                                                              - true
                                                              - false
                                                          resource:
                                                            type: string
                                                      user:
                                                        type: integer
                                                        format: int64
                                            podCertificate:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                certificateChainPath:
                                                  type: string
                                                credentialBundlePath:
                                                  type: string
                                                keyPath:
                                                  type: string
                                                keyType:
                                                  type: string
                                                maxExpirationSeconds:
                                                  minimum: -2147483648
                                                  maximum: 2147483647
                                                  type: integer
                                                  format: int32
                                                signerName:
                                                  type: string
                                                user:
                                                  type: integer
                                                  format: int64
                                                userAnnotations:
                                                  type: object
                                                  additionalProperties:
                                                    type: string
                                            secret:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                items:
                                                  type: array
                                                  items:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                    properties:
                                                      key:
                                                        type: string
                                                      mode:
                                                        minimum: -2147483648
                                                        maximum: 2147483647
                                                        type: integer
                                                        format: int32
                                                      path:
                                                        type: string
                                                      user:
                                                        type: integer
                                                        format: int64
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            serviceAccountToken:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                audience:
                                                  type: string
                                                expirationSeconds:
                                                  type: integer
                                                  format: int64
                                                path:
                                                  type: string
                                                user:
                                                  type: integer
                                                  format: int64
                                  quobyte:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      group:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      registry:
                                        type: string
                                      tenant:
                                        type: string
                                      user:
                                        type: string
                                      volume:
                                        type: string
                                  rbd:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      image:
                                        type: string
                                      keyring:
                                        type: string
                                      monitors:
                                        type: array
                                        items:
                                          type: string
                                      pool:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      user:
                                        type: string
                                  scaleIO:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      gateway:
                                        type: string
                                      protectionDomain:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      sslEnabled:
                                        type: boolean
                                      storageMode:
                                        type: string
                                      storagePool:
                                        type: string
                                      system:
                                        type: string
                                      volumeName:
                                        type: string
                                  secret:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      items:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            key:
                                              type: string
                                            mode:
                                              minimum: -2147483648
                                              maximum: 2147483647
                                              type: integer
                                              format: int32
                                            path:
                                              type: string
                                            user:
                                              type: integer
                                              format: int64
                                      optional:
                                        type: boolean
                                      secretName:
                                        type: string
                                  storageos:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      volumeName:
                                        type: string
                                      volumeNamespace:
                                        type: string
                                  vsphereVolume:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      storagePolicyID:
                                        type: string
                                      storagePolicyName:
                                        type: string
                                      volumePath:
                                        type: string
                      description: The pod. Container 'pytorch' trains. See 'kubectl explain podtemplate.template'.
                  required:
                  - template
                maxProperties: 8
              nprocPerNode:
                minimum: -2147483648
                maximum: 2147483647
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
                    minimum: 0
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: 'Delete the job this long after it finishes. Default: keep it.'
                  activeDeadlineSeconds:
                    type: integer
                    format: int64
                    description: Fail the job this long after it starts or resumes.
                    minimum: 0
                    maximum: 2147483647
                  backoffLimit:
                    minimum: 0
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: 'Container restarts and pod failures to allow. Default: no limit.'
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
                        minimum: 0
                        maximum: 2147483647
                        type: integer
                        format: int32
                        description: 'Pods that must be placed together. Default: all.'
                      queue:
                        type: string
                        description: The scheduler's queue. Once set, it cannot be changed.
                      minResources:
                        type: object
                        description: Resources that the gang needs to start.
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                          minProperties: 1
                          maxProperties: 0
                          minItems: 1
                          maxItems: 0
                          not:
                            enum:
                            - true
                            - false
                      priorityClass:
                        type: string
                        description: The gang's priority class.
                      scheduleTimeoutSeconds:
                        minimum: 0
                        maximum: 2147483647
                        type: integer
                        format: int32
                        description: How long the scheduler waits for the whole gang.
                default: {}
              elasticPolicy:
                type: object
                description: Settings for torchrun's elastic mode, passed as PET_* variables.
                properties:
                  minReplicas:
                    minimum: 1
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: 'Fewest Workers to train with. Default: maxReplicas.'
                  maxReplicas:
                    minimum: 1
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: 'Most Workers to train with. Default: minReplicas, or the Workers.'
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
                    minimum: 1
                    maximum: 65535
                    type: integer
                    format: int32
                    description: 'The rendezvous port. Default: the Worker''s pytorchjob-port.'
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
                    minimum: 1
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: 'Deprecated: use spec.nprocPerNode.'
                  maxRestarts:
                    minimum: 0
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: How often torchrun restarts its processes.
                  metrics:
                    type: array
                    description: autoscaling/v2 metrics to scale the Workers by.
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        containerResource:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            container:
                              type: string
                            name:
                              type: string
                            target:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                averageUtilization:
                                  minimum: -2147483648
                                  maximum: 2147483647
                                  type: integer
                                  format: int32
                                averageValue:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                                type:
                                  type: string
                                value:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                        external:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            metric:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  type: string
                                selector:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    matchExpressions:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          key:
                                            type: string
                                          operator:
                                            type: string
                                          values:
                                            type: array
                                            items:
                                              type: string
                                    matchLabels:
                                      type: object
                                      additionalProperties:
                                        type: string
                            target:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                averageUtilization:
                                  minimum: -2147483648
                                  maximum: 2147483647
                                  type: integer
                                  format: int32
                                averageValue:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                                type:
                                  type: string
                                value:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                        object:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            describedObject:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                apiVersion:
                                  type: string
                                kind:
                                  type: string
                                name:
                                  type: string
                            metric:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  type: string
                                selector:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    matchExpressions:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          key:
                                            type: string
                                          operator:
                                            type: string
                                          values:
                                            type: array
                                            items:
                                              type: string
                                    matchLabels:
                                      type: object
                                      additionalProperties:
                                        type: string
                            target:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                averageUtilization:
                                  minimum: -2147483648
                                  maximum: 2147483647
                                  type: integer
                                  format: int32
                                averageValue:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                                type:
                                  type: string
                                value:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                        pods:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            metric:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  type: string
                                selector:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    matchExpressions:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          key:
                                            type: string
                                          operator:
                                            type: string
                                          values:
                                            type: array
                                            items:
                                              type: string
                                    matchLabels:
                                      type: object
                                      additionalProperties:
                                        type: string
                            target:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                averageUtilization:
                                  minimum: -2147483648
                                  maximum: 2147483647
                                  type: integer
                                  format: int32
                                averageValue:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                                type:
                                  type: string
                                value:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                        resource:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            name:
                              type: string
                            target:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                averageUtilization:
                                  minimum: -2147483648
                                  maximum: 2147483647
                                  type: integer
                                  format: int32
                                averageValue:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                                type:
                                  type: string
                                value:
                                  x-kubernetes-preserve-unknown-fields: true
                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                  minProperties: 1
                                  maxProperties: 0
                                  minItems: 1
                                  maxItems: 0
                                  not:
                                    enum:
                                    - true
                                    - false
                        type:
                          type: string
                      description: See 'kubectl explain hpa.spec.metrics'.
              cleanPodPolicy:
                type: string
                description: The older spelling of runPolicy.cleanPodPolicy. Give one or the other.
                enum:
                - None
                - Running
                - All
              ttlSecondsAfterFinished:
                minimum: 0
                maximum: 2147483647
                type: integer
                format: int32
                description: The older spelling of runPolicy.ttlSecondsAfterFinished. Give one or the other.
              activeDeadlineSeconds:
                type: integer
                format: int64
                description: The older spelling of runPolicy.activeDeadlineSeconds. Give one or the other.
                minimum: 0
                maximum: 2147483647
              backoffLimit:
                minimum: 0
                maximum: 2147483647
                type: integer
                format: int32
                description: The older spelling of runPolicy.backoffLimit. Give one or the other.
            required:
            - pytorchReplicaSpecs
          status:
            type: object
            description: The observed state of the job.
            properties:
              conditions:
                type: array
                items:
                  type: object
                  description: One state that the job is or was in.
                  properties:
                    type:
                      type: string
                      description: Created, Running, Restarting, Suspended, Succeeded or Failed; or ReplicaFailure.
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
                      format: date-time
                      type: string
                      description: When this entry was written.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When its status last changed.
                  required:
                  - type
                  - status
                description: The last entry is the job's state.
              replicaStatuses:
                type: object
                additionalProperties:
                  type: object
                  description: The pods of one role.
                  properties:
                    active:
                      type: integer
                      format: int32
                      minimum: 0
                      description: Running pods.
                    succeeded:
                      type: integer
                      format: int32
                      minimum: 0
                      description: Pods that succeeded.
                    failed:
                      type: integer
                      format: int32
                      minimum: 0
                      description: Pods that failed or are being deleted.
                    selector:
                      type: string
                      description: The label selector of the role's pods.
                    activeIndexes:
                      type: string
                      description: The running replicas, such as 0-3,7. One that later has no pod counts as lost.
                    succeededIndexes:
                      type: string
                      description: The replicas that succeeded. They do not run again, even if their pods are deleted.
                description: Pod counts by role.
              startTime:
                format: date-time
                type: string
                description: When the job started or last resumed.
              completionTime:
                format: date-time
                type: string
                description: When the job finished.
              retries:
                type: object
                description: What counts against backoffLimit.
                properties:
                  containerRestarts:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Containers restarted in place.
                  podFailures:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Pods that failed or were deleted while running.
                  counted:
                    type: object
                    additionalProperties:
                      type: integer
                      format: int32
                      minimum: 0
                    description: The restarts that are already counted, by pod UID prefix.
              dismissedPods:
                type: array
                items:
                  type: string
                description: The UID prefixes of pods that are being removed. How they end no longer affects the job.
              failure:
                type: object
                description: Why the job has failed.
                properties:
                  reason:
                    type: string
                    description: Stopped, DeadlineExceeded, BackoffLimitExceeded, PodFailed, Fault or RetriesUsedUp.
                  message:
                    type: string
                    description: The cause, for people, as a clause that does not name the job.
                  pod:
                    type: string
                    description: The pod at fault, in a job that is not supervised.
                  container:
                    type: string
                    description: Its container that failed.
                  exitCode:
                    type: integer
                    format: int32
                    minimum: -2147483648
                    description: That container's exit code.
                  podReason:
                    type: string
                    description: Such as OOMKilled, Evicted or Deleted.
                required:
                - reason
                - message
              supervision:
                type: object
                description: The state of a supervised job.
                properties:
                  credential:
                    type: string
                    description: The SHA-256 of the token that the job's agents hold.
                  argumentsInVariables:
                    type: boolean
                    description: Whether its agents take their arguments from environment variables. Older agents do not.
                  attempt:
                    type: object
                    description: The newest attempt.
                    properties:
                      number:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The attempt's number, from 1.
                      members:
                        type: string
                        description: Its pods in rank order, as comma-separated UID prefixes.
                      ranksPerPod:
                        type: array
                        items:
                          type: integer
                          format: int32
                          minimum: 0
                        description: The number of ranks in each pod, or one number if all have the same.
                      masterHost:
                        type: string
                        description: Rank 0's address.
                      masterPort:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The port of rank 0's store.
                      startedAt:
                        format: date-time
                        type: string
                        description: When it was assigned.
                      coldReason:
                        type: string
                        description: Why its ranks start cold, if they do.
                      stepToBeat:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The highest step of earlier attempts.
                      savedBefore:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The step of the job's last checkpoint when it started.
                      succeeded:
                        type: string
                        description: The members whose ranks have all exited 0, such as 0-3,7. Their pods are no longer needed.
                      released:
                        type: string
                        description: The members whose pods are known to be leaving, so that their loss is no new fault.
                      handoverUntil:
                        format: date-time
                        type: string
                        description: Until when it may run on while a leaving pod's replacement starts.
                      stoppedAt:
                        format: date-time
                        type: string
                        description: When it was told to stop. From then on it cannot succeed.
                      graceSeconds:
                        type: integer
                        format: int32
                        minimum: 0
                        description: How long its ranks may take to stop.
                      stalledSince:
                        format: date-time
                        type: string
                        description: The time of its last progress, once that is unusually long ago. Only --hang-after acts on it.
                      pausedRanks:
                        type: string
                        description: The ranks that wait for a debugger or are in one, such as 0-3,7. Meanwhile it is not taken for hung.
                      cause:
                        type: object
                        description: The best explanation so far of why it ended.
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
                            minimum: 0
                            description: The attempt that it ended.
                          rank:
                            type: integer
                            format: int32
                            minimum: 0
                            description: The rank at fault.
                          pod:
                            type: string
                            description: The pod at fault.
                          node:
                            type: string
                            description: That pod's node.
                          container:
                            type: string
                            description: The container that failed the pod.
                          exitCode:
                            type: integer
                            format: int32
                            minimum: -2147483648
                            description: The exit code of the rank or container.
                          signal:
                            type: string
                            description: The signal that killed it.
                          error:
                            type: string
                            description: The exception that it raised.
                          place:
                            type: string
                            description: The file and line that raised the exception.
                          traceback:
                            type: string
                            description: The end of its traceback, stack or error output.
                          lostSteps:
                            type: integer
                            format: int64
                            minimum: 0
                            description: The steps that a planned stop did not save. The message says why.
                        required:
                        - kind
                        - message
                      endedAt:
                        format: date-time
                        type: string
                        description: When the last process of its reachable members had exited.
                    required:
                    - number
                    - members
                    - ranksPerPod
                    - masterHost
                    - masterPort
                    - startedAt
                  lastCause:
                    type: object
                    description: Why the last attempt ended, or why none could start.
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
                        minimum: 0
                        description: The attempt that it ended.
                      rank:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The rank at fault.
                      pod:
                        type: string
                        description: The pod at fault.
                      node:
                        type: string
                        description: That pod's node.
                      container:
                        type: string
                        description: The container that failed the pod.
                      exitCode:
                        type: integer
                        format: int32
                        minimum: -2147483648
                        description: The exit code of the rank or container.
                      signal:
                        type: string
                        description: The signal that killed it.
                      error:
                        type: string
                        description: The exception that it raised.
                      place:
                        type: string
                        description: The file and line that raised the exception.
                      traceback:
                        type: string
                        description: The end of its traceback, stack or error output.
                      lostSteps:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The steps that a planned stop did not save. The message says why.
                    required:
                    - kind
                    - message
                  retriesUsed:
                    type: integer
                    format: int32
                    minimum: 0
                    description: The restarts that count against backoffLimit. An hour of progress clears them.
                  progressSeconds:
                    type: integer
                    format: int32
                    minimum: 0
                    description: The time that ended attempts spent making progress since a retry was last used.
                  idleRestarts:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Restarts in a row with no progress between them.
                  podRound:
                    type: integer
                    format: int32
                    minimum: 0
                    description: How often pods have failed outside an attempt. Other pods of the same round cost no retry.
                  notBefore:
                    format: date-time
                    type: string
                    description: The end of the current back-off.
                  spareFailures:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Failures of pods that the job can train without. They only delay the next new pod.
                  refillAt:
                    format: date-time
                    type: string
                    description: When the next such pod may be created.
                  waitingSince:
                    format: date-time
                    type: string
                    description: Since when the job has been waiting for its pods to be ready.
                  avoidedNodes:
                    type: object
                    additionalProperties:
                      format: date-time
                      type: string
                    description: Nodes that new pods avoid, and until when.
                  faultyNodes:
                    type: object
                    additionalProperties:
                      format: date-time
                      type: string
                    description: Nodes that had a device fault, and when. New pods avoid them for the rest of the job.
                  allowedNodes:
                    type: object
                    additionalProperties:
                      format: date-time
                      type: string
                    description: Nodes that the job needs in spite of earlier device faults, and since when.
                  nodeFaults:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Faults of nodes since the job last made lasting progress. The first few cost no retry.
                  cutOffSince:
                    format: date-time
                    type: string
                    description: Since when most agents have been unreachable, which is treated as a network partition.
                  reconnectedAt:
                    format: date-time
                    type: string
                    description: When the last partition ended. The agents' timeouts count from then.
                  step:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The highest step that any attempt has reported.
                  savedStep:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The step of the last checkpoint reported.
                  savedPlace:
                    type: string
                    description: That checkpoint's path or URL.
                  savedAt:
                    format: date-time
                    type: string
                    description: When it was reported.
                  saveFailure:
                    type: object
                    description: The newest attempt's last save, if that failed.
                    properties:
                      step:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The checkpoint's step.
                      reason:
                        type: string
                        description: The error that the rank reported.
                    required:
                    - step
                  snapshotStep:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The step of the snapshot that ended attempts left in the pods' memory, if storage lacked it.
                  discardSnapshots:
                    type: string
                    description: Why the next attempt does not resume from the snapshots that the last one left in memory.
                  pendingFailure:
                    type: object
                    description: Why the job fails once the current attempt has ended.
                    properties:
                      reason:
                        type: string
                        description: Fault or RetriesUsedUp.
                      message:
                        type: string
                        description: The cause, for people.
                      deadline:
                        format: date-time
                        type: string
                        description: When that attempt is stopped, if it has not ended.
                    required:
                    - reason
                    - message
                    - deadline
                  trainingSince:
                    format: date-time
                    type: string
                    description: The time of the job's first optimizer step. Older files are not its checkpoints.
                  divergedAfter:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The saved step when the training last diverged, or 0 if there was none.
                  stepRecordedAt:
                    format: date-time
                    type: string
                    description: When step, savedStep and progress were written.
                  progress:
                    type: object
                    description: The training's latest figures. They are rewritten every few seconds while it runs.
                    properties:
                      attempt:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The attempt that they come from.
                      step:
                        type: integer
                        format: int64
                        minimum: 0
                        description: Its current step. If the script reports none, the optimizer steps of all attempts.
                      stepOffset:
                        type: integer
                        format: int64
                        minimum: 0
                        description: If the script reports no steps, the optimizer steps of the earlier attempts.
                      totalSteps:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The step at which the script expects to end.
                      stepsPerSecond:
                        type: number
                        description: Its speed over the last 20 s.
                      snapshotStep:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The step of its newest snapshot in memory.
                      series:
                        type: object
                        additionalProperties:
                          type: string
                        description: The logged numbers by name, downsampled, as space-separated STEP:VALUE.
                      throughput:
                        type: string
                        description: Its steps a second, in the same form.
                      ranks:
                        type: string
                        description: Comma-separated rows of a rank; its ms a step for data, compute, waiting and garbage collection; and its GPU's index, percent of use, and MiB used and in all. A dash is unknown. Beyond 512 ranks, the slowest of each run of ranks.
                      slowness:
                        type: object
                        description: 'What holds the training back: one slow rank, or data that all ranks wait for.'
                        properties:
                          kind:
                            type: string
                            description: SlowRank or DataBound.
                          cause:
                            type: string
                            description: 'Where the time goes: data, compute or gc.'
                          costPercent:
                            type: integer
                            format: int32
                            minimum: 0
                            description: The share of the job's time that it costs.
                          rank:
                            type: integer
                            format: int32
                            minimum: 0
                            description: The slowest rank.
                          pod:
                            type: string
                            description: That rank's pod.
                          node:
                            type: string
                            description: That rank's node.
                          slowerPercent:
                            type: integer
                            format: int32
                            minimum: 0
                            description: How much longer that rank works on a step than its peers do.
                          otherRanks:
                            type: integer
                            format: int32
                            minimum: 0
                            description: How many other ranks are slow too.
                        required:
                        - kind
                        - cause
                        - costPercent
                  history:
                    type: object
                    description: Where the job's time went. 'torchrelay history' shows it.
                    properties:
                      bookedUntil:
                        format: date-time
                        type: string
                        description: earlier, attempts and wait account for all time from the job's creation until then.
                      attempts:
                        type: array
                        items:
                          type: object
                          description: One attempt. Its texts are truncated as it gets older.
                          properties:
                            number:
                              type: integer
                              format: int32
                              minimum: 0
                              description: The attempt's number, from 1.
                            startedAt:
                              format: date-time
                              type: string
                              description: When it was assigned.
                            pods:
                              type: integer
                              format: int32
                              minimum: 0
                              description: How many pods it had.
                            worldSize:
                              type: integer
                              format: int32
                              minimum: 0
                              description: How many ranks it had.
                            gpus:
                              type: integer
                              format: int32
                              minimum: 0
                              description: How many GPUs its pods held.
                            cold:
                              type: boolean
                              description: Whether its ranks started cold, without the fork server.
                            seconds:
                              type: object
                              additionalProperties:
                                type: number
                              description: Its seconds by activity, including the wait before it.
                            delayedBy:
                              type: string
                              description: Why pods last failed to start in that wait.
                            firstStep:
                              type: integer
                              format: int64
                              minimum: 0
                              description: The step that it began from.
                            lastStep:
                              type: integer
                              format: int64
                              minimum: 0
                              description: The highest step that it reported.
                            savedStep:
                              type: integer
                              format: int64
                              minimum: 0
                              description: The step of its last checkpoint.
                            fromSnapshot:
                              type: boolean
                              description: Whether it resumed from a snapshot in memory, and not from storage.
                            saveFailure:
                              type: object
                              description: Its last failed save, even if a later one succeeded.
                              properties:
                                step:
                                  type: integer
                                  format: int64
                                  minimum: 0
                                  description: The checkpoint's step.
                                reason:
                                  type: string
                                  description: The error that the rank reported.
                              required:
                              - step
                            keptFiles:
                              type: array
                              items:
                                type: string
                              description: If it started over, where the first few checkpoints that it would have overwritten were kept.
                            optimizerSteps:
                              type: integer
                              format: int64
                              minimum: 0
                              description: How many optimizer steps it took, if it reported no steps.
                            endedAt:
                              format: date-time
                              type: string
                              description: When it ended.
                            cause:
                              type: object
                              description: Why it ended. Absent while it runs, and if it succeeded.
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
                                  minimum: 0
                                  description: The attempt that it ended.
                                rank:
                                  type: integer
                                  format: int32
                                  minimum: 0
                                  description: The rank at fault.
                                pod:
                                  type: string
                                  description: The pod at fault.
                                node:
                                  type: string
                                  description: That pod's node.
                                container:
                                  type: string
                                  description: The container that failed the pod.
                                exitCode:
                                  type: integer
                                  format: int32
                                  minimum: -2147483648
                                  description: The exit code of the rank or container.
                                signal:
                                  type: string
                                  description: The signal that killed it.
                                error:
                                  type: string
                                  description: The exception that it raised.
                                place:
                                  type: string
                                  description: The file and line that raised the exception.
                                traceback:
                                  type: string
                                  description: The end of its traceback, stack or error output.
                                lostSteps:
                                  type: integer
                                  format: int64
                                  minimum: 0
                                  description: The steps that a planned stop did not save. The message says why.
                              required:
                              - kind
                              - message
                            endings:
                              type: array
                              items:
                                type: object
                                description: A text that some ranks have in common.
                                properties:
                                  ranks:
                                    type: string
                                    description: The ranks, such as 0-3,7.
                                  text:
                                    type: string
                                    description: The text.
                                required:
                                - ranks
                                - text
                              description: How its ranks exited. Those that the agent killed are left out.
                            stacks:
                              type: array
                              items:
                                type: object
                                description: A text that some ranks have in common.
                                properties:
                                  ranks:
                                    type: string
                                    description: The ranks, such as 0-3,7.
                                  text:
                                    type: string
                                    description: The text.
                                required:
                                - ranks
                                - text
                              description: The ranks' stacks in a hang, outermost frame first.
                            tails:
                              type: array
                              items:
                                type: object
                                description: A text that some ranks have in common.
                                properties:
                                  ranks:
                                    type: string
                                    description: The ranks, such as 0-3,7.
                                  text:
                                    type: string
                                    description: The text.
                                required:
                                - ranks
                                - text
                              description: The end of the ranks' output, that of the rank at fault first.
                          required:
                          - number
                          - startedAt
                          - pods
                          - worldSize
                        description: The most recent attempts, oldest first.
                      earlier:
                        type: object
                        description: The totals of older attempts, whose records have been dropped.
                        properties:
                          attempts:
                            type: integer
                            format: int32
                            minimum: 0
                            description: How many attempts there were.
                          causes:
                            type: object
                            additionalProperties:
                              type: integer
                              format: int32
                              minimum: 0
                            description: How many of them each kind of cause ended.
                          seconds:
                            type: object
                            additionalProperties:
                              type: number
                            description: Their seconds by activity.
                          gpuSeconds:
                            type: object
                            additionalProperties:
                              type: number
                            description: Their GPU-seconds by activity.
                      activity:
                        enum:
                        - queued
                        - unknown
                        - starting
                        - restarting
                        - redone
                        - training
                        - saving
                        - hung
                        type: string
                        description: 'What the job has been doing since bookedUntil. Default: queued.'
                      wait:
                        type: object
                        additionalProperties:
                          type: number
                        description: The seconds by activity since the last attempt. They will count towards the next one.
                    required:
                    - bookedUntil
              codeCommit:
                type: string
                description: The commit that the first git sync fetched, and that later pods get too.
              auxiliaryPods:
                type: object
                additionalProperties:
                  type: object
                  description: A pod that does not train, such as an initializer.
                  properties:
                    succeeded:
                      type: boolean
                      description: Whether it has succeeded. It then never runs again.
                    failures:
                      type: integer
                      format: int32
                      minimum: 0
                      description: How often it has failed.
                    lastFailed:
                      type: string
                      description: The UID prefix of the last pod that is counted in failures.
                    abandoned:
                      type: integer
                      format: int32
                      minimum: 0
                      description: How many of its pods were left on lost nodes. Those keep their names, so the next has this suffix.
                description: Of a TrainJob, the pods of its initializers and other jobs, by name.
              lastReconcileTime:
                type: string
                description: Written by Kubeflow's operators only.
                format: date-time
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
        - rule: oldSelf.hasValue() || (self.spec.pytorchReplicaSpecs.all(role, role in ['Master', 'Worker']))
          optionalOldSelf: true
          message: write the roles exactly as Master and Worker; a queue does not count the pods of any other
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (self.spec.pytorchReplicaSpecs.all(role, role in [''Master'', ''Worker''])) || !(oldSelf.spec.pytorchReplicaSpecs.all(role, role in [''Master'', ''Worker'']))'
          message: write the roles exactly as Master and Worker; a queue does not count the pods of any other
          fieldPath: ".spec.pytorchReplicaSpecs"
        - rule: oldSelf.hasValue() || (!has(self.spec.nprocPerNode) || type(self.spec.nprocPerNode) == string)
          optionalOldSelf: true
          message: must be a string; put it in quotes
          fieldPath: ".spec.nprocPerNode"
        - rule: '!(has(oldSelf.spec) && has(oldSelf.spec.pytorchReplicaSpecs)) || (!has(self.spec.nprocPerNode) || type(self.spec.nprocPerNode) == string) || !(!has(oldSelf.spec.nprocPerNode) || type(oldSelf.spec.nprocPerNode) == string)'
          message: must be a string; put it in quotes
          fieldPath: ".spec.nprocPerNode"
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
                      minimum: 0
                      maximum: 10000
                      type: integer
                      format: int32
                      description: 'How many pods. Default: 1.'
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
                      properties:
                        metadata:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            annotations:
                              type: object
                              additionalProperties:
                                type: string
                            creationTimestamp:
                              type: string
                              format: date-time
                            deletionGracePeriodSeconds:
                              type: integer
                              format: int64
                            deletionTimestamp:
                              type: string
                              format: date-time
                            finalizers:
                              type: array
                              items:
                                type: string
                            generateName:
                              type: string
                            generation:
                              type: integer
                              format: int64
                            labels:
                              type: object
                              additionalProperties:
                                type: string
                            managedFields:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  apiVersion:
                                    type: string
                                  fieldsType:
                                    type: string
                                  fieldsV1:
                                    x-kubernetes-preserve-unknown-fields: true
                                  manager:
                                    type: string
                                  operation:
                                    type: string
                                  subresource:
                                    type: string
                                  time:
                                    type: string
                                    format: date-time
                            name:
                              type: string
                            namespace:
                              type: string
                            ownerReferences:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  apiVersion:
                                    type: string
                                  blockOwnerDeletion:
                                    type: boolean
                                  controller:
                                    type: boolean
                                  kind:
                                    type: string
                                  name:
                                    type: string
                                  uid:
                                    type: string
                            resourceVersion:
                              type: string
                            selfLink:
                              type: string
                            uid:
                              type: string
                        spec:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          properties:
                            activeDeadlineSeconds:
                              type: integer
                              format: int64
                            affinity:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                nodeAffinity:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          preference:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchFields:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                          weight:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        nodeSelectorTerms:
                                          type: array
                                          items:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchFields:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                podAffinity:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          podAffinityTerm:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              labelSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              matchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              mismatchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              namespaceSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              namespaces:
                                                type: array
                                                items:
                                                  type: string
                                              topologyKey:
                                                type: string
                                          weight:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          labelSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          matchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          mismatchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          namespaceSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          namespaces:
                                            type: array
                                            items:
                                              type: string
                                          topologyKey:
                                            type: string
                                podAntiAffinity:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    preferredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          podAffinityTerm:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              labelSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              matchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              mismatchLabelKeys:
                                                type: array
                                                items:
                                                  type: string
                                              namespaceSelector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              namespaces:
                                                type: array
                                                items:
                                                  type: string
                                              topologyKey:
                                                type: string
                                          weight:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                    requiredDuringSchedulingIgnoredDuringExecution:
                                      type: array
                                      items:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          labelSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          matchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          mismatchLabelKeys:
                                            type: array
                                            items:
                                              type: string
                                          namespaceSelector:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              matchExpressions:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    key:
                                                      type: string
                                                    operator:
                                                      type: string
                                                    values:
                                                      type: array
                                                      items:
                                                        type: string
                                              matchLabels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                          namespaces:
                                            type: array
                                            items:
                                              type: string
                                          topologyKey:
                                            type: string
                            automountServiceAccountToken:
                              type: boolean
                            containers:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  args:
                                    type: array
                                    items:
                                      type: string
                                  command:
                                    type: array
                                    items:
                                      type: string
                                  env:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            configMapKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            fileKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            secretKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                  envFrom:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        configMapRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                        prefix:
                                          type: string
                                        secretRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      postStart:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      preStop:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      stopSignal:
                                        type: string
                                  livenessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  name:
                                    type: string
                                  ports:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        containerPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        hostIP:
                                          type: string
                                        hostPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                  readinessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  resizePolicy:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                  resources:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claims:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                      limits:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                      requests:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                type: integer
                                                format: int32
                                  securityContext:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      capabilities:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          add:
                                            type: array
                                            items:
                                              type: string
                                          drop:
                                            type: array
                                            items:
                                              type: string
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        type: integer
                                        format: int64
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        type: integer
                                        format: int64
                                      seLinuxOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                      seccompProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      windowsOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                  startupProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                  volumeMounts:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        bindMountOptions:
                                          type: array
                                          items:
                                            type: string
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                  workingDir:
                                    type: string
                            dnsConfig:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                nameservers:
                                  type: array
                                  items:
                                    type: string
                                options:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      name:
                                        type: string
                                      value:
                                        type: string
                                searches:
                                  type: array
                                  items:
                                    type: string
                            dnsPolicy:
                              type: string
                            enableServiceLinks:
                              type: boolean
                            ephemeralContainers:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  args:
                                    type: array
                                    items:
                                      type: string
                                  command:
                                    type: array
                                    items:
                                      type: string
                                  env:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            configMapKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            fileKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            secretKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                  envFrom:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        configMapRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                        prefix:
                                          type: string
                                        secretRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      postStart:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      preStop:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      stopSignal:
                                        type: string
                                  livenessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  name:
                                    type: string
                                  ports:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        containerPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        hostIP:
                                          type: string
                                        hostPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                  readinessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  resizePolicy:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                  resources:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claims:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                      limits:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                      requests:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                type: integer
                                                format: int32
                                  securityContext:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      capabilities:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          add:
                                            type: array
                                            items:
                                              type: string
                                          drop:
                                            type: array
                                            items:
                                              type: string
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        type: integer
                                        format: int64
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        type: integer
                                        format: int64
                                      seLinuxOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                      seccompProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      windowsOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                  startupProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  targetContainerName:
                                    type: string
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                  volumeMounts:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        bindMountOptions:
                                          type: array
                                          items:
                                            type: string
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                  workingDir:
                                    type: string
                            evictionResponders:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                                  priority:
                                    minimum: -2147483648
                                    maximum: 2147483647
                                    type: integer
                                    format: int32
                            hostAliases:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  hostnames:
                                    type: array
                                    items:
                                      type: string
                                  ip:
                                    type: string
                            hostIPC:
                              type: boolean
                            hostNetwork:
                              type: boolean
                            hostPID:
                              type: boolean
                            hostUsers:
                              type: boolean
                            hostname:
                              type: string
                            hostnameOverride:
                              type: string
                            imagePullSecrets:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                            initContainers:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  args:
                                    type: array
                                    items:
                                      type: string
                                  command:
                                    type: array
                                    items:
                                      type: string
                                  env:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        name:
                                          type: string
                                        value:
                                          type: string
                                        valueFrom:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            configMapKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            fileKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                volumeName:
                                                  type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            secretKeyRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                key:
                                                  type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                  envFrom:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        configMapRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                        prefix:
                                          type: string
                                        secretRef:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            optional:
                                              type: boolean
                                  image:
                                    type: string
                                  imagePullPolicy:
                                    type: string
                                  lifecycle:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      postStart:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      preStop:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          exec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              command:
                                                type: array
                                                items:
                                                  type: string
                                          httpGet:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              httpHeaders:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    name:
                                                      type: string
                                                    value:
                                                      type: string
                                              path:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                              protocol:
                                                type: string
                                              scheme:
                                                type: string
                                          sleep:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              seconds:
                                                type: integer
                                                format: int64
                                          tcpSocket:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              host:
                                                type: string
                                              port:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                x-kubernetes-int-or-string: true
                                      stopSignal:
                                        type: string
                                  livenessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  name:
                                    type: string
                                  ports:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        containerPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        hostIP:
                                          type: string
                                        hostPort:
                                          minimum: -2147483648
                                          maximum: 2147483647
                                          type: integer
                                          format: int32
                                        name:
                                          type: string
                                        protocol:
                                          type: string
                                  readinessProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  resizePolicy:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        resourceName:
                                          type: string
                                        restartPolicy:
                                          type: string
                                  resources:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claims:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            name:
                                              type: string
                                            request:
                                              type: string
                                      limits:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                      requests:
                                        type: object
                                        additionalProperties:
                                          x-kubernetes-preserve-unknown-fields: true
                                          pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                          minProperties: 1
                                          maxProperties: 0
                                          minItems: 1
                                          maxItems: 0
                                          not:
                                            enum:
                                            - true
                                            - false
                                  restartPolicy:
                                    type: string
                                  restartPolicyRules:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        action:
                                          type: string
                                        exitCodes:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                minimum: -2147483648
                                                maximum: 2147483647
                                                type: integer
                                                format: int32
                                  securityContext:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      allowPrivilegeEscalation:
                                        type: boolean
                                      appArmorProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      capabilities:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          add:
                                            type: array
                                            items:
                                              type: string
                                          drop:
                                            type: array
                                            items:
                                              type: string
                                      privileged:
                                        type: boolean
                                      procMount:
                                        type: string
                                      readOnlyRootFilesystem:
                                        type: boolean
                                      runAsGroup:
                                        type: integer
                                        format: int64
                                      runAsNonRoot:
                                        type: boolean
                                      runAsUser:
                                        type: integer
                                        format: int64
                                      seLinuxOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          level:
                                            type: string
                                          role:
                                            type: string
                                          type:
                                            type: string
                                          user:
                                            type: string
                                      seccompProfile:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          localhostProfile:
                                            type: string
                                          type:
                                            type: string
                                      windowsOptions:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          gmsaCredentialSpec:
                                            type: string
                                          gmsaCredentialSpecName:
                                            type: string
                                          hostProcess:
                                            type: boolean
                                          runAsUserName:
                                            type: string
                                  startupProbe:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      exec:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          command:
                                            type: array
                                            items:
                                              type: string
                                      failureThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      grpc:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          mode:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            type: integer
                                            format: int32
                                          service:
                                            type: string
                                      httpGet:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          httpHeaders:
                                            type: array
                                            items:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                name:
                                                  type: string
                                                value:
                                                  type: string
                                          path:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                          protocol:
                                            type: string
                                          scheme:
                                            type: string
                                      initialDelaySeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      periodSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      successThreshold:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      tcpSocket:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          host:
                                            type: string
                                          port:
                                            minimum: -2147483648
                                            maximum: 2147483647
                                            x-kubernetes-int-or-string: true
                                      terminationGracePeriodSeconds:
                                        type: integer
                                        format: int64
                                      timeoutSeconds:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                  stdin:
                                    type: boolean
                                  stdinOnce:
                                    type: boolean
                                  terminationMessagePath:
                                    type: string
                                  terminationMessagePolicy:
                                    type: string
                                  tty:
                                    type: boolean
                                  volumeDevices:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        devicePath:
                                          type: string
                                        name:
                                          type: string
                                  volumeMounts:
                                    type: array
                                    items:
                                      type: object
                                      x-kubernetes-preserve-unknown-fields: true
                                      properties:
                                        bindMountOptions:
                                          type: array
                                          items:
                                            type: string
                                        mountPath:
                                          type: string
                                        mountPropagation:
                                          type: string
                                        name:
                                          type: string
                                        readOnly:
                                          type: boolean
                                        recursiveReadOnly:
                                          type: string
                                        subPath:
                                          type: string
                                        subPathExpr:
                                          type: string
                                  workingDir:
                                    type: string
                            nodeName:
                              type: string
                            nodeSelector:
                              type: object
                              additionalProperties:
                                type: string
                            os:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                name:
                                  type: string
                            overhead:
                              type: object
                              additionalProperties:
                                x-kubernetes-preserve-unknown-fields: true
                                pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                minProperties: 1
                                maxProperties: 0
                                minItems: 1
                                maxItems: 0
                                not:
                                  enum:
                                  - true
                                  - false
                            preemptionPolicy:
                              type: string
                            priority:
                              minimum: -2147483648
                              maximum: 2147483647
                              type: integer
                              format: int32
                            priorityClassName:
                              type: string
                            readinessGates:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  conditionType:
                                    type: string
                            resourceClaims:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                                  resourceClaimName:
                                    type: string
                                  resourceClaimTemplateName:
                                    type: string
                            resources:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                claims:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      name:
                                        type: string
                                      request:
                                        type: string
                                limits:
                                  type: object
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                    pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                    minProperties: 1
                                    maxProperties: 0
                                    minItems: 1
                                    maxItems: 0
                                    not:
                                      enum:
                                      - true
                                      - false
                                requests:
                                  type: object
                                  additionalProperties:
                                    x-kubernetes-preserve-unknown-fields: true
                                    pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                    minProperties: 1
                                    maxProperties: 0
                                    minItems: 1
                                    maxItems: 0
                                    not:
                                      enum:
                                      - true
                                      - false
                            restartPolicy:
                              type: string
                            runtimeClassName:
                              type: string
                            schedulerName:
                              type: string
                            schedulingGates:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  name:
                                    type: string
                            schedulingGroup:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                podGroupName:
                                  type: string
                            securityContext:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                              properties:
                                appArmorProfile:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    localhostProfile:
                                      type: string
                                    type:
                                      type: string
                                fsGroup:
                                  type: integer
                                  format: int64
                                fsGroupChangePolicy:
                                  type: string
                                runAsGroup:
                                  type: integer
                                  format: int64
                                runAsNonRoot:
                                  type: boolean
                                runAsUser:
                                  type: integer
                                  format: int64
                                seLinuxChangePolicy:
                                  type: string
                                seLinuxOptions:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    level:
                                      type: string
                                    role:
                                      type: string
                                    type:
                                      type: string
                                    user:
                                      type: string
                                seccompProfile:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    localhostProfile:
                                      type: string
                                    type:
                                      type: string
                                supplementalGroups:
                                  type: array
                                  items:
                                    type: integer
                                    format: int64
                                supplementalGroupsPolicy:
                                  type: string
                                sysctls:
                                  type: array
                                  items:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      name:
                                        type: string
                                      value:
                                        type: string
                                windowsOptions:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  properties:
                                    gmsaCredentialSpec:
                                      type: string
                                    gmsaCredentialSpecName:
                                      type: string
                                    hostProcess:
                                      type: boolean
                                    runAsUserName:
                                      type: string
                            serviceAccount:
                              type: string
                            serviceAccountName:
                              type: string
                            setHostnameAsFQDN:
                              type: boolean
                            shareProcessNamespace:
                              type: boolean
                            subdomain:
                              type: string
                            terminationGracePeriodSeconds:
                              type: integer
                              format: int64
                            tolerations:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  effect:
                                    type: string
                                  key:
                                    type: string
                                  operator:
                                    type: string
                                  tolerationSeconds:
                                    type: integer
                                    format: int64
                                  value:
                                    type: string
                            topologySpreadConstraints:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  labelSelector:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      matchExpressions:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            key:
                                              type: string
                                            operator:
                                              type: string
                                            values:
                                              type: array
                                              items:
                                                type: string
                                      matchLabels:
                                        type: object
                                        additionalProperties:
                                          type: string
                                  matchLabelKeys:
                                    type: array
                                    items:
                                      type: string
                                  maxSkew:
                                    minimum: -2147483648
                                    maximum: 2147483647
                                    type: integer
                                    format: int32
                                  minDomains:
                                    minimum: -2147483648
                                    maximum: 2147483647
                                    type: integer
                                    format: int32
                                  nodeAffinityPolicy:
                                    type: string
                                  nodeTaintsPolicy:
                                    type: string
                                  topologyKey:
                                    type: string
                                  whenUnsatisfiable:
                                    type: string
                            volumes:
                              type: array
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                                properties:
                                  awsElasticBlockStore:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      partition:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      readOnly:
                                        type: boolean
                                      volumeID:
                                        type: string
                                  azureDisk:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      cachingMode:
                                        type: string
                                      diskName:
                                        type: string
                                      diskURI:
                                        type: string
                                      fsType:
                                        type: string
                                      kind:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  azureFile:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      readOnly:
                                        type: boolean
                                      secretName:
                                        type: string
                                      shareName:
                                        type: string
                                  cephfs:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      monitors:
                                        type: array
                                        items:
                                          type: string
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretFile:
                                        type: string
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      user:
                                        type: string
                                  cinder:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      volumeID:
                                        type: string
                                  configMap:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      items:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            key:
                                              type: string
                                            mode:
                                              minimum: -2147483648
                                              maximum: 2147483647
                                              type: integer
                                              format: int32
                                            path:
                                              type: string
                                            user:
                                              type: integer
                                              format: int64
                                      name:
                                        type: string
                                      optional:
                                        type: boolean
                                  csi:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      driver:
                                        type: string
                                      fsType:
                                        type: string
                                      nodePublishSecretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      readOnly:
                                        type: boolean
                                      volumeAttributes:
                                        type: object
                                        additionalProperties:
                                          type: string
                                  downwardAPI:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      items:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            fieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                apiVersion:
                                                  type: string
                                                fieldPath:
                                                  type: string
                                            mode:
                                              minimum: -2147483648
                                              maximum: 2147483647
                                              type: integer
                                              format: int32
                                            path:
                                              type: string
                                            resourceFieldRef:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                containerName:
                                                  type: string
                                                divisor:
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                  minProperties: 1
                                                  maxProperties: 0
                                                  minItems: 1
                                                  maxItems: 0
                                                  not:
                                                    enum:
                                                    - true
                                                    - false
                                                resource:
                                                  type: string
                                            user:
                                              type: integer
                                              format: int64
                                  emptyDir:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      medium:
                                        type: string
                                      mode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      sizeLimit:
                                        x-kubernetes-preserve-unknown-fields: true
                                        pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                        minProperties: 1
                                        maxProperties: 0
                                        minItems: 1
                                        maxItems: 0
                                        not:
                                          enum:
                                          - true
                                          - false
                                  ephemeral:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      volumeClaimTemplate:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          metadata:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              annotations:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                              creationTimestamp:
                                                type: string
                                                format: date-time
                                              deletionGracePeriodSeconds:
                                                type: integer
                                                format: int64
                                              deletionTimestamp:
                                                type: string
                                                format: date-time
                                              finalizers:
                                                type: array
                                                items:
                                                  type: string
                                              generateName:
                                                type: string
                                              generation:
                                                type: integer
                                                format: int64
                                              labels:
                                                type: object
                                                additionalProperties:
                                                  type: string
                                              managedFields:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    apiVersion:
                                                      type: string
                                                    fieldsType:
                                                      type: string
                                                    fieldsV1:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                    manager:
                                                      type: string
                                                    operation:
                                                      type: string
                                                    subresource:
                                                      type: string
                                                    time:
                                                      type: string
                                                      format: date-time
                                              name:
                                                type: string
                                              namespace:
                                                type: string
                                              ownerReferences:
                                                type: array
                                                items:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    apiVersion:
                                                      type: string
                                                    blockOwnerDeletion:
                                                      type: boolean
                                                    controller:
                                                      type: boolean
                                                    kind:
                                                      type: string
                                                    name:
                                                      type: string
                                                    uid:
                                                      type: string
                                              resourceVersion:
                                                type: string
                                              selfLink:
                                                type: string
                                              uid:
                                                type: string
                                          spec:
                                            type: object
                                            x-kubernetes-preserve-unknown-fields: true
                                            properties:
                                              accessModes:
                                                type: array
                                                items:
                                                  type: string
                                              dataSource:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  apiGroup:
                                                    type: string
                                                  kind:
                                                    type: string
                                                  name:
                                                    type: string
                                              dataSourceRef:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  apiGroup:
                                                    type: string
                                                  kind:
                                                    type: string
                                                  name:
                                                    type: string
                                                  namespace:
                                                    type: string
                                              resources:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  limits:
                                                    type: object
                                                    additionalProperties:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                      minProperties: 1
                                                      maxProperties: 0
                                                      minItems: 1
                                                      maxItems: 0
                                                      not:
                                                        enum:
                                                        - true
                                                        - false
                                                  requests:
                                                    type: object
                                                    additionalProperties:
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                      minProperties: 1
                                                      maxProperties: 0
                                                      minItems: 1
                                                      maxItems: 0
                                                      not:
                                                        enum:
                                                        - true
                                                        - false
                                              selector:
                                                type: object
                                                x-kubernetes-preserve-unknown-fields: true
                                                properties:
                                                  matchExpressions:
                                                    type: array
                                                    items:
                                                      type: object
                                                      x-kubernetes-preserve-unknown-fields: true
                                                      properties:
                                                        key:
                                                          type: string
                                                        operator:
                                                          type: string
                                                        values:
                                                          type: array
                                                          items:
                                                            type: string
                                                  matchLabels:
                                                    type: object
                                                    additionalProperties:
                                                      type: string
                                              storageClassName:
                                                type: string
                                              volumeAttributesClassName:
                                                type: string
                                              volumeMode:
                                                type: string
                                              volumeName:
                                                type: string
                                  fc:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      lun:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      readOnly:
                                        type: boolean
                                      targetWWNs:
                                        type: array
                                        items:
                                          type: string
                                      wwids:
                                        type: array
                                        items:
                                          type: string
                                  flexVolume:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      driver:
                                        type: string
                                      fsType:
                                        type: string
                                      options:
                                        type: object
                                        additionalProperties:
                                          type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                  flocker:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      datasetName:
                                        type: string
                                      datasetUUID:
                                        type: string
                                  gcePersistentDisk:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      partition:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      pdName:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  gitRepo:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      directory:
                                        type: string
                                      repository:
                                        type: string
                                      revision:
                                        type: string
                                  glusterfs:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      endpoints:
                                        type: string
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  hostPath:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      path:
                                        type: string
                                      type:
                                        type: string
                                  image:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      pullPolicy:
                                        type: string
                                      reference:
                                        type: string
                                  iscsi:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      chapAuthDiscovery:
                                        type: boolean
                                      chapAuthSession:
                                        type: boolean
                                      fsType:
                                        type: string
                                      initiatorName:
                                        type: string
                                      iqn:
                                        type: string
                                      iscsiInterface:
                                        type: string
                                      lun:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      portals:
                                        type: array
                                        items:
                                          type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      targetPortal:
                                        type: string
                                  name:
                                    type: string
                                  nfs:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      path:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      server:
                                        type: string
                                  persistentVolumeClaim:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      claimName:
                                        type: string
                                      readOnly:
                                        type: boolean
                                  photonPersistentDisk:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      pdID:
                                        type: string
                                  portworxVolume:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      volumeID:
                                        type: string
                                  projected:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      sources:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            clusterTrustBundle:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                labelSelector:
                                                  type: object
                                                  x-kubernetes-preserve-unknown-fields: true
                                                  properties:
                                                    matchExpressions:
                                                      type: array
                                                      items:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                        properties:
                                                          key:
                                                            type: string
                                                          operator:
                                                            type: string
                                                          values:
                                                            type: array
                                                            items:
                                                              type: string
                                                    matchLabels:
                                                      type: object
                                                      additionalProperties:
                                                        type: string
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                                path:
                                                  type: string
                                                signerName:
                                                  type: string
                                                user:
                                                  type: integer
                                                  format: int64
                                            configMap:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                items:
                                                  type: array
                                                  items:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                    properties:
                                                      key:
                                                        type: string
                                                      mode:
                                                        minimum: -2147483648
                                                        maximum: 2147483647
                                                        type: integer
                                                        format: int32
                                                      path:
                                                        type: string
                                                      user:
                                                        type: integer
                                                        format: int64
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            downwardAPI:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                items:
                                                  type: array
                                                  items:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                    properties:
                                                      fieldRef:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                        properties:
                                                          apiVersion:
                                                            type: string
                                                          fieldPath:
                                                            type: string
                                                      mode:
                                                        minimum: -2147483648
                                                        maximum: 2147483647
                                                        type: integer
                                                        format: int32
                                                      path:
                                                        type: string
                                                      resourceFieldRef:
                                                        type: object
                                                        x-kubernetes-preserve-unknown-fields: true
                                                        properties:
                                                          containerName:
                                                            type: string
                                                          divisor:
                                                            x-kubernetes-preserve-unknown-fields: true
                                                            pattern: ^[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?$
                                                            minProperties: 1
                                                            maxProperties: 0
                                                            minItems: 1
                                                            maxItems: 0
                                                            not:
                                                              enum:
                                                              - true
                                                              - false
                                                          resource:
                                                            type: string
                                                      user:
                                                        type: integer
                                                        format: int64
                                            podCertificate:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                certificateChainPath:
                                                  type: string
                                                credentialBundlePath:
                                                  type: string
                                                keyPath:
                                                  type: string
                                                keyType:
                                                  type: string
                                                maxExpirationSeconds:
                                                  minimum: -2147483648
                                                  maximum: 2147483647
                                                  type: integer
                                                  format: int32
                                                signerName:
                                                  type: string
                                                user:
                                                  type: integer
                                                  format: int64
                                                userAnnotations:
                                                  type: object
                                                  additionalProperties:
                                                    type: string
                                            secret:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                items:
                                                  type: array
                                                  items:
                                                    type: object
                                                    x-kubernetes-preserve-unknown-fields: true
                                                    properties:
                                                      key:
                                                        type: string
                                                      mode:
                                                        minimum: -2147483648
                                                        maximum: 2147483647
                                                        type: integer
                                                        format: int32
                                                      path:
                                                        type: string
                                                      user:
                                                        type: integer
                                                        format: int64
                                                name:
                                                  type: string
                                                optional:
                                                  type: boolean
                                            serviceAccountToken:
                                              type: object
                                              x-kubernetes-preserve-unknown-fields: true
                                              properties:
                                                audience:
                                                  type: string
                                                expirationSeconds:
                                                  type: integer
                                                  format: int64
                                                path:
                                                  type: string
                                                user:
                                                  type: integer
                                                  format: int64
                                  quobyte:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      group:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      registry:
                                        type: string
                                      tenant:
                                        type: string
                                      user:
                                        type: string
                                      volume:
                                        type: string
                                  rbd:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      image:
                                        type: string
                                      keyring:
                                        type: string
                                      monitors:
                                        type: array
                                        items:
                                          type: string
                                      pool:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      user:
                                        type: string
                                  scaleIO:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      gateway:
                                        type: string
                                      protectionDomain:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      sslEnabled:
                                        type: boolean
                                      storageMode:
                                        type: string
                                      storagePool:
                                        type: string
                                      system:
                                        type: string
                                      volumeName:
                                        type: string
                                  secret:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      defaultMode:
                                        minimum: -2147483648
                                        maximum: 2147483647
                                        type: integer
                                        format: int32
                                      defaultUser:
                                        type: integer
                                        format: int64
                                      items:
                                        type: array
                                        items:
                                          type: object
                                          x-kubernetes-preserve-unknown-fields: true
                                          properties:
                                            key:
                                              type: string
                                            mode:
                                              minimum: -2147483648
                                              maximum: 2147483647
                                              type: integer
                                              format: int32
                                            path:
                                              type: string
                                            user:
                                              type: integer
                                              format: int64
                                      optional:
                                        type: boolean
                                      secretName:
                                        type: string
                                  storageos:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      readOnly:
                                        type: boolean
                                      secretRef:
                                        type: object
                                        x-kubernetes-preserve-unknown-fields: true
                                        properties:
                                          name:
                                            type: string
                                      volumeName:
                                        type: string
                                      volumeNamespace:
                                        type: string
                                  vsphereVolume:
                                    type: object
                                    x-kubernetes-preserve-unknown-fields: true
                                    properties:
                                      fsType:
                                        type: string
                                      storagePolicyID:
                                        type: string
                                      storagePolicyName:
                                        type: string
                                      volumePath:
                                        type: string
                      description: The pod. Container 'pytorch' trains. See 'kubectl explain podtemplate.template'.
                    spotReplicaSpec:
                      type: object
                      description: Settings for the role's highest indexes.
                      properties:
                        spotReplicaNumber:
                          minimum: 0
                          maximum: 2147483647
                          type: integer
                          format: int32
                          description: How many of them.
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
                minimum: 0
                maximum: 2147483647
                type: integer
                format: int32
                description: 'Delete the job this long after it finishes. Default: keep it.'
              activeDeadlineSeconds:
                type: integer
                format: int64
                description: Fail the job this long after it starts or resumes.
                minimum: 0
                maximum: 2147483647
              backoffLimit:
                minimum: 0
                maximum: 2147483647
                type: integer
                format: int32
                description: 'Container restarts and pod failures to allow. Default: no limit.'
              schedulingPolicy:
                type: object
                description: Settings for a gang scheduler.
                properties:
                  minAvailable:
                    minimum: 0
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: 'Pods that must be placed together. Default: all.'
                  priority:
                    minimum: -2147483648
                    maximum: 2147483647
                    type: integer
                    format: int32
                    description: For KubeDL's own queue, and so unused.
                  priorityClassName:
                    type: string
                    description: The gang's priority class.
                  queue:
                    type: string
                    description: The scheduler's queue.
              modelVersion:
                type: object
                description: Where the model is written. Containers find the directory in KUBEDL_MODEL_PATH.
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
                        description: A directory on each node. status.modelOutputNode names the Master's.
                        properties:
                          path:
                            type: string
                            description: The directory.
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
            description: The observed state of the job.
            properties:
              conditions:
                type: array
                items:
                  type: object
                  description: One state that the job is or was in.
                  properties:
                    type:
                      type: string
                      description: Created, Running, Restarting, Suspended, Succeeded or Failed; or ReplicaFailure.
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
                      format: date-time
                      type: string
                      description: When this entry was written.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When its status last changed.
                  required:
                  - type
                  - status
                description: The last entry is the job's state.
              replicaStatuses:
                type: object
                additionalProperties:
                  type: object
                  description: The pods of one role.
                  properties:
                    active:
                      type: integer
                      format: int32
                      minimum: 0
                      description: Running pods.
                    succeeded:
                      type: integer
                      format: int32
                      minimum: 0
                      description: Pods that succeeded.
                    failed:
                      type: integer
                      format: int32
                      minimum: 0
                      description: Pods that failed or are being deleted.
                    selector:
                      type: string
                      description: The label selector of the role's pods.
                    activeIndexes:
                      type: string
                      description: The running replicas, such as 0-3,7. One that later has no pod counts as lost.
                    succeededIndexes:
                      type: string
                      description: The replicas that succeeded. They do not run again, even if their pods are deleted.
                description: Pod counts by role.
              startTime:
                format: date-time
                type: string
                description: When the job started or last resumed.
              completionTime:
                format: date-time
                type: string
                description: When the job finished.
              retries:
                type: object
                description: What counts against backoffLimit.
                properties:
                  containerRestarts:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Containers restarted in place.
                  podFailures:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Pods that failed or were deleted while running.
                  counted:
                    type: object
                    additionalProperties:
                      type: integer
                      format: int32
                      minimum: 0
                    description: The restarts that are already counted, by pod UID prefix.
              dismissedPods:
                type: array
                items:
                  type: string
                description: The UID prefixes of pods that are being removed. How they end no longer affects the job.
              failure:
                type: object
                description: Why the job has failed.
                properties:
                  reason:
                    type: string
                    description: Stopped, DeadlineExceeded, BackoffLimitExceeded, PodFailed, Fault or RetriesUsedUp.
                  message:
                    type: string
                    description: The cause, for people, as a clause that does not name the job.
                  pod:
                    type: string
                    description: The pod at fault, in a job that is not supervised.
                  container:
                    type: string
                    description: Its container that failed.
                  exitCode:
                    type: integer
                    format: int32
                    minimum: -2147483648
                    description: That container's exit code.
                  podReason:
                    type: string
                    description: Such as OOMKilled, Evicted or Deleted.
                required:
                - reason
                - message
              supervision:
                type: object
                description: The state of a supervised job.
                properties:
                  credential:
                    type: string
                    description: The SHA-256 of the token that the job's agents hold.
                  argumentsInVariables:
                    type: boolean
                    description: Whether its agents take their arguments from environment variables. Older agents do not.
                  attempt:
                    type: object
                    description: The newest attempt.
                    properties:
                      number:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The attempt's number, from 1.
                      members:
                        type: string
                        description: Its pods in rank order, as comma-separated UID prefixes.
                      ranksPerPod:
                        type: array
                        items:
                          type: integer
                          format: int32
                          minimum: 0
                        description: The number of ranks in each pod, or one number if all have the same.
                      masterHost:
                        type: string
                        description: Rank 0's address.
                      masterPort:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The port of rank 0's store.
                      startedAt:
                        format: date-time
                        type: string
                        description: When it was assigned.
                      coldReason:
                        type: string
                        description: Why its ranks start cold, if they do.
                      stepToBeat:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The highest step of earlier attempts.
                      savedBefore:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The step of the job's last checkpoint when it started.
                      succeeded:
                        type: string
                        description: The members whose ranks have all exited 0, such as 0-3,7. Their pods are no longer needed.
                      released:
                        type: string
                        description: The members whose pods are known to be leaving, so that their loss is no new fault.
                      handoverUntil:
                        format: date-time
                        type: string
                        description: Until when it may run on while a leaving pod's replacement starts.
                      stoppedAt:
                        format: date-time
                        type: string
                        description: When it was told to stop. From then on it cannot succeed.
                      graceSeconds:
                        type: integer
                        format: int32
                        minimum: 0
                        description: How long its ranks may take to stop.
                      stalledSince:
                        format: date-time
                        type: string
                        description: The time of its last progress, once that is unusually long ago. Only --hang-after acts on it.
                      pausedRanks:
                        type: string
                        description: The ranks that wait for a debugger or are in one, such as 0-3,7. Meanwhile it is not taken for hung.
                      cause:
                        type: object
                        description: The best explanation so far of why it ended.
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
                            minimum: 0
                            description: The attempt that it ended.
                          rank:
                            type: integer
                            format: int32
                            minimum: 0
                            description: The rank at fault.
                          pod:
                            type: string
                            description: The pod at fault.
                          node:
                            type: string
                            description: That pod's node.
                          container:
                            type: string
                            description: The container that failed the pod.
                          exitCode:
                            type: integer
                            format: int32
                            minimum: -2147483648
                            description: The exit code of the rank or container.
                          signal:
                            type: string
                            description: The signal that killed it.
                          error:
                            type: string
                            description: The exception that it raised.
                          place:
                            type: string
                            description: The file and line that raised the exception.
                          traceback:
                            type: string
                            description: The end of its traceback, stack or error output.
                          lostSteps:
                            type: integer
                            format: int64
                            minimum: 0
                            description: The steps that a planned stop did not save. The message says why.
                        required:
                        - kind
                        - message
                      endedAt:
                        format: date-time
                        type: string
                        description: When the last process of its reachable members had exited.
                    required:
                    - number
                    - members
                    - ranksPerPod
                    - masterHost
                    - masterPort
                    - startedAt
                  lastCause:
                    type: object
                    description: Why the last attempt ended, or why none could start.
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
                        minimum: 0
                        description: The attempt that it ended.
                      rank:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The rank at fault.
                      pod:
                        type: string
                        description: The pod at fault.
                      node:
                        type: string
                        description: That pod's node.
                      container:
                        type: string
                        description: The container that failed the pod.
                      exitCode:
                        type: integer
                        format: int32
                        minimum: -2147483648
                        description: The exit code of the rank or container.
                      signal:
                        type: string
                        description: The signal that killed it.
                      error:
                        type: string
                        description: The exception that it raised.
                      place:
                        type: string
                        description: The file and line that raised the exception.
                      traceback:
                        type: string
                        description: The end of its traceback, stack or error output.
                      lostSteps:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The steps that a planned stop did not save. The message says why.
                    required:
                    - kind
                    - message
                  retriesUsed:
                    type: integer
                    format: int32
                    minimum: 0
                    description: The restarts that count against backoffLimit. An hour of progress clears them.
                  progressSeconds:
                    type: integer
                    format: int32
                    minimum: 0
                    description: The time that ended attempts spent making progress since a retry was last used.
                  idleRestarts:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Restarts in a row with no progress between them.
                  podRound:
                    type: integer
                    format: int32
                    minimum: 0
                    description: How often pods have failed outside an attempt. Other pods of the same round cost no retry.
                  notBefore:
                    format: date-time
                    type: string
                    description: The end of the current back-off.
                  spareFailures:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Failures of pods that the job can train without. They only delay the next new pod.
                  refillAt:
                    format: date-time
                    type: string
                    description: When the next such pod may be created.
                  waitingSince:
                    format: date-time
                    type: string
                    description: Since when the job has been waiting for its pods to be ready.
                  avoidedNodes:
                    type: object
                    additionalProperties:
                      format: date-time
                      type: string
                    description: Nodes that new pods avoid, and until when.
                  faultyNodes:
                    type: object
                    additionalProperties:
                      format: date-time
                      type: string
                    description: Nodes that had a device fault, and when. New pods avoid them for the rest of the job.
                  allowedNodes:
                    type: object
                    additionalProperties:
                      format: date-time
                      type: string
                    description: Nodes that the job needs in spite of earlier device faults, and since when.
                  nodeFaults:
                    type: integer
                    format: int32
                    minimum: 0
                    description: Faults of nodes since the job last made lasting progress. The first few cost no retry.
                  cutOffSince:
                    format: date-time
                    type: string
                    description: Since when most agents have been unreachable, which is treated as a network partition.
                  reconnectedAt:
                    format: date-time
                    type: string
                    description: When the last partition ended. The agents' timeouts count from then.
                  step:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The highest step that any attempt has reported.
                  savedStep:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The step of the last checkpoint reported.
                  savedPlace:
                    type: string
                    description: That checkpoint's path or URL.
                  savedAt:
                    format: date-time
                    type: string
                    description: When it was reported.
                  saveFailure:
                    type: object
                    description: The newest attempt's last save, if that failed.
                    properties:
                      step:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The checkpoint's step.
                      reason:
                        type: string
                        description: The error that the rank reported.
                    required:
                    - step
                  snapshotStep:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The step of the snapshot that ended attempts left in the pods' memory, if storage lacked it.
                  discardSnapshots:
                    type: string
                    description: Why the next attempt does not resume from the snapshots that the last one left in memory.
                  pendingFailure:
                    type: object
                    description: Why the job fails once the current attempt has ended.
                    properties:
                      reason:
                        type: string
                        description: Fault or RetriesUsedUp.
                      message:
                        type: string
                        description: The cause, for people.
                      deadline:
                        format: date-time
                        type: string
                        description: When that attempt is stopped, if it has not ended.
                    required:
                    - reason
                    - message
                    - deadline
                  trainingSince:
                    format: date-time
                    type: string
                    description: The time of the job's first optimizer step. Older files are not its checkpoints.
                  divergedAfter:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The saved step when the training last diverged, or 0 if there was none.
                  stepRecordedAt:
                    format: date-time
                    type: string
                    description: When step, savedStep and progress were written.
                  progress:
                    type: object
                    description: The training's latest figures. They are rewritten every few seconds while it runs.
                    properties:
                      attempt:
                        type: integer
                        format: int32
                        minimum: 0
                        description: The attempt that they come from.
                      step:
                        type: integer
                        format: int64
                        minimum: 0
                        description: Its current step. If the script reports none, the optimizer steps of all attempts.
                      stepOffset:
                        type: integer
                        format: int64
                        minimum: 0
                        description: If the script reports no steps, the optimizer steps of the earlier attempts.
                      totalSteps:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The step at which the script expects to end.
                      stepsPerSecond:
                        type: number
                        description: Its speed over the last 20 s.
                      snapshotStep:
                        type: integer
                        format: int64
                        minimum: 0
                        description: The step of its newest snapshot in memory.
                      series:
                        type: object
                        additionalProperties:
                          type: string
                        description: The logged numbers by name, downsampled, as space-separated STEP:VALUE.
                      throughput:
                        type: string
                        description: Its steps a second, in the same form.
                      ranks:
                        type: string
                        description: Comma-separated rows of a rank; its ms a step for data, compute, waiting and garbage collection; and its GPU's index, percent of use, and MiB used and in all. A dash is unknown. Beyond 512 ranks, the slowest of each run of ranks.
                      slowness:
                        type: object
                        description: 'What holds the training back: one slow rank, or data that all ranks wait for.'
                        properties:
                          kind:
                            type: string
                            description: SlowRank or DataBound.
                          cause:
                            type: string
                            description: 'Where the time goes: data, compute or gc.'
                          costPercent:
                            type: integer
                            format: int32
                            minimum: 0
                            description: The share of the job's time that it costs.
                          rank:
                            type: integer
                            format: int32
                            minimum: 0
                            description: The slowest rank.
                          pod:
                            type: string
                            description: That rank's pod.
                          node:
                            type: string
                            description: That rank's node.
                          slowerPercent:
                            type: integer
                            format: int32
                            minimum: 0
                            description: How much longer that rank works on a step than its peers do.
                          otherRanks:
                            type: integer
                            format: int32
                            minimum: 0
                            description: How many other ranks are slow too.
                        required:
                        - kind
                        - cause
                        - costPercent
                  history:
                    type: object
                    description: Where the job's time went. 'torchrelay history' shows it.
                    properties:
                      bookedUntil:
                        format: date-time
                        type: string
                        description: earlier, attempts and wait account for all time from the job's creation until then.
                      attempts:
                        type: array
                        items:
                          type: object
                          description: One attempt. Its texts are truncated as it gets older.
                          properties:
                            number:
                              type: integer
                              format: int32
                              minimum: 0
                              description: The attempt's number, from 1.
                            startedAt:
                              format: date-time
                              type: string
                              description: When it was assigned.
                            pods:
                              type: integer
                              format: int32
                              minimum: 0
                              description: How many pods it had.
                            worldSize:
                              type: integer
                              format: int32
                              minimum: 0
                              description: How many ranks it had.
                            gpus:
                              type: integer
                              format: int32
                              minimum: 0
                              description: How many GPUs its pods held.
                            cold:
                              type: boolean
                              description: Whether its ranks started cold, without the fork server.
                            seconds:
                              type: object
                              additionalProperties:
                                type: number
                              description: Its seconds by activity, including the wait before it.
                            delayedBy:
                              type: string
                              description: Why pods last failed to start in that wait.
                            firstStep:
                              type: integer
                              format: int64
                              minimum: 0
                              description: The step that it began from.
                            lastStep:
                              type: integer
                              format: int64
                              minimum: 0
                              description: The highest step that it reported.
                            savedStep:
                              type: integer
                              format: int64
                              minimum: 0
                              description: The step of its last checkpoint.
                            fromSnapshot:
                              type: boolean
                              description: Whether it resumed from a snapshot in memory, and not from storage.
                            saveFailure:
                              type: object
                              description: Its last failed save, even if a later one succeeded.
                              properties:
                                step:
                                  type: integer
                                  format: int64
                                  minimum: 0
                                  description: The checkpoint's step.
                                reason:
                                  type: string
                                  description: The error that the rank reported.
                              required:
                              - step
                            keptFiles:
                              type: array
                              items:
                                type: string
                              description: If it started over, where the first few checkpoints that it would have overwritten were kept.
                            optimizerSteps:
                              type: integer
                              format: int64
                              minimum: 0
                              description: How many optimizer steps it took, if it reported no steps.
                            endedAt:
                              format: date-time
                              type: string
                              description: When it ended.
                            cause:
                              type: object
                              description: Why it ended. Absent while it runs, and if it succeeded.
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
                                  minimum: 0
                                  description: The attempt that it ended.
                                rank:
                                  type: integer
                                  format: int32
                                  minimum: 0
                                  description: The rank at fault.
                                pod:
                                  type: string
                                  description: The pod at fault.
                                node:
                                  type: string
                                  description: That pod's node.
                                container:
                                  type: string
                                  description: The container that failed the pod.
                                exitCode:
                                  type: integer
                                  format: int32
                                  minimum: -2147483648
                                  description: The exit code of the rank or container.
                                signal:
                                  type: string
                                  description: The signal that killed it.
                                error:
                                  type: string
                                  description: The exception that it raised.
                                place:
                                  type: string
                                  description: The file and line that raised the exception.
                                traceback:
                                  type: string
                                  description: The end of its traceback, stack or error output.
                                lostSteps:
                                  type: integer
                                  format: int64
                                  minimum: 0
                                  description: The steps that a planned stop did not save. The message says why.
                              required:
                              - kind
                              - message
                            endings:
                              type: array
                              items:
                                type: object
                                description: A text that some ranks have in common.
                                properties:
                                  ranks:
                                    type: string
                                    description: The ranks, such as 0-3,7.
                                  text:
                                    type: string
                                    description: The text.
                                required:
                                - ranks
                                - text
                              description: How its ranks exited. Those that the agent killed are left out.
                            stacks:
                              type: array
                              items:
                                type: object
                                description: A text that some ranks have in common.
                                properties:
                                  ranks:
                                    type: string
                                    description: The ranks, such as 0-3,7.
                                  text:
                                    type: string
                                    description: The text.
                                required:
                                - ranks
                                - text
                              description: The ranks' stacks in a hang, outermost frame first.
                            tails:
                              type: array
                              items:
                                type: object
                                description: A text that some ranks have in common.
                                properties:
                                  ranks:
                                    type: string
                                    description: The ranks, such as 0-3,7.
                                  text:
                                    type: string
                                    description: The text.
                                required:
                                - ranks
                                - text
                              description: The end of the ranks' output, that of the rank at fault first.
                          required:
                          - number
                          - startedAt
                          - pods
                          - worldSize
                        description: The most recent attempts, oldest first.
                      earlier:
                        type: object
                        description: The totals of older attempts, whose records have been dropped.
                        properties:
                          attempts:
                            type: integer
                            format: int32
                            minimum: 0
                            description: How many attempts there were.
                          causes:
                            type: object
                            additionalProperties:
                              type: integer
                              format: int32
                              minimum: 0
                            description: How many of them each kind of cause ended.
                          seconds:
                            type: object
                            additionalProperties:
                              type: number
                            description: Their seconds by activity.
                          gpuSeconds:
                            type: object
                            additionalProperties:
                              type: number
                            description: Their GPU-seconds by activity.
                      activity:
                        enum:
                        - queued
                        - unknown
                        - starting
                        - restarting
                        - redone
                        - training
                        - saving
                        - hung
                        type: string
                        description: 'What the job has been doing since bookedUntil. Default: queued.'
                      wait:
                        type: object
                        additionalProperties:
                          type: number
                        description: The seconds by activity since the last attempt. They will count towards the next one.
                    required:
                    - bookedUntil
              checkpoint:
                type: object
                description: The newest round of the checkpoint handshake. The request's annotation is a copy of it.
                properties:
                  version:
                    type: integer
                    format: int64
                    minimum: 0
                    description: The job's generation when it was requested.
                  requestedAt:
                    format: date-time
                    type: string
                    description: When it was requested. It fails if it is not completed within the save grace.
                  context:
                    type: string
                    description: Why it was requested.
                  outcome:
                    type: string
                    description: InProgress, if absent; Succeeded or Failed.
                  attempt:
                    type: integer
                    format: int32
                    minimum: 0
                    description: The one that was asked to save, in a supervised job.
                  published:
                    type: boolean
                    description: Whether the annotation has shown the outcome, and so the generation has risen.
                required:
                - version
                - requestedAt
              modelOutputNode:
                type: string
                description: With modelVersion, the node on which the Master wrote the model.
              codeCommit:
                type: string
                description: The commit that the first git sync fetched, and that later pods get too.
              auxiliaryPods:
                type: object
                additionalProperties:
                  type: object
                  description: A pod that does not train, such as an initializer.
                  properties:
                    succeeded:
                      type: boolean
                      description: Whether it has succeeded. It then never runs again.
                    failures:
                      type: integer
                      format: int32
                      minimum: 0
                      description: How often it has failed.
                    lastFailed:
                      type: string
                      description: The UID prefix of the last pod that is counted in failures.
                    abandoned:
                      type: integer
                      format: int32
                      minimum: 0
                      description: How many of its pods were left on lost nodes. Those keep their names, so the next has this suffix.
                description: Of a TrainJob, the pods of its initializers and other jobs, by name.
              lastReconcileTime:
                type: string
                description: Written by Kubeflow's operators only.
                format: date-time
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
