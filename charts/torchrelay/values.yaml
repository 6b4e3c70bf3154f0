# Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'.

# The image that you built from the Dockerfile.
image: ""

# The one namespace whose jobs it runs. Empty means all.
watchNamespace: ""

# One leads, and the others stand by.
replicas: 2

# volcano, or the name of a scheduler-plugins scheduler.
gangSchedulerName: ""

# Give every job a NetworkPolicy, plain ones too.
networkPolicies: false

# Give each supervised job a NetworkPolicy.
supervisedNetworkPolicies: true

# Add a ServiceMonitor and a PrometheusRule, for the Prometheus Operator.
monitoring: false

# Run Kubeflow's TrainJobs too, and install their missing CRDs and stock runtime.
trainjobs: false

# Install and upgrade the CRDs. They are never deleted.
crds: true

# More flags for 'torchrelay operator'.
extraArgs: []

# Of the operator's container.
resources:
  requests:
    cpu: "100m"
    memory: "128Mi"
  limits:
    memory: "1Gi"

# As in a pod's spec.
imagePullSecrets: []

# As in a pod's spec.
nodeSelector: {}

# As in a pod's spec.
tolerations: []

# As in a pod's spec.
priorityClassName: ""
