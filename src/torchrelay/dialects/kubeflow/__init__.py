"""`kubeflow.org/v1` PyTorchJob, as both Kubeflow operators take it, and the names that clients look for."""

GROUP = "kubeflow.org"
VERSION = "v1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "PyTorchJob"

OUR_MANAGER = "kubeflow.org/training-operator"
MULTIKUEUE = "kueue.x-k8s.io/multikueue"

PORT_NAME = "pytorchjob-port"
DEFAULT_PORT = 23456
WAITER_NAME = "init-pytorch"

OPERATOR_LABEL = "training.kubeflow.org/operator-name"
JOB_LABEL = "training.kubeflow.org/job-name"
OPERATOR_NAME = "pytorchjob-controller"
CHILDREN_SELECTOR = f"{OPERATOR_LABEL}={OPERATOR_NAME}"
