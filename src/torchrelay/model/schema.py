"""Validate a value against the subset of OpenAPI that CRDs use, with errors that say how to fix it."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from torchrelay.model.errors import InvalidJob

Schema: TypeAlias = dict[str, Any]
FindField: TypeAlias = Callable[[str, str], Schema | None]
"""Looks up a field that `kubernetes_types` lacks, by the names of its type and itself."""

QUANTITY = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")
_PYTHON_TYPES = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
_WANTED = {
    "object": "a mapping of 'key: value' lines",
    "array": "a list, such as [a, b]",
    "string": "text",
    "integer": "a whole number",
    "boolean": "true or false",
}


@cache
def kubernetes_types() -> dict[str, Schema]:
    """Return the schemas that `$ref` may name. scripts/kubernetes_types.py generates the file."""
    return msgspec.json.decode(
        Path(__file__).with_name("kubernetes_types.json").read_bytes(), type=dict[str, Schema]
    )


def checked(
    value: object,
    schema: Schema,
    field: str = "",
    *,
    strict: bool = True,
    find_field: FindField | None = None,
) -> Any:
    """Return a copy of `value` without its null fields, or raise InvalidJob for its first problem.

    Unless `strict`, unknown fields are kept, since a newer Kubernetes may know them.
    """
    if "$ref" in schema:
        schema = _with_other_fields(schema["$ref"], value, find_field)
    if isinstance(value, str) and _SURROGATE.search(value):
        raise InvalidJob(field, "holds bytes that are not text; write it as UTF-8")
    if schema.get("format") == "quantity":
        return _checked_quantity(value, field)
    if isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        value = int(value)  # As kubectl does: some generators write every number with a point.
    if schema.get("x-kubernetes-int-or-string"):
        schema = {"type": "integer" if type(value) is int else "string"}
    if "type" not in schema:
        return value
    if type(value) is not _PYTHON_TYPES[schema["type"]]:
        raise InvalidJob(field, _wrong_type(value, schema["type"]))
    check_part = partial(checked, strict=strict, find_field=find_field)
    if isinstance(value, dict):
        return _checked_mapping(value, schema, field, strict, check_part)
    if isinstance(value, list):
        return [check_part(item, schema["items"], f"{field}[{n}]") for n, item in enumerate(value)]
    if "enum" in schema and value not in schema["enum"]:
        raise InvalidJob(field, f"{_brief(value)} is not allowed; {suggestion(str(value), schema['enum'])}")
    if type(value) is int:
        _check_range(value, schema, field)
    return value


def well_typed(value: object, schema: Schema, *, follow_refs: bool = True) -> Any:
    """Return a copy of `value` without the parts that have the wrong type, or None if it has the wrong type.

    An object that lacks a required field counts as mistyped. Unknown fields are kept.
    """
    if "$ref" in schema:
        if not follow_refs:
            return value if isinstance(value, dict) else None
        schema = kubernetes_types()[schema["$ref"]]
    if schema.get("type") == "object" and isinstance(value, dict):
        known, default = schema.get("properties", {}), schema.get("additionalProperties", {})
        fields = {
            key: kept
            for key, item in value.items()
            if (kept := well_typed(item, known.get(key, default), follow_refs=follow_refs)) is not None
        }
        return fields if fields.keys() >= set(schema.get("required", ())) else None
    if schema.get("type") == "array" and isinstance(value, list):
        items = (well_typed(item, schema["items"], follow_refs=follow_refs) for item in value)
        return [item for item in items if item is not None]
    try:
        return checked(value, {key: schema[key] for key in schema.keys() - {"enum", "minimum", "maximum"}})
    except InvalidJob:
        return None


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is probably a typo for, if any."""
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[close[0]] if close else None


def suggestion(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Return "did you mean ...?" for a typo. For any other word, return `otherwise` or list the choices."""
    choices = list(choices)
    if close := closest(word, choices):
        return f"did you mean {close!r}?"
    return otherwise or "use one of " + ", ".join(choices)


def subfield(field: str, key: str) -> str:
    """Return the path of `key` within `field`, safe to print on one line."""
    shown = key if key.isprintable() and 0 < len(key) < 320 else _brief(key)
    return f"{field}.{shown}" if field else shown


def _with_other_fields(type_name: str, value: object, find_field: FindField | None) -> Schema:
    """Return the type's schema, with the fields of `value` that only another release of Kubernetes has."""
    schema = kubernetes_types()[type_name]
    if not (find_field and isinstance(value, dict)):
        return schema
    known = schema["properties"]
    others = {
        key: found for key in value if key not in known and (found := find_field(type_name, key)) is not None
    }
    return schema | {"properties": known | others}


def _checked_mapping(
    value: dict[str, Any], schema: Schema, field: str, strict: bool, check_part: Callable[..., Any]
) -> dict[str, Any]:
    known = schema.get("properties", {})
    result = {}
    for key, item in value.items():
        path = subfield(field, key)
        if "additionalProperties" in schema:
            result[key] = check_part(item, schema["additionalProperties"], path)
        elif key not in known and strict:
            raise InvalidJob(path, f"unknown field; {_advice_for_unknown(key, known)}")
        elif item is not None:
            result[key] = check_part(item, known.get(key, {}), path)
    for key in schema.get("required", ()):
        if key not in result:
            raise InvalidJob(subfield(field, key), "is missing; add it")
    return result


def _advice_for_unknown(key: str, known: dict[str, Schema]) -> str:
    """Return the fix for an unknown field. It also looks one level down, for wrong indentation."""
    advice = suggestion(key, known)
    if closest(key, known):
        return advice
    for name, child in known.items():
        inner = child.get("items", child)
        inner = kubernetes_types()[inner["$ref"]] if "$ref" in inner else inner
        if key in inner.get("properties", ()):
            return f"move it under {name!r}"
    return f"remove it, or {advice}" if len(known) <= 12 else "remove it, or check its indentation"


def _checked_quantity(value: object, field: str) -> object:
    if not (type(value) in (str, int, float) and QUANTITY.fullmatch(str(value))):
        raise InvalidJob(field, f"{_brief(value)} is not a quantity; write one like 2, 500m or 4Gi")
    return value


def _check_range(value: int, schema: Schema, field: str) -> None:
    bits = 31 if schema.get("format") == "int32" else 63
    lowest, highest = schema.get("minimum", -(2**bits)), schema.get("maximum", 2**bits - 1)
    if value < lowest:
        raise InvalidJob(field, f"{_brief(value)} is too small; use {lowest} or more")
    if value > highest:
        raise InvalidJob(field, f"{_brief(value)} is too large; use {highest} or less")


def _wrong_type(value: object, wanted: str) -> str:
    is_quoted = type(value) is str and re.fullmatch(r"-?\d+|true|false", value)
    if wanted == "string" and isinstance(value, int | float):
        fix = "put it in quotes"
    elif wanted in ("integer", "boolean") and is_quoted:
        fix = "remove the quotes"
    else:
        return f"is {_brief(value)}; write {_WANTED[wanted]}"
    return f"must be {_WANTED[wanted]}, not {_brief(value)}; {fix}"


def _brief(value: object) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None:
        return "empty"
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
