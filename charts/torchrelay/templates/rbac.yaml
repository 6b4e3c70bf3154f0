{{- /* Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'. */}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: torchrelay-operator
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
{{- if not .Values.watchNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torchrelay-operator
  labels:
    app.kubernetes.io/name: torchrelay
rules:
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs
  verbs:
  - get
  - list
  - watch
  - patch
  - delete
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs/status
  verbs:
  - update
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs/finalizers
  verbs:
  - update
- apiGroups:
  - ""
  resources:
  - pods
  - services
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - networking.k8s.io
  resources:
  - ingresses
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - autoscaling
  resources:
  - horizontalpodautoscalers
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - create
{{- if .Values.supervisedNetworkPolicies }}
- apiGroups:
  - networking.k8s.io
  resources:
  - networkpolicies
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- if .Values.networkPolicies }}
{{- if not .Values.supervisedNetworkPolicies }}
- apiGroups:
  - networking.k8s.io
  resources:
  - networkpolicies
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  verbs:
  - get
  - list
  - watch
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs/status
  verbs:
  - patch
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs/finalizers
  verbs:
  - update
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainingruntimes
  verbs:
  - get
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - kubeflow.org
  resources:
  - pytorchjobs
  verbs:
  - create
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - ""
  resources:
  - persistentvolumeclaims
  verbs:
  - get
  - create
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - jobset.x-k8s.io
  resources:
  - jobsets
  verbs:
  - get
{{- end }}
{{- if eq .Values.gangSchedulerName "volcano" }}
- apiGroups:
  - scheduling.volcano.sh
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- if .Values.gangSchedulerName }}
{{- if ne .Values.gangSchedulerName "volcano" }}
- apiGroups:
  - scheduling.x-k8s.io
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- end }}
{{- if not .Values.watchNamespace }}
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - list
  - watch
  - patch
{{- end }}
{{- if not .Values.watchNamespace }}
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - list
  - watch
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torchrelay-operator
  labels:
    app.kubernetes.io/name: torchrelay
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: torchrelay-operator
subjects:
- kind: ServiceAccount
  name: torchrelay-operator
  namespace: {{ .Release.Namespace | toJson }}
{{- end }}
{{- if .Values.watchNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torchrelay-operator
  {{- with .Values.watchNamespace }}
  namespace: {{ toJson . }}
  {{- end }}
  labels:
    app.kubernetes.io/name: torchrelay
rules:
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs
  verbs:
  - get
  - list
  - watch
  - patch
  - delete
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs/status
  verbs:
  - update
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs/finalizers
  verbs:
  - update
- apiGroups:
  - ""
  resources:
  - pods
  - services
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - networking.k8s.io
  resources:
  - ingresses
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - autoscaling
  resources:
  - horizontalpodautoscalers
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - ""
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - create
{{- if .Values.supervisedNetworkPolicies }}
- apiGroups:
  - networking.k8s.io
  resources:
  - networkpolicies
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- if .Values.networkPolicies }}
{{- if not .Values.supervisedNetworkPolicies }}
- apiGroups:
  - networking.k8s.io
  resources:
  - networkpolicies
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  verbs:
  - get
  - list
  - watch
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs/status
  verbs:
  - patch
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs/finalizers
  verbs:
  - update
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainingruntimes
  verbs:
  - get
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - kubeflow.org
  resources:
  - pytorchjobs
  verbs:
  - create
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - ""
  resources:
  - persistentvolumeclaims
  verbs:
  - get
  - create
{{- end }}
{{- if .Values.trainjobs }}
- apiGroups:
  - jobset.x-k8s.io
  resources:
  - jobsets
  verbs:
  - get
{{- end }}
{{- if eq .Values.gangSchedulerName "volcano" }}
- apiGroups:
  - scheduling.volcano.sh
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- if .Values.gangSchedulerName }}
{{- if ne .Values.gangSchedulerName "volcano" }}
- apiGroups:
  - scheduling.x-k8s.io
  resources:
  - podgroups
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
{{- end }}
{{- end }}
{{- if not .Values.watchNamespace }}
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - list
  - watch
  - patch
{{- end }}
{{- if not .Values.watchNamespace }}
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - list
  - watch
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torchrelay-operator
  {{- with .Values.watchNamespace }}
  namespace: {{ toJson . }}
  {{- end }}
  labels:
    app.kubernetes.io/name: torchrelay
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: torchrelay-operator
subjects:
- kind: ServiceAccount
  name: torchrelay-operator
  namespace: {{ .Release.Namespace | toJson }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torchrelay-operator-election
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
rules:
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - torchrelay
  verbs:
  - get
  - update
- apiGroups:
  - ""
  resources:
  - secrets
  verbs:
  - create
- apiGroups:
  - ""
  resources:
  - secrets
  resourceNames:
  - torchrelay-operator-key
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torchrelay-operator-election
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: torchrelay-operator-election
subjects:
- kind: ServiceAccount
  name: torchrelay-operator
  namespace: {{ .Release.Namespace | toJson }}
{{- if not .Values.watchNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torchrelay-view
  labels:
    app.kubernetes.io/name: torchrelay
    rbac.authorization.k8s.io/aggregate-to-view: 'true'
    rbac.authorization.kubeflow.org/aggregate-to-kubeflow-view: 'true'
rules:
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs
  - pytorchjobs/status
  - pytorchjobs/scale
  verbs:
  - get
  - list
  - watch
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  - trainjobs/status
  - trainingruntimes
  verbs:
  - get
  - list
  - watch
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torchrelay-edit
  labels:
    app.kubernetes.io/name: torchrelay
    rbac.authorization.k8s.io/aggregate-to-edit: 'true'
    rbac.authorization.kubeflow.org/aggregate-to-kubeflow-edit: 'true'
rules:
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs
  - pytorchjobs/status
  - pytorchjobs/scale
  verbs:
  - get
  - list
  - watch
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  - trainjobs/status
  - trainingruntimes
  verbs:
  - get
  - list
  - watch
{{- end }}
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs
  verbs:
  - create
  - update
  - patch
  - delete
  - deletecollection
- apiGroups:
  - kubeflow.org
  - training.kubedl.io
  resources:
  - pytorchjobs/scale
  verbs:
  - update
  - patch
{{- if .Values.trainjobs }}
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  - trainingruntimes
  verbs:
  - create
  - update
  - patch
  - delete
  - deletecollection
{{- end }}
{{- end }}
{{- if .Values.trainjobs }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "torchrelay-runtimes-{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/name: torchrelay
rules:
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - clustertrainingruntimes
  verbs:
  - get
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "torchrelay-runtimes-{{ .Release.Namespace }}"
  labels:
    app.kubernetes.io/name: torchrelay
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: "torchrelay-runtimes-{{ .Release.Namespace }}"
subjects:
- apiGroup: rbac.authorization.k8s.io
  kind: Group
  name: system:authenticated
{{- end }}
