"""List and watch logic that both clients share: paging, event parsing and the object cache. No I/O."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import msgspec

from torchrelay.kube.errors import ApiError, KubeError
from torchrelay.kube.request import UNDECODABLE, Params, api_error, decode_response

T = TypeVar("T")
ObjectKey = tuple[str, str]
Entries = dict[ObjectKey, tuple[str, T]]
Change = tuple[T | None, T | None]

# The server ends every watch after WATCH_SECONDS, so a longer silence means a dead connection.
WATCH_SECONDS = 60
SILENCE_SECONDS = 75.0

PAGE_SIZE = 500


class WatchEvent(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _ObjectMeta(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Identified(msgspec.Struct):
    metadata: _ObjectMeta


_decode_metadata = msgspec.json.Decoder(_Identified).decode


class EventReader:
    """Splits a watch stream into events, wherever its chunks end."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._unfinished: list[bytes] = []

    def feed(self, chunk: bytes) -> Iterable[WatchEvent]:
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            line, self._unfinished = b"".join([*self._unfinished, ending]), []
            if line.strip():
                event = decode_response(line, WatchEvent, self._server)
                if event.type == "ERROR":
                    raise api_error(bytes(event.object))
                yield event
        self._unfinished.append(rest)


def needs_new_list(error: KubeError) -> bool:
    """Return whether the server rejected our resourceVersion as too old or, after a restore, too new."""
    return isinstance(error, ApiError) and (error.status == 410 or "ResourceVersionTooLarge" in error.body)


class ObjectCache(Generic[T]):
    """A local copy of a collection, updated from lists and watch events.

    An object that `decode` rejects goes to `on_rejected`, and keeps its last good version.
    """

    def __init__(self, decode: Callable[[bytes], T], on_rejected: Callable[[str, Exception], None]) -> None:
        self._decode = decode
        self._on_rejected = on_rejected
        self._entries: Entries[T] = {}
        self._resource_version = ""

    def get(self, key: ObjectKey) -> T | None:
        entry = self._entries.get(key)
        return entry[1] if entry else None

    def values(self) -> list[T]:
        return [entry[1] for entry in self._entries.values()]

    def watch_params(self, params: Params | None) -> dict[str, str]:
        """Return the query that resumes the watch from the last version seen."""
        return {
            **(params or {}),
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._resource_version,
            "timeoutSeconds": str(WATCH_SECONDS),
        }

    def stage(self, objects: Iterable[bytes]) -> Entries[T]:
        """Decode part of a list for `replace`, changing nothing yet."""
        staged: Entries[T] = {}
        for raw in objects:
            if metadata := self._metadata(raw):
                key = metadata.namespace, metadata.name
                if entry := self._entry(key, metadata.resource_version, raw):
                    staged[key] = entry
        return staged

    def replace(self, listed: Entries[T], resource_version: str) -> list[Change[T]]:
        """Swap in a whole list, and return the changes. Whatever is missing from it was deleted."""
        before, self._entries, self._resource_version = self._entries, listed, resource_version
        changes: list[Change[T]] = [(entry[1], None) for key, entry in before.items() if key not in listed]
        for key, entry in listed.items():
            if (old := before.get(key)) is not entry:
                changes.append((old[1] if old else None, entry[1]))
        return changes

    def apply(self, event: WatchEvent) -> Change[T] | None:
        """Apply a watch event, and return the change that it made, if any."""
        raw = bytes(event.object)
        if (metadata := self._metadata(raw)) is None:
            return None
        self._resource_version = metadata.resource_version or self._resource_version
        key = metadata.namespace, metadata.name
        old = self._entries.get(key)
        if event.type == "DELETED" and old:
            return self._entries.pop(key)[1], None
        if event.type in ("ADDED", "MODIFIED"):
            new = self._entry(key, metadata.resource_version, raw)
            if new and new is not old:
                self._entries[key] = new
                return old[1] if old else None, new[1]
        return None

    def _metadata(self, raw: bytes) -> _ObjectMeta | None:
        try:
            return _decode_metadata(raw).metadata
        except UNDECODABLE as error:
            self._on_rejected("(no metadata)", error)
            return None

    def _entry(self, key: ObjectKey, resource_version: str, raw: bytes) -> tuple[str, T] | None:
        """Decode an object. Return the cached entry itself if its version is the same or decoding fails."""
        held = self._entries.get(key)
        if held and resource_version and held[0] == resource_version:
            return held
        try:
            return resource_version, self._decode(raw)
        except Exception as error:
            self._on_rejected("/".join(filter(None, key)), error)
            return held


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str | None = msgspec.field(default=None, name="continue")


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None
    metadata: _ListMetadata = msgspec.field(default_factory=_ListMetadata)


class Pager:
    """Tracks a paged list. Request `params` and give the response to `read`, until `done`."""

    def __init__(self, server: str, params: Params | None) -> None:
        self.params = {"limit": str(PAGE_SIZE), **(params or {})}
        self.done = False
        self.resource_version = ""
        self._server = server

    def read(self, body: bytes) -> list[bytes]:
        """Return the page's objects as JSON. They are copies, so keeping one does not keep the page."""
        page = decode_response(body, _Page, self._server)
        self.resource_version = page.metadata.resource_version
        self.done = not page.metadata.next_page
        self.params["continue"] = page.metadata.next_page or ""
        return [bytes(item) for item in page.items or ()]
