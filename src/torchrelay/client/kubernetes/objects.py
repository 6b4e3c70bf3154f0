"""Apply the objects of other kinds that a manifest file holds beside its jobs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torchrelay.client.apply import Applied
from torchrelay.client.backend import ClusterError
from torchrelay.client.kubernetes.errors import delete_if_there, get_optional, is_missing
from torchrelay.dialects.files import ManifestDocument
from torchrelay.kube import Api, KubeError
from torchrelay.kube.resources import APPLY_PATCH, AS_TORCHRELAY, Resource
from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Manifest


class ExtraObjects:
    """The objects to apply. `namespace` is their default and, if it `is_chosen`, the only one allowed."""

    def __init__(
        self, api: Api, documents: Sequence[ManifestDocument], namespace: str, *, is_chosen: bool
    ) -> None:
        self._api = api
        self._resources: dict[str, list[Manifest]] = {}
        self._created: list[tuple[str, str]] = []
        self._documents = []
        for source, manifest in sorted(documents, key=lambda each: each.manifest["kind"] != "Namespace"):
            with _errors_in(source):
                self._documents.append((source, manifest, self._path(manifest, namespace, is_chosen)))

    def apply(self, *, dry_run: bool = False) -> list[Applied]:
        """Apply each with server-side apply, namespaces first."""
        applied = []
        params = AS_TORCHRELAY | {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        for source, manifest, path in self._documents:
            with _errors_in(source):
                before = get_optional(self._api, path)
                after = self._api.request(
                    "PATCH", path, params=params, body=manifest, content_type=APPLY_PATCH
                )
            if before:
                is_same = _content(before) == _content(after)
                applied.append(Applied("unchanged" if is_same else "configured", after))
                continue
            applied.append(Applied("created", after))
            # One that we may not read could have been there before, and is not ours to remove.
            with suppress(KubeError):
                if not dry_run and get_optional(self._api, path):
                    self._created.append((path, after["metadata"]["uid"]))
        return applied

    def has_new_namespace(self) -> bool:
        for source, manifest, path in self._documents:
            with _errors_in(source):
                if manifest["kind"] == "Namespace" and is_missing(self._api, path):
                    return True
        return False

    def undo(self) -> None:
        """Delete those that `apply` created."""
        for path, uid in reversed(self._created):
            with suppress(KubeError):
                delete_if_there(self._api, path, uid=uid)

    def _path(self, manifest: Manifest, namespace: str, is_chosen: bool) -> str:
        version, kind, metadata = manifest["apiVersion"], manifest["kind"], manifest["metadata"]
        if version not in self._resources:
            listed = get_optional(self._api, f"/apis/{version}" if "/" in version else f"/api/{version}")
            self._resources[version] = listed.get("resources", []) if listed else []
        served = (each for each in self._resources[version] if "/" not in each["name"])
        resource = next((each for each in served if each["kind"] == kind), None)
        if resource is None:
            raise InvalidJob(
                "kind", f"the cluster has no {kind} in {version}; correct it, or install its CRD"
            )
        own = metadata.get("namespace") or namespace
        if resource["namespaced"] and is_chosen and own != namespace:
            raise InvalidJob(
                "metadata.namespace", f"is {own!r}, but {namespace!r} was asked for; give only one"
            )
        return Resource(version, resource["name"]).path(
            own if resource["namespaced"] else None, metadata["name"]
        )


def _content(stored: Manifest) -> dict[str, Any]:
    """Return the object without the fields that the server changes by itself."""
    metadata = stored["metadata"] | {"managedFields": None, "resourceVersion": None}
    return stored | {"metadata": metadata, "status": None}


@contextmanager
def _errors_in(source: str) -> Iterator[None]:
    try:
        yield
    except InvalidJob as error:
        raise error.found_in(source) from None
    except KubeError as error:
        raise ClusterError(f"{source}: {error}") from error
