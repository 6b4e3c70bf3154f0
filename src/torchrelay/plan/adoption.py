"""Pods that the older Kubeflow operator made get the newer labels, by which our services select them."""

from torchrelay.dialects.kubeflow import names
from torchrelay.plan.actions import label_pod
from torchrelay.plan.builder import PlanBuilder


def adopt(draft: PlanBuilder) -> None:
    for replica, pod in draft.members:
        labels = pod.metadata.labels
        if (
            names.OPERATOR_LABEL not in labels
            and labels.get("group-name") == names.GROUP
            and not draft.is_deleted(pod)
        ):
            draft.actions.append(label_pod(pod, names.pod_labels(draft.job.name, replica)))
