"""Store a job's files as immutable Secrets or ConfigMaps that it owns, whichever its volumes name."""

from base64 import b64encode
from collections.abc import Callable, Iterator

from torchrelay.client.backend import ClusterError, identity
from torchrelay.client.kubernetes.errors import delete_if_there, get_optional, is_missing
from torchrelay.client.kubernetes.job_resources import job_resource
from torchrelay.dialects.registry import DIALECTS
from torchrelay.jobspec.arena import release_labels
from torchrelay.kube import Api, Resource
from torchrelay.kube.resources import CONFIG_MAPS, METADATA_ONLY, SECRETS
from torchrelay.model.errors import JobExists
from torchrelay.model.meta import Files, Manifest

_LARGE_BYTES = 1 << 18
_UPLOADS_AT_ONCE = 6


def render(job: Manifest, files: Files) -> list[Manifest]:
    namespace, job_name = identity(job)
    metadata: Manifest = {"namespace": namespace, "labels": release_labels(job_name)}
    if uid := job["metadata"].get("uid"):
        owner = DIALECTS[job["apiVersion"]].owner_reference(job_name, uid)
        # To block its deletion takes a permission on the job's finalizers, which users lack.
        metadata["ownerReferences"] = [owner | {"blockOwnerDeletion": False}]
    secrets = set(_mounted_secrets(job)) if files else ()
    return [
        {
            "apiVersion": "v1",
            "kind": "Secret" if name in secrets else "ConfigMap",
            "metadata": {"name": name, **metadata},
            "immutable": True,
            **_data_fields(contents, is_secret=name in secrets),
        }
        for name, contents in files.items()
    ]


def resource_of(rendered: Manifest) -> Resource:
    return SECRETS if rendered["kind"] == "Secret" else CONFIG_MAPS


def prepare_create(api: Api, job: Manifest, files: Files) -> None:
    """Delete the files of a deleted job of the same name, and dry-run the creation of the new ones."""
    namespace, job_name = identity(job)

    def clear_for(rendered: Manifest) -> None:
        resource, name = resource_of(rendered), rendered["metadata"]["name"]
        path = resource.path(namespace, name)
        if existing := get_optional(api, path, accept=METADATA_ONLY):
            # Files are made after their job, so with no job now, these are a deleted one's.
            if not is_missing(api, job_resource(job).path(namespace, job_name)):
                raise JobExists(job_name)
            owners = existing["metadata"].get("ownerReferences", ())
            if not any((owner["kind"], owner["name"]) == (job["kind"], job_name) for owner in owners):
                raise ClusterError(f"{rendered['kind']} {name} is in the way; choose another job name")
            delete_if_there(api, path, uid=existing["metadata"]["uid"])
        api.request("POST", resource.path(namespace), params={"dryRun": "All"}, body=rendered)

    _for_each(clear_for, render_for_dry_run(job, files), files)


def render_for_dry_run(job: Manifest, files: Files) -> list[Manifest]:
    """Render the files without large contents, which do not affect permissions or quotas."""
    return render(job, {name: {} if _size(each) > _LARGE_BYTES else each for name, each in files.items()})


def create(api: Api, job: Manifest, files: Files) -> None:
    """Create the files, large ones in parallel, as a kubelet backs off while one is missing."""
    namespace = job["metadata"]["namespace"]

    def send(rendered: Manifest) -> None:
        api.request("POST", resource_of(rendered).path(namespace), body=rendered)

    _for_each(send, render(job, files), files)


def _for_each(send: Callable[[Manifest], object], objects: list[Manifest], files: Files) -> None:
    if len(files) < 2 or sum(map(_size, files.values())) <= _LARGE_BYTES:
        for each in objects:
            send(each)
        return
    from concurrent.futures import ThreadPoolExecutor, as_completed

    pool = ThreadPoolExecutor(_UPLOADS_AT_ONCE)
    try:
        for sent in as_completed([pool.submit(send, each) for each in objects]):
            sent.result()
    finally:
        # Undoing need not wait: an upload that arrives later names a deleted owner, and is collected.
        pool.shutdown(wait=False, cancel_futures=True)


def _size(contents: dict[str, bytes]) -> int:
    return sum(map(len, contents.values()))


def _mounted_secrets(job: Manifest) -> Iterator[str]:
    for role in job["spec"]["pytorchReplicaSpecs"].values():
        for volume in role["template"]["spec"].get("volumes", ()):
            yield volume.get("secret", {}).get("secretName", "")
            for source in volume.get("projected", {}).get("sources", ()):
                yield source.get("secret", {}).get("name", "")


def _data_fields(files: dict[str, bytes], *, is_secret: bool) -> Manifest:
    """Return an object's data. A ConfigMap has `data` for text, which kubectl shows, and `binaryData`."""
    if is_secret:
        return {"data": {key: b64encode(content).decode() for key, content in files.items()}}
    fields: Manifest = {}
    for key, content in files.items():
        try:
            text = content.decode()
        except UnicodeDecodeError:
            fields.setdefault("binaryData", {})[key] = b64encode(content).decode()
        else:
            fields.setdefault("data", {})[key] = text
    return fields
