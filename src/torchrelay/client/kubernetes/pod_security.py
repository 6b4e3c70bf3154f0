"""Find the Pod Security Standard that a job's pods must meet."""

import re

from torchrelay.client.kubernetes.access import peek
from torchrelay.dialects.hardening import BASELINE, RESTRICTED
from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import NAMESPACES, PODS
from torchrelay.model.meta import Manifest

_ENFORCE_LABEL = "pod-security.kubernetes.io/enforce"
_RESTRICTED_FIELDS = re.compile(r"runAsNonRoot|allowPrivilegeEscalation|seccompProfile|capabilities\.drop")


def required_standard(api: Api, namespace: str, template: Manifest) -> str:
    """Return the standard for which a pod of `template` has to change, or nothing.

    A dry run of the pod also sees a cluster-wide default, and a webhook that would add the settings anyway.
    The namespace's label serves a user who may not create pods.
    """
    # These name objects that may be missing, which would be objected to first.
    left_out = ("serviceAccountName", "priorityClassName", "initContainers")
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {**template["metadata"], "name": "", "generateName": f"{template['metadata']['name']}-"},
        "spec": {key: value for key, value in template["spec"].items() if key not in left_out},
    }
    try:
        api.request("POST", PODS.path(namespace), params={"dryRun": "All"}, body=pod)
    except ApiError as error:
        # Admission gives its reasons only as text, but every policy engine names the fields.
        if _RESTRICTED_FIELDS.search(error.message):
            return RESTRICTED
        if "hostPath" in error.message:
            return BASELINE
        found = peek(api, NAMESPACES.path(None, namespace)) or {}
        level = found.get("metadata", {}).get("labels", {}).get(_ENFORCE_LABEL)
        return str(level) if level in (BASELINE, RESTRICTED) else ""
    return ""
