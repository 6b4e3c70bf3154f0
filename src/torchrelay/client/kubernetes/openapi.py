"""The fields of Kubernetes' own types, as the cluster publishes them."""

from functools import cached_property

from torchrelay.client.kubernetes.access import peek, translated_errors
from torchrelay.kube import Api
from torchrelay.model.schema import Schema

_PACKAGES = ("io.k8s.api.core.v1", "io.k8s.apimachinery.pkg.apis.meta.v1")
_SCALARS: dict[str, Schema] = {
    "Quantity": {"format": "quantity"},
    "IntOrString": {"x-kubernetes-int-or-string": True},
}


class ClusterFields:
    """The document is large, so it is read only when a field is asked for, and then once."""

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
            document = peek(self._api, "/openapi/v3/api/v1")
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
