"""Write the field names and types of Kubernetes' pod template, for checking manifests offline.

To learn a newer Kubernetes' fields, upgrade the `kubernetes` package and run this file.
"""

import json
import re
from pathlib import Path

import kubernetes.client

ROOTS = ("V1PodTemplateSpec", "V2MetricSpec")
TARGET = Path(__file__).parents[1] / "src/torchrelay/model/kubernetes_types.json"
SCALARS = {"str": "string", "bool": "boolean"}
# The client's models give these as plain strings or objects.
QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor", "averageValue", "MetricTarget.value"}
INTS_OR_STRINGS = {"port"}
# Nor do they give an integer's width. All others have 32 bits.
INT64 = {
    *("activeDeadlineSeconds", "deletionGracePeriodSeconds", "terminationGracePeriodSeconds"),
    *("expirationSeconds", "tolerationSeconds", "seconds", "generation"),
    *("runAsUser", "runAsGroup", "fsGroup", "supplementalGroups", "user", "defaultUser"),
}

types = {}


def schema_of(type_name, owner="", field=""):
    if item := re.fullmatch(r"List\[(.+)]", type_name):
        return {"type": "array", "items": schema_of(item[1], owner, field)}
    if value := re.fullmatch(r"Dict\[str, (.+)]", type_name):
        return {"type": "object", "additionalProperties": schema_of(value[1], owner, field)}
    if type_name == "str" and QUANTITIES & {field, f"{owner}.{field}"}:
        return {"format": "quantity"}
    if type_name == "object":
        return {"x-kubernetes-int-or-string": True} if field in INTS_OR_STRINGS else {}
    if type_name == "int":
        return {"type": "integer", "format": "int64" if field in INT64 else "int32"}
    if type_name == "datetime":
        return {"type": "string", "format": "date-time"}
    if type_name in SCALARS:
        return {"type": SCALARS[type_name]}
    return {"$ref": define(type_name)}


def define(class_name):
    name = re.sub(r"^(Core)?V\d", "", class_name)
    if name not in types:
        model = getattr(kubernetes.client, class_name)
        fields = model.attribute_map
        properties = {key: schema_of(model.openapi_types[each], name, key) for each, key in fields.items()}
        types[name] = {"type": "object", "properties": properties}
        if required := [
            each.serialization_alias or key for key, each in model.model_fields.items() if each.is_required()
        ]:
            types[name]["required"] = required
    return name


if __name__ == "__main__":
    for root in ROOTS:
        define(root)
    lines = [f'"{name}": {json.dumps(types[name])}' for name in sorted(types)]
    TARGET.write_text("{\n" + ",\n".join(lines) + "\n}\n")
