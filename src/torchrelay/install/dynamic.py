"""A dynamic client: read, apply and delete an object of any kind, given its manifest."""

from typing import Any

from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import APPLY_PATCH, AS_TORCHRELAY, Resource, delete_options
from torchrelay.model.meta import Manifest


def path_of(manifest: Manifest) -> str:
    """Return the object's URL path. Every kind that is installed has a regular plural."""
    resource = Resource(manifest["apiVersion"], f"{manifest['kind'].lower()}s")
    return resource.path(manifest["metadata"].get("namespace"), manifest["metadata"]["name"])


def kubectl_name(manifest: Manifest) -> str:
    """Return the object's name as kubectl prints it, such as `deployment.apps/name`."""
    group = manifest["apiVersion"].rpartition("/")[0]
    return f"{manifest['kind'].lower()}{group and '.'}{group}/{manifest['metadata']['name']}"


def read(api: Api, manifest: Manifest) -> Manifest | None:
    """Return the stored object, or None if there is none."""
    stored: Manifest | None = request_or_none(api, "GET", path_of(manifest))
    return stored


def apply(api: Api, manifest: Manifest, *, dry_run: bool = False) -> Manifest:
    """Create or update the object by server-side apply, and return it as stored."""
    params = AS_TORCHRELAY | ({"dryRun": "All"} if dry_run else {})
    stored: Manifest = api.request(
        "PATCH", path_of(manifest), params=params, body=manifest, content_type=APPLY_PATCH
    )
    return stored


def delete(api: Api, manifest: Manifest) -> bool:
    """Delete the object, and return whether it existed."""
    return request_or_none(api, "DELETE", path_of(manifest), body=delete_options(None)) is not None


def request_or_none(api: Api, method: str, path: str, **options: Any) -> Any:
    """Send a request, and return None for a 404."""
    try:
        return api.request(method, path, **options)
    except ApiError as error:
        if error.status != 404:
            raise
        return None
