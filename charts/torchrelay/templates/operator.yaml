{{- /* Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'. */}}
---
apiVersion: v1
kind: Service
metadata:
  name: torchrelay-operator
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
    app.kubernetes.io/component: operator
spec:
  selector:
    app.kubernetes.io/name: torchrelay
    app.kubernetes.io/component: operator
  ports:
  - name: coordinator
    port: 23450
    targetPort: coordinator
  - name: metrics
    port: 8080
    targetPort: metrics
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: torchrelay-operator
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: torchrelay
      app.kubernetes.io/component: operator
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: torchrelay-operator
  namespace: {{ .Release.Namespace | toJson }}
  labels:
    app.kubernetes.io/name: torchrelay
    app.kubernetes.io/component: operator
  annotations:
    torchrelay/values: {{ toJson .Values | toJson }}
spec:
  replicas: {{ .Values.replicas | toJson }}
  selector:
    matchLabels:
      app.kubernetes.io/name: torchrelay
      app.kubernetes.io/component: operator
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: torchrelay
        app.kubernetes.io/component: operator
        sidecar.istio.io/inject: 'false'
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: tmp
    spec:
      serviceAccountName: torchrelay-operator
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: operator
        command:
        - torchrelay
        args:
        - operator
        - --leader-elect
        - --leader-election-id=torchrelay
        - "--advertise=torchrelay-operator.{{ .Release.Namespace }}.svc:23450"
        - --key-secret=torchrelay-operator-key
        - --metrics-bind-address=:8080
        - --health-probe-bind-address=:8081
        - --log-format=json
        {{- if .Values.watchNamespace }}
        - "--namespace={{ .Values.watchNamespace }}"
        {{- end }}
        {{- if .Values.gangSchedulerName }}
        - "--gang-scheduler-name={{ .Values.gangSchedulerName }}"
        {{- end }}
        {{- if .Values.networkPolicies }}
        - --network-policies
        {{- end }}
        {{- if not .Values.supervisedNetworkPolicies }}
        - --no-supervised-network-policies
        {{- end }}
        {{- if .Values.trainjobs }}
        - --trainjobs
        {{- end }}
        {{- range .Values.extraArgs }}
        - {{ toJson . }}
        {{- end }}
        env:
        - name: HOME
          value: /run/torchrelay
        - name: TMPDIR
          value: /run/torchrelay
        - name: POD_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        ports:
        - name: coordinator
          containerPort: 23450
        - name: metrics
          containerPort: 8080
        - name: health
          containerPort: 8081
        startupProbe:
          httpGet:
            path: /healthz
            port: health
          timeoutSeconds: 5
          periodSeconds: 1
          failureThreshold: 180
        readinessProbe:
          httpGet:
            path: /readyz
            port: health
          timeoutSeconds: 5
          periodSeconds: 2
        livenessProbe:
          httpGet:
            path: /healthz
            port: health
          timeoutSeconds: 5
          periodSeconds: 10
          failureThreshold: 6
        volumeMounts:
        - name: tmp
          mountPath: /run/torchrelay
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
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: torchrelay
                  app.kubernetes.io/component: operator
              topologyKey: kubernetes.io/hostname
      volumes:
      - name: tmp
        emptyDir:
          sizeLimit: "16Mi"
