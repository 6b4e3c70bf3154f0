"""Generate the PyTorchJob CRDs from the schemas that validate manifests."""

import re

from torchrelay.dialects import cel
from torchrelay.dialects.base import Dialect
from torchrelay.dialects.registry import PYTORCHJOB_DIALECTS
from torchrelay.kube import Api
from torchrelay.kube.resources import CRDS
from torchrelay.model.meta import Manifest
from torchrelay.model.schema import QUANTITY, Schema, kubernetes_types

_RULES = "x-kubernetes-validations"
_KEEP_UNKNOWN: Schema = {"x-kubernetes-preserve-unknown-fields": True}
OPEN: Schema = {"type": "object", **_KEEP_UNKNOWN}
_INT32: Schema = {"minimum": -(2**31), "maximum": 2**31 - 1}
# Go reads a quantity from a string or any number, as in `cpu: 0.5`. A CRD has no type for that, so this
# has none, and rules out mappings, lists and booleans.
_QUANTITY: Schema = {
    **_KEEP_UNKNOWN,
    "pattern": f"^{QUANTITY.pattern}$",
    "minProperties": 1,
    "maxProperties": 0,
    "minItems": 1,
    "maxItems": 0,
    "not": {"enum": [True, False]},
}
_EXPLAINED_AT = {"PodTemplateSpec": "podtemplate.template", "MetricSpec": "hpa.spec.metrics"}

STATE = {"name": "State", "type": "string", "jsonPath": ".status.conditions[-1:].type"}
AGE = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
_SCALE = {
    "specReplicasPath": ".spec.pytorchReplicaSpecs.Worker.replicas",
    "statusReplicasPath": ".status.replicaStatuses.Worker.active",
    "labelSelectorPath": ".status.replicaStatuses.Worker.selector",
}


def render_crds(*, typed_templates: bool = True) -> list[Manifest]:
    return [_crd(dialect, _root(dialect, typed_templates)) for dialect in PYTORCHJOB_DIALECTS]


def crds_for(api: Api) -> list[Manifest]:
    """Return the CRDs as this cluster can take them.

    Before 1.30 no rule can tell a creation, and a stored job with a mistyped field could not be edited at
    all. So most rules go, and the templates' types.
    """
    release = re.findall(r"\d+", api.request("GET", "/version")["gitVersion"])
    if [int(number) for number in release[:2]] >= [1, 30]:
        return render_crds()
    crds = render_crds(typed_templates=False)
    for crd in crds:
        root = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        root[_RULES] = [rule for rule in root[_RULES] if "fieldPath" not in rule]
    return crds


def as_replacement(stored: Manifest | None, crd: Manifest) -> Manifest:
    """Return `crd`, adjusted so that it can replace one stored by Kubeflow's first operator."""
    if stored is None:
        return crd
    [ours] = crd["spec"]["versions"]
    # Jobs may still lie in etcd under these versions, and the server refuses to forget them.
    retired = [
        {"name": name, "served": False, "storage": False, "schema": {"openAPIV3Schema": OPEN}}
        for name in stored["status"].get("storedVersions") or ()
        if name != ours["name"]
    ]
    return crd | {"spec": crd["spec"] | {"versions": [ours, *retired], "preserveUnknownFields": False}}


def is_established(crd: Manifest) -> bool:
    conditions = crd.get("status", {}).get("conditions") or ()
    return any(each["type"] == "Established" and each["status"] == "True" for each in conditions)


def _crd(dialect: Dialect, root: Schema) -> Manifest:
    served: Manifest = {"name": dialect.VERSION, "schema": {"openAPIV3Schema": root}}
    served["subresources"] = {"status": {}} | ({"scale": _SCALE} if dialect.HAS_SCALE_SUBRESOURCE else {})
    served["additionalPrinterColumns"] = [STATE, AGE, *dialect.PRINTER_COLUMNS]
    return crd_of(dialect.GROUP, dialect.KIND, served)


def crd_of(group: str, kind: str, version: Manifest, scope: str = "Namespaced") -> Manifest:
    """Return a CRD that serves and stores one version."""
    names = {"kind": kind, "listKind": f"{kind}List", "plural": f"{kind.lower()}s", "singular": kind.lower()}
    return {
        "apiVersion": CRDS.api_version,
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{names['plural']}.{group}",
            "annotations": {"helm.sh/resource-policy": "keep"},  # Deleting a CRD deletes its jobs.
        },
        "spec": {
            "group": group,
            "scope": scope,
            "names": names,
            "versions": [{"name": version["name"], "served": True, "storage": True} | version],
        },
    }


def _root(dialect: Dialect, typed_templates: bool) -> Schema:
    spec = for_server(dialect.SCHEMA["properties"]["spec"], typed_templates)
    spec["properties"]["pytorchReplicaSpecs"]["maxProperties"] = cel.MAX_ROLES
    # The name is declared so that a rule can point at it.
    metadata = {"type": "object", "properties": {"name": {"type": "string"}}}
    return {
        "type": "object",
        "description": dialect.SCHEMA["description"],
        "properties": {"metadata": metadata, "spec": spec, "status": dialect.status_schema()},
        "required": ["spec"],
        _RULES: dialect.cel_rules(),
    }


def for_server(part: Schema, typed_templates: bool) -> Schema:
    """Return the schema with Kubernetes' own types spelled out.

    One job that a Go client cannot decode stops that client's watch of all jobs, so every known field has
    its type. Unknown fields are kept, for a newer Kubernetes, and what is required is left to the operator.
    """
    if "$ref" in part:
        own = {"description": part["description"]} if "description" in part else {}
        if path := _EXPLAINED_AT.get(part["$ref"]):
            own = {"description": " ".join([*own.values(), f"See 'kubectl explain {path}'."])}
        known = {"properties": kubernetes_types()[part["$ref"]]["properties"]} if typed_templates else {}
        part = OPEN | known | own
    if part.get("format") == "quantity":
        return _QUANTITY
    if not part:
        return _KEEP_UNKNOWN
    if part.get("format") == "int32" or part.get("x-kubernetes-int-or-string"):
        return _INT32 | part  # Not every API server checks the format.
    part = part | {
        key: for_server(part[key], typed_templates)
        for key in ("items", "additionalProperties")
        if key in part
    }
    if properties := part.get("properties"):
        part["properties"] = {key: for_server(each, typed_templates) for key, each in properties.items()}
    else:  # The server does not store an empty one, and `doctor` compares what it stores.
        part.pop("properties", None)
    return part
