"""The two PodGroup CRDs, with the types and limits that their projects give the fields which jobs can set.

Read from volcano-sh/volcano at 05fe495 and kubernetes-sigs/scheduler-plugins at 3f8606c. Any other field of
the spec is refused here, so these are stricter than the whole schemas.
"""

_NUMBER = r"([0-9]+(\.[0-9]*)?|\.[0-9]+)"
_RESOURCES = {
    "type": "object",
    "additionalProperties": {
        "x-kubernetes-int-or-string": True,
        "pattern": rf"^[-+]?{_NUMBER}([KMGTPE]i|[numkMGTPE]|[eE][-+]?{_NUMBER})?$",
    },
}
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"


def _crd(group, version, fewest, spec):
    count = {"type": "integer", "format": "int32", "minimum": fewest}
    properties = {
        "spec": {"type": "object", "properties": {"minMember": count, "minResources": _RESOURCES, **spec}},
        "status": {"type": "object", "properties": {"phase": {"type": "string"}}},
    }
    schema = {"openAPIV3Schema": {"type": "object", "properties": properties}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"podgroups.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "PodGroup", "plural": "podgroups"},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


VOLCANO = _crd(
    "scheduling.volcano.sh",
    "v1beta1",
    0,
    {
        "priorityClassName": {"type": "string", "maxLength": 253},
        "queue": {
            "type": "string",
            "default": "default",
            "maxLength": 253,
            "pattern": rf"^(namespace/)?{_LABEL}(\.{_LABEL})*$",
        },
    },
)
SCHEDULER_PLUGINS = _crd(
    "scheduling.x-k8s.io", "v1alpha1", 1, {"scheduleTimeoutSeconds": {"type": "integer", "format": "int32"}}
)
