"""The SDK's public constants."""

import os

PYTORCHJOB_GROUP = "kubeflow.org"
PYTORCHJOB_KIND = "PyTorchJob"
PYTORCHJOB_PLURAL = "pytorchjobs"
PYTORCHJOB_VERSION = os.environ.get("PYTORCHJOB_VERSION", "v1")

PYTORCH_LOGLEVEL = os.environ.get("PYTORCHJOB_LOGLEVEL", "INFO").upper()
APISERVER_TIMEOUT = 120

PYTORCHJOB_CONTROLLER_LABEL = "controller-name"
PYTORCHJOB_GROUP_LABEL = "group-name"
PYTORCHJOB_NAME_LABEL = "pytorch-job-name"
PYTORCHJOB_TYPE_LABEL = "pytorch-replica-type"
PYTORCHJOB_INDEX_LABEL = "pytorch-replica-index"
PYTORCHJOB_ROLE_LABEL = "job-role"
