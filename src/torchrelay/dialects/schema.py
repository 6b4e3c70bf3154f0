"""Helpers to write a CRD's schema, the fields that all dialects share, and the status schema."""

from collections.abc import Collection
from functools import cache
from itertools import pairwise
from typing import Any, get_args

import msgspec

from torchrelay.model.schema import Schema
from torchrelay.model.status import JobStatus

MAX_REPLICAS = 10_000
MAX_SECONDS = 2**31 - 1


def text(description: str, **rules: Any) -> Schema:
    return {"type": "string", "description": description, **rules}


def number(description: str, minimum: int = 0, **rules: Any) -> Schema:
    return {"type": "integer", "format": "int32", "description": description, "minimum": minimum, **rules}


def flag(description: str, **rules: Any) -> Schema:
    return {"type": "boolean", "description": description, **rules}


def fields(description: str, properties: dict[str, Schema], **rules: Any) -> Schema:
    return {"type": "object", "description": description, "properties": properties, **rules}


def list_of(description: str, item: Schema) -> Schema:
    return {"type": "array", "description": description, "items": item}


def map_of(description: str, value: Schema) -> Schema:
    return {"type": "object", "description": description, "additionalProperties": value}


POLICY_FIELDS = {
    "cleanPodPolicy": text(
        "Which pods to delete when the job finishes. Default: None.", enum=["None", "Running", "All"]
    ),
    "ttlSecondsAfterFinished": number("Delete the job this long after it finishes. Default: keep it."),
    "activeDeadlineSeconds": number(
        "Fail the job this long after it starts or resumes.", format="int64", maximum=MAX_SECONDS
    ),
    "backoffLimit": number("Container restarts and pod failures to allow. Default: no limit."),
}
"""Kubeflow's older operator and KubeDL have these under `spec`; the newer one under `spec.runPolicy`."""

ROLE = fields(
    "The pods of one role.",
    {
        "replicas": number("How many pods. Default: 1.", 1, maximum=MAX_REPLICAS),
        "restartPolicy": text(
            "What follows a container's exit. Default: OnFailure.",
            enum=["Always", "OnFailure", "Never", "ExitCode"],
        ),
        "template": {"$ref": "PodTemplateSpec", "description": "The pod. Container 'pytorch' trains."},
    },
    required=["template"],
)


def status_schema(*, without: Collection[str] = (), **extra_fields: Schema) -> Schema:
    """Generate the CRD's schema for `status` from `JobStatus`, with docstrings as the descriptions."""
    definitions = msgspec.json.schema(JobStatus)["$defs"]
    descriptions = _field_descriptions(JobStatus)

    def structural(part: Schema) -> Schema:
        """Rewrite JSON Schema for a CRD, which takes no references or unions, and would store defaults."""
        if "anyOf" in part:
            [part] = [option for option in part["anyOf"] if option.get("type") != "null"]
        part = {key: value for key, value in part.items() if key != "default"}
        if name := part.pop("$ref", "").rpartition("/")[2]:
            if "additionalProperties" in part:
                return {"type": "object"} | part
            struct = definitions[name]
            properties = {
                key: structural(each) | descriptions.get((name, key), {})
                for key, each in struct["properties"].items()
            }
            required = {"required": struct["required"]} if struct["required"] else {}
            return fields(struct["description"], properties, **required)
        if part["type"] == "integer":
            return {"type": "integer", "format": "int32", "minimum": 0} | part
        return part | {key: structural(part[key]) for key in ("items", "additionalProperties") if key in part}

    status = structural({"$ref": JobStatus.__name__})
    kept = {key: each for key, each in status["properties"].items() if key not in without}
    kept["lastReconcileTime"] = text("Written by Kubeflow's operators only.", format="date-time")
    return status | {"properties": kept | extra_fields}


@cache
def _field_descriptions(annotation: Any) -> dict[tuple[str, str], Schema]:
    """Return the docstrings of all struct fields within a type, by class name and JSON name.

    Python discards such docstrings, so they are read from the source.
    """
    import ast
    import inspect

    found = {}
    inner = get_args(annotation)
    if not inner and isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        by_name = {field.name: field for field in msgspec.structs.fields(annotation)}
        inner = tuple(field.type for field in by_name.values())
        [definition] = ast.parse(inspect.getsource(annotation)).body
        for statements in pairwise(ast.iter_child_nodes(definition)):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                    key = annotation.__name__, by_name[name].encode_name
                    found[key] = {"description": " ".join(docstring.split())}
    for each in inner:
        found |= _field_descriptions(each)
    return found


def manifest_schema(description: str, api_version: str, spec: dict[str, Schema]) -> Schema:
    """Return the schema of a whole PyTorchJob, given the fields of its spec."""
    properties = {
        "apiVersion": text(api_version),
        "kind": text("PyTorchJob"),
        "metadata": {"$ref": "ObjectMeta"},
        "spec": fields("The training to run.", spec, required=["pytorchReplicaSpecs"]),
        "status": {},
    }
    return fields(description, properties, required=["metadata", "spec"])
