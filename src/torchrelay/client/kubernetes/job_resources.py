"""Treat the jobs of all dialects as one resource. One that is missing or forbidden is empty."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import takewhile
from typing import Any

from torchrelay.client.kubernetes import train_jobs
from torchrelay.client.kubernetes.train_jobs import TrainJobReader, is_train_job
from torchrelay.client.streams import interleave
from torchrelay.dialects.registry import DIALECTS
from torchrelay.dialects.trainer import backing
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.kube.resources import JOBS
from torchrelay.model.meta import Manifest

WatchEvent = tuple[str, Manifest]

JOB_RESOURCES = {api_version: Resource(api_version, names.PLURAL) for api_version, names in DIALECTS.items()}


def job_resource(manifest: Manifest) -> Resource:
    return JOB_RESOURCES[manifest["apiVersion"]]


class JobResources:
    def __init__(self, api: Api, api_versions: Iterable[str]) -> None:
        self._api = api
        self._resources = [JOB_RESOURCES[each] for each in api_versions]
        self._last_found: dict[tuple[str, str], Resource] = {}

    def request(
        self, method: str, namespace: str, name: str, only: Resource | None = None, **options: Any
    ) -> Manifest:
        """Send a request for the job to `only` that resource, or else to each in turn until one has it."""
        if only:
            return self.joined(self._api.request(method, only.path(namespace, name), **options))
        errors_by_kind: dict[Resource, ApiError] = {}
        state = None
        for kind in _usable(self._in_lookup_order(namespace, name), errors_by_kind):
            try:
                answer: Manifest = self._api.request(method, kind.path(namespace, name), **options)
            except ApiError as error:
                errors_by_kind[kind] = _require_403_or_404(error)
                continue
            if backing.owner_uid(answer):
                state, errors_by_kind[kind] = answer, _OnlyBacking(kind, name)
            else:
                self._last_found[namespace, name] = kind
                return self.joined(answer, state)
        raise self._best_error(errors_by_kind)

    def get_optional(self, namespace: str, name: str) -> Manifest | None:
        """Return the job, or None if none can be read. Raise a 404 if only a TrainJob's state can."""
        try:
            return self.request("GET", namespace, name)
        except ApiError as error:
            if isinstance(_require_403_or_404(error), _OnlyBacking):
                raise
        return None

    def joined(self, manifest: Manifest, state: Manifest | None = None) -> Manifest:
        """Return an object from the server, and a TrainJob as `TrainJobReader` joins it."""
        return TrainJobReader(self._api).one(manifest, state) if is_train_job(manifest) else manifest

    def last_resource(self, namespace: str, name: str) -> Resource | None:
        """Return the resource in which the name was last found."""
        return self._last_found.get((namespace, name))

    def items(self, namespace: str | None, selector: str) -> list[Manifest]:
        """List the resources one after the other.

        A second connection's handshake would cost more than it saves.
        """
        params = {"labelSelector": selector} if selector else None
        found: list[Manifest] = []
        errors_by_kind: dict[Resource, ApiError] = {}
        for kind in _usable(self._resources, errors_by_kind):
            try:
                found += self._api.items(kind.path(namespace), params=params)
            except ApiError as error:
                errors_by_kind[kind] = _require_403_or_404(error)
        if len(errors_by_kind) == len(self._resources):
            raise self._best_error(errors_by_kind)
        return TrainJobReader(self._api).many(found, namespace, is_whole=not selector)

    def watch(
        self, namespace: str | None, name: str | None, timeout: float | None
    ) -> Generator[WatchEvent, None, None]:
        """Watch all the resources, as `Api.watch` does one.

        Once `name` is found, only its resource is watched, unless it is a TrainJob.
        """
        params = {"fieldSelector": f"metadata.name={name}"} if name else {}
        errors_by_kind: dict[Resource, ApiError] = {}
        watches: list[Iterator[WatchEvent]] = []
        ended, reader = threading.Event(), TrainJobReader(self._api)
        kinds = self._in_lookup_order(namespace or "", name or "")
        kinds.sort(key=lambda kind: kind == train_jobs.RESOURCE)  # After the PyTorchJobs with their status.
        with ExitStack() as cleanup:
            cleanup.callback(ended.set)
            for kind in _usable(kinds, errors_by_kind):
                watch = self._api.watch(kind.path(namespace), params=params, timeout=timeout, until=ended)
                try:
                    listed = list(takewhile(lambda notice: notice[0] != "SYNCED", watch))
                except ApiError as error:
                    errors_by_kind[kind] = _require_403_or_404(error)
                    continue
                yield from reader.events(listed)
                if name and any(not (is_train_job(each) or backing.owner_uid(each)) for _, each in listed):
                    watches = [cleanup.enter_context(closing(watch))]
                    break
                watches.append(watch)
            if not watches:
                raise self._best_error(errors_by_kind)
            yield "SYNCED", {}
            yield from reader.events(watches[0] if len(watches) == 1 else interleave(watches))

    def _in_lookup_order(self, namespace: str, name: str) -> list[Resource]:
        return sorted(self._resources, key=lambda kind: kind != self.last_resource(namespace, name))

    def _best_error(self, errors_by_kind: dict[Resource, ApiError]) -> ApiError:
        """Return the 404 of a resource that the user may read, or else the first resource's error."""
        errors = [errors_by_kind[kind] for kind in self._resources]
        return next((each for each in errors if each.status == 404 and "kind" in each.details), errors[0])


class _OnlyBacking(ApiError):
    """The PyTorchJob of that name is no job, as it only holds a TrainJob's state."""

    def __init__(self, kind: Resource, name: str) -> None:
        super().__init__(404, "NotFound", f'{kind.plural} "{name}" not found', {"kind": kind.plural})


def _usable(kinds: Iterable[Resource], errors_by_kind: dict[Resource, ApiError]) -> Iterator[Resource]:
    """Yield the kinds to try. TrainJobs cannot run without the PyTorchJobs' CRD, and share its error."""
    for kind in kinds:
        error = errors_by_kind.get(JOBS)
        if kind == train_jobs.RESOURCE and error and error.status == 404 and "kind" not in error.details:
            errors_by_kind[kind] = error
        else:
            yield kind


def _require_403_or_404(error: ApiError) -> ApiError:
    if error.status not in (403, 404):
        raise error
    return error
