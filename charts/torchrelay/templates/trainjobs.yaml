{{- /* Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'. */}}
{{- if .Values.trainjobs }}
{{- if .Values.crds }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: torchrelay-trainjobs
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "torchrelay-trainjobs-{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
- apiGroups:
  - apiextensions.k8s.io
  resources:
  - customresourcedefinitions
  resourceNames:
  - trainjobs.trainer.kubeflow.org
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - apiextensions.k8s.io
  resources:
  - customresourcedefinitions
  resourceNames:
  - clustertrainingruntimes.trainer.kubeflow.org
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - apiextensions.k8s.io
  resources:
  - customresourcedefinitions
  resourceNames:
  - trainingruntimes.trainer.kubeflow.org
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - apiextensions.k8s.io
  resources:
  - customresourcedefinitions
  resourceNames:
  - jobsets.jobset.x-k8s.io
  verbs:
  - get
  - list
  - watch
  - create
  - patch
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - clustertrainingruntimes
  resourceNames:
  - torch-distributed
  verbs:
  - get
  - create
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "torchrelay-trainjobs-{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "torchrelay-trainjobs-{{ .Release.Namespace }}"
subjects:
- kind: ServiceAccount
  name: torchrelay-trainjobs
  namespace: {{ .Release.Namespace | toJson }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: torchrelay-trainjobs
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-weight: "1"
spec:
  activeDeadlineSeconds: 240
  template:
    metadata:
      labels:
        app.kubernetes.io/name: torchrelay
        sidecar.istio.io/inject: 'false'
    spec:
      serviceAccountName: torchrelay-trainjobs
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: install
        command:
        - torchrelay
        args:
        - install
        - --trainjobs-only
        image: {{ required "set image to one that you built from the Dockerfile" .Values.image | toJson }}
        {{- with .Values.resources }}
        resources: {{ toJson . }}
        {{- end }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ toJson . }}
      {{- end }}
      restartPolicy: Never
{{- end }}
{{- end }}
