"""Both kinds of PyTorchJob as one. A kind that the cluster lacks, or the user may not see, is empty."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import takewhile
from typing import TypeVar

from torchrelay.client.kubernetes.access import peek
from torchrelay.dialects.registry import DIALECTS
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.model.meta import Manifest

T = TypeVar("T")
Notice = tuple[str, Manifest]

KINDS = {api_version: Resource(api_version, names.PLURAL) for api_version, names in DIALECTS.items()}


def kind_of(manifest: Manifest) -> Resource:
    return KINDS[manifest["apiVersion"]]


class Kinds:
    def __init__(self, api: Api, api_versions: Iterable[str]) -> None:
        self._api = api
        self._kinds = [KINDS[each] for each in api_versions]
        self._last_found: dict[tuple[str, str], Resource] = {}

    def ask(self, namespace: str, name: str, request: Callable[[str], T]) -> T:
        """Make a request of a job's path, in whichever kind holds the name."""
        refusals: dict[Resource, ApiError] = {}
        for kind in self._likeliest_first(namespace, name):
            try:
                answer = request(kind.path(namespace, name))
            except ApiError as error:
                refusals[kind] = _as_refusal(error)
            else:
                self._last_found[namespace, name] = kind
                return answer
        raise self._most_telling(refusals)

    def peek(self, namespace: str, name: str) -> Manifest | None:
        found = (peek(self._api, kind.path(namespace, name)) for kind in self._kinds)
        return next(filter(None, found), None)

    def holding(self, namespace: str, name: str) -> Resource | None:
        """The kind in which the name was last found."""
        return self._last_found.get((namespace, name))

    def items(self, namespace: str | None, params: dict[str, str] | None = None) -> list[Manifest]:
        """In turn: a second connection's handshake would cost several times what the request does."""
        found: list[Manifest] = []
        refusals: dict[Resource, ApiError] = {}
        for kind in self._kinds:
            try:
                found += self._api.items(kind.path(namespace), params=params)
            except ApiError as error:
                refusals[kind] = _as_refusal(error)
        if len(refusals) == len(self._kinds):
            raise self._most_telling(refusals)
        return found

    def watch(
        self, namespace: str, name: str | None, params: dict[str, str], timeout: float | None
    ) -> Generator[Notice, None, None]:
        """As `Api.watch`. Once a kind is seen to hold `name`, it alone is watched."""
        refusals: dict[Resource, ApiError] = {}
        watches: list[Iterator[Notice]] = []
        ended = threading.Event()
        with ExitStack() as cleanup:
            cleanup.callback(ended.set)
            for kind in self._likeliest_first(namespace, name or ""):
                watch = self._api.watch(kind.path(namespace), params=params, timeout=timeout, until=ended)
                try:
                    listed = list(takewhile(lambda notice: notice[0] != "SYNCED", watch))
                except ApiError as error:
                    refusals[kind] = _as_refusal(error)
                    continue
                yield from listed
                if name and listed:
                    watches = [cleanup.enter_context(closing(watch))]
                    break
                watches.append(watch)
            if not watches:
                raise self._most_telling(refusals)
            yield "SYNCED", {}
            if len(watches) == 1:
                yield from watches[0]
            else:
                from torchrelay.client.streams import interleave

                yield from interleave(watches)

    def _likeliest_first(self, namespace: str, name: str) -> list[Resource]:
        return sorted(self._kinds, key=lambda kind: kind != self.holding(namespace, name))

    def _most_telling(self, refusals: dict[Resource, ApiError]) -> ApiError:
        """That the job is missing from a kind which the user can see, or else the first kind's refusal."""
        errors = [refusals[kind] for kind in self._kinds]
        return next((each for each in errors if each.status == 404 and "kind" in each.details), errors[0])


def _as_refusal(error: ApiError) -> ApiError:
    if error.status not in (403, 404):
        raise error
    return error
