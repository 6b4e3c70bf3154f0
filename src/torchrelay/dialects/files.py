"""Read the jobs and other objects in a manifest file."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchrelay.dialects import kubeflow, registry, trainer
from torchrelay.dialects.base import users_metadata
from torchrelay.dialects.trainer import runtimes
from torchrelay.dialects.yaml import read_documents
from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Manifest
from torchrelay.model.schema import FindField, checked, closest

_JOB_KINDS = (kubeflow.KIND, trainer.KIND)
_TEXT = {"type": "string"}
_METADATA = {
    "type": "object",
    "required": ["name"],
    "properties": {"name": _TEXT, "namespace": _TEXT, "annotations": {"type": "object"}},
}
_OBJECT = {
    "type": "object",
    "required": ["apiVersion", "metadata"],
    "properties": {"apiVersion": _TEXT, "metadata": _METADATA},
}


class ManifestDocument(NamedTuple):
    source: str
    """The file and the position in it, for messages."""
    manifest: Manifest

    @property
    def is_job(self) -> bool:
        return self.manifest["kind"] in _JOB_KINDS


def read_manifests(data: bytes, source: str, find_field: FindField | None = None) -> list[ManifestDocument]:
    """Return every object in the file, its jobs checked and normalised. One bad document refuses them all."""
    try:
        documents = [document for document in read_documents(data) if document is not None]
    except InvalidJob as error:
        raise error.found_in(source) from None
    found = []
    for number, document in enumerate(documents, start=1):
        position = f"{source}, document {number}" if len(documents) > 1 else source
        for place, item in _unwrap(document, position):
            try:
                manifest = (_non_job if _is_other_kind(item) else registry.normalise)(item, find_field)
            except InvalidJob as error:
                raise error.found_in(place) from None
            found.append(ManifestDocument(place, manifest))
    if not found:
        raise InvalidJob("", "holds no job; give a file with 'kind: PyTorchJob'", source)
    return found


def require_job(found: list[ManifestDocument]) -> None:
    """Raise InvalidJob if there are documents, but none is a job."""
    if found and not any(each.is_job for each in found):
        kind = found[0].manifest["kind"][:60]
        problem = f"is {kind!r}, and no {kubeflow.KIND} comes with it; apply other kinds with kubectl"
        raise InvalidJob("kind", problem, found[0].source)


def _is_other_kind(document: object) -> bool:
    """Return whether a document is of another kind. A typo for a job's kind is not, and is refused."""
    kind = document.get("kind") if isinstance(document, dict) else None
    return isinstance(kind, str) and not closest(kind, _JOB_KINDS)


def _non_job(document: Manifest, find_field: FindField | None) -> Manifest:
    """Validate the identity of an object that is not a job, and drop what a server has added."""
    manifest: Manifest = checked(document, _OBJECT, strict=False)
    if not re.fullmatch(r"([a-z0-9][-a-z0-9.]*/)?[a-z0-9]+", manifest["apiVersion"]):
        raise InvalidJob("apiVersion", f"is {manifest['apiVersion'][:60]!r}; write one like v1 or apps/v1")
    if not manifest["metadata"]["name"]:
        raise InvalidJob("metadata.name", "is empty; give the object a name")
    manifest.pop("status", None)
    if manifest["kind"] in trainer.RUNTIME_KINDS:
        manifest = runtimes.normalise(manifest, find_field)
    return manifest | {"metadata": users_metadata(manifest["metadata"])}


def _unwrap(document: Any, place: str) -> Iterator[tuple[str, Any]]:
    """Yield each object with its position, flattening arrays and Lists."""
    is_list_kind = isinstance(document, dict) and document.get("kind") in (
        "List",
        *(f"{kind}List" for kind in _JOB_KINDS),
    )
    items = (document.get("items") or []) if is_list_kind else document
    if isinstance(items, list):
        for number, item in enumerate(items, start=1):
            yield from _unwrap(item, f"{place}, item {number}")
    else:
        yield place, items
