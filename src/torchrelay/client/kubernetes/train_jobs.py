"""Read TrainJobs as the dialect takes them: with their runtime, and their PyTorchJob's status."""

from collections.abc import Iterable, Iterator

from torchrelay.client.kubernetes.errors import get_optional
from torchrelay.dialects import trainer
from torchrelay.dialects.trainer import backing
from torchrelay.dialects.trainer.runtimes import runtime_ref, with_runtime
from torchrelay.kube import Api, Resource
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.resources import JOBS
from torchrelay.model.meta import Manifest
from torchrelay.model.validation import is_dns_name

RESOURCE = Resource(trainer.API_VERSION, trainer.PLURAL)


def is_train_job(manifest: Manifest) -> bool:
    return manifest.get("kind") == trainer.KIND


def runtime_path(job: Manifest, namespace: str) -> str | None:
    """Return the URL path of a job's runtime, or None if no runtime could have that kind and name."""
    reference = runtime_ref(job.get("spec", {}))
    if reference.kind not in trainer.RUNTIME_KINDS or not is_dns_name(reference.name):
        return None
    return Resource(trainer.API_VERSION, reference.plural).path(reference.scope(namespace), reference.name)


class TrainJobReader:
    """Joins TrainJobs with the PyTorchJobs that it has been shown, for the length of one call."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._jobs: dict[str, Manifest] = {}
        self._backings: dict[str, Manifest] = {}
        """By their TrainJob's UID."""
        self._runtimes: dict[str, Manifest | None] = {}

    def one(self, job: Manifest, known_backing: Manifest | None = None) -> Manifest:
        metadata = job["metadata"]
        found = known_backing or get_optional(self._api, JOBS.path(metadata["namespace"], metadata["name"]))
        if found:
            self._backings[backing.owner_uid(found)] = found
        return self._join(job)

    def many(self, listed: list[Manifest], namespace: str | None, *, is_whole: bool) -> list[Manifest]:
        """Return the jobs among `listed`. Unless it `is_whole`, a selector has left their PyTorchJobs out."""
        others: list[Manifest] = []
        if not is_whole and any(map(is_train_job, listed)):
            with suppress_status(403, 404):
                others = self._api.items(JOBS.path(namespace), params={"labelSelector": backing.LABEL})
        self._backings |= {backing.owner_uid(each): each for each in (*listed, *others)}
        jobs = (each for each in listed if not backing.owner_uid(each))
        return [self._join(each) if is_train_job(each) else each for each in jobs]

    def events(self, events: Iterable[tuple[str, Manifest]]) -> Iterator[tuple[str, Manifest]]:
        """Yield a watch's events. A change of a backing PyTorchJob becomes one of its TrainJob."""
        for change, manifest in events:
            if is_train_job(manifest):
                uid = manifest["metadata"]["uid"]
                self._jobs[uid] = manifest
                yield change, self._join(manifest)
                if change == "DELETED":
                    del self._jobs[uid]
                    self._backings.pop(uid, None)
            elif not (manifest and (uid := backing.owner_uid(manifest))):
                yield change, manifest
            elif change != "DELETED":
                self._backings[uid] = manifest
                if uid in self._jobs:
                    yield "MODIFIED", self._join(self._jobs[uid])

    def _join(self, job: Manifest) -> Manifest:
        """Return the joined job. Until the operator has taken its snapshot, it has the live runtime."""
        found = self._backings.get(job["metadata"]["uid"])
        joined = backing.joined(job, found)
        if found or not (path := runtime_path(job, job["metadata"]["namespace"])):
            return joined
        if path not in self._runtimes:
            self._runtimes[path] = (get_optional(self._api, path) or {}).get("spec")
        return with_runtime(joined, self._runtimes[path])
