"""Treat Kubeflow's and KubeDL's PyTorchJobs as one resource. One that is missing or forbidden is empty."""

import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import takewhile
from typing import Any

from torchrelay.client.kubernetes.errors import get_optional
from torchrelay.client.streams import interleave
from torchrelay.dialects.registry import DIALECTS
from torchrelay.kube import Api, ApiError, Resource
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
            return dict(self._api.request(method, only.path(namespace, name), **options))
        errors_by_kind: dict[Resource, ApiError] = {}
        for kind in self._in_lookup_order(namespace, name):
            try:
                answer: Manifest = self._api.request(method, kind.path(namespace, name), **options)
            except ApiError as error:
                errors_by_kind[kind] = _require_403_or_404(error)
            else:
                self._last_found[namespace, name] = kind
                return answer
        raise self._best_error(errors_by_kind)

    def get_optional(self, namespace: str, name: str) -> Manifest | None:
        found = (get_optional(self._api, kind.path(namespace, name)) for kind in self._resources)
        return next(filter(None, found), None)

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
        for kind in self._resources:
            try:
                found += self._api.items(kind.path(namespace), params=params)
            except ApiError as error:
                errors_by_kind[kind] = _require_403_or_404(error)
        if len(errors_by_kind) == len(self._resources):
            raise self._best_error(errors_by_kind)
        return found

    def watch(
        self, namespace: str | None, name: str | None, timeout: float | None
    ) -> Generator[WatchEvent, None, None]:
        """Watch all the resources, as `Api.watch` does one.

        Once `name` is found, only its resource is watched.
        """
        params = {"fieldSelector": f"metadata.name={name}"} if name else {}
        errors_by_kind: dict[Resource, ApiError] = {}
        watches: list[Iterator[WatchEvent]] = []
        ended = threading.Event()
        with ExitStack() as cleanup:
            cleanup.callback(ended.set)
            for kind in self._in_lookup_order(namespace or "", name or ""):
                watch = self._api.watch(kind.path(namespace), params=params, timeout=timeout, until=ended)
                try:
                    listed = list(takewhile(lambda notice: notice[0] != "SYNCED", watch))
                except ApiError as error:
                    errors_by_kind[kind] = _require_403_or_404(error)
                    continue
                yield from listed
                if name and listed:
                    watches = [cleanup.enter_context(closing(watch))]
                    break
                watches.append(watch)
            if not watches:
                raise self._best_error(errors_by_kind)
            yield "SYNCED", {}
            if len(watches) == 1:
                yield from watches[0]
            else:
                yield from interleave(watches)

    def _in_lookup_order(self, namespace: str, name: str) -> list[Resource]:
        return sorted(self._resources, key=lambda kind: kind != self.last_resource(namespace, name))

    def _best_error(self, errors_by_kind: dict[Resource, ApiError]) -> ApiError:
        """Return the 404 of a resource that the user may read, or else the first resource's error."""
        errors = [errors_by_kind[kind] for kind in self._resources]
        return next((each for each in errors if each.status == 404 and "kind" in each.details), errors[0])


def _require_403_or_404(error: ApiError) -> ApiError:
    if error.status not in (403, 404):
        raise error
    return error
