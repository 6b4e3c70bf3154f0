"""Pods that the older Kubeflow operator made get the newer labels, by which our services select them."""

from torchrelay.dialects.kubeflow import names
from torchrelay.dialects.kubeflow.dialect import KUBEFLOW
from torchrelay.plan.actions import label_pod
from torchrelay.plan.builder import PlanBuilder


def adopt(builder: PlanBuilder) -> None:
    for replica, pod in builder.members:
        labels = pod.metadata.labels
        if (
            names.OPERATOR_LABEL not in labels
            and labels.get("group-name") == names.GROUP
            and not builder.is_deleted(pod)
        ):
            builder.actions.append(label_pod(pod, KUBEFLOW.pod_labels(builder.job.name, replica)))
