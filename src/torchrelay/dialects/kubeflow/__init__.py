"""`kubeflow.org/v1` PyTorchJob: the schemas of both Kubeflow operators, with v1.9.4's behaviour."""

from torchrelay.dialects.kubeflow.names import API_VERSION, GROUP, KIND, VERSION

__all__ = ["API_VERSION", "GROUP", "KIND", "VERSION"]
