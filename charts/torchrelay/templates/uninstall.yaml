{{- /* Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'. */}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: torchrelay-uninstall
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- if not .Values.watchNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: torchrelay-uninstall
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: torchrelay-uninstall
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: torchrelay-uninstall
subjects:
- kind: ServiceAccount
  name: torchrelay-uninstall
  namespace: {{ .Release.Namespace | toJson }}
{{- end }}
{{- if .Values.watchNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: torchrelay-uninstall
  {{- with .Values.watchNamespace }}
  namespace: {{ toJson . }}
  {{- end }}
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: torchrelay-uninstall
  {{- with .Values.watchNamespace }}
  namespace: {{ toJson . }}
  {{- end }}
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: torchrelay-uninstall
subjects:
- kind: ServiceAccount
  name: torchrelay-uninstall
  namespace: {{ .Release.Namespace | toJson }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: torchrelay-uninstall
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
  annotations:
    helm.sh/hook: post-delete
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
      serviceAccountName: torchrelay-uninstall
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: uninstall
        command:
        - torchrelay
        args:
        - uninstall
        - --finalizers-only
        {{- if .Values.watchNamespace }}
        - "--watch-namespace={{ .Values.watchNamespace }}"
        {{- end }}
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
