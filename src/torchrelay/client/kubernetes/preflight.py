"""Check a job against the cluster before it is created: its references, pod security and unknown fields."""

import re
from functools import cached_property

from torchrelay.client.kubernetes.errors import get_optional, is_missing, translated_errors
from torchrelay.dialects.hardening import BASELINE, RESTRICTED
from torchrelay.jobspec.options import JobOptions, read_output
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.kube.resources import CLAIMS, NAMESPACES, PODS, SECRETS
from torchrelay.model.meta import Manifest
from torchrelay.model.schema import Schema

DEFAULT_OUTPUT_ANNOTATION = "torchrelay/default-output"
_SERVICE_ACCOUNTS = Resource("v1", "serviceaccounts")
_ONLY_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
"""With no fallback to whole objects, so that no Secret's data is ever sent."""
_ENFORCE_LABEL = "pod-security.kubernetes.io/enforce"
_RESTRICTED_FIELDS = re.compile(r"runAsNonRoot|allowPrivilegeEscalation|seccompProfile|capabilities\.drop")
_PACKAGES = ("io.k8s.api.core.v1", "io.k8s.apimachinery.pkg.apis.meta.v1")
_SCALARS: dict[str, Schema] = {
    "Quantity": {"format": "quantity"},
    "IntOrString": {"x-kubernetes-int-or-string": True},
}


def missing_references(
    api: Api, namespace: str, arguments: JobOptions, *, with_data: bool
) -> list[tuple[str, str]]:
    """Return each flag that names a missing object, with the problem. A forbidden one counts as present."""
    named = [
        *(
            ("--env-from-secret", "Secret", SECRETS, each.partition(":")[0])
            for each in arguments.env_from_secret
        ),
        *(("--secret", "Secret", SECRETS, name) for name, _ in arguments.secret),
        ("--service-account", "service account", _SERVICE_ACCOUNTS, arguments.service_account),
        ("--output", "claim", CLAIMS, read_output(arguments.output).claim),
        *(("--data", "claim", CLAIMS, name) for name, _ in arguments.data if with_data),
    ]
    with translated_errors():
        return [
            (flag, f"there is no {kind} {name!r} in namespace {namespace}")
            for flag, kind, resource, name in dict.fromkeys(each for each in named if each[-1])
            if is_missing(api, resource.path(namespace, name), accept=_ONLY_METADATA)
        ]


def default_output(api: Api, namespace: str) -> str:
    """Return the `--output` that an administrator has set for the namespace, if any."""
    with translated_errors():
        found = get_optional(api, NAMESPACES.path(None, namespace)) or {}
    return str(found.get("metadata", {}).get("annotations", {}).get(DEFAULT_OUTPUT_ANNOTATION, "")).strip()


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
        found = get_optional(api, NAMESPACES.path(None, namespace)) or {}
        level = found.get("metadata", {}).get("labels", {}).get(_ENFORCE_LABEL)
        return str(level) if level in (BASELINE, RESTRICTED) else ""
    return ""


class ClusterFields:
    """Looks fields up in the cluster's OpenAPI document. That is large, so it is read once and on demand."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def find(self, type_name: str, field: str) -> Schema | None:
        """Return the schema of a field of a type such as PodSpec, if the cluster has that field."""
        for package in _PACKAGES:
            if found := self._types.get(f"{package}.{type_name}", {}).get("properties", {}).get(field):
                return self._inlined(found)
        return None

    @cached_property
    def _types(self) -> dict[str, Schema]:
        with translated_errors():
            document = get_optional(self._api, "/openapi/v3/api/v1")
        return dict(document["components"]["schemas"]) if document else {}

    def _inlined(self, schema: Schema) -> Schema:
        if reference := schema.get("allOf", [schema])[0].get("$ref"):
            name = reference.rpartition("/")[2]
            return _SCALARS.get(name.rpartition(".")[2]) or self._inlined(self._types[name])
        if "properties" in schema:
            return schema | {
                "properties": {key: self._inlined(each) for key, each in schema["properties"].items()}
            }
        inner = {
            key: self._inlined(schema[key]) for key in ("items", "additionalProperties") if key in schema
        }
        return {} if schema.get("type") == "object" and not inner else schema | inner
