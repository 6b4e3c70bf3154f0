"""Read and write any object by its manifest."""

from typing import Any

from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import APPLY_PATCH, AS_TORCHRELAY, Resource, delete_options
from torchrelay.model.meta import Manifest


def path_of(manifest: Manifest) -> str:
    """The plural of every kind that is installed is regular."""
    resource = Resource(manifest["apiVersion"], f"{manifest['kind'].lower()}s")
    return resource.path(manifest["metadata"].get("namespace"), manifest["metadata"]["name"])


def kubectl_name(manifest: Manifest) -> str:
    """As kubectl prints it."""
    group = manifest["apiVersion"].rpartition("/")[0]
    return f"{manifest['kind'].lower()}{group and '.'}{group}/{manifest['metadata']['name']}"


def read(api: Api, manifest: Manifest) -> Manifest | None:
    stored: Manifest | None = request_or_none(api, "GET", path_of(manifest))
    return stored


def apply(api: Api, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
    params = AS_TORCHRELAY | ({"dryRun": "All"} if dry_run else {})
    stored: Manifest = api.request(
        "PATCH", path_of(manifest), params=params, body=manifest, content_type=APPLY_PATCH
    )
    return stored


def delete(api: Api, manifest: Manifest) -> bool:
    """Whether it was there."""
    return request_or_none(api, "DELETE", path_of(manifest), body=delete_options(None)) is not None


def request_or_none(api: Api, method: str, path: str, **options: Any) -> Any:
    try:
        return api.request(method, path, **options)
    except ApiError as error:
        if error.status != 404:
            raise
        return None
