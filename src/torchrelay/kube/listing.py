"""The state of one paged list. No I/O."""

import msgspec

from torchrelay.kube.protocol import Params, decode_answer

PAGE_SIZE = 500


class _ListMetadata(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    next_page: str | None = msgspec.field(default=None, name="continue")


class _Page(msgspec.Struct):
    items: list[msgspec.Raw] | None
    metadata: _ListMetadata = msgspec.field(default_factory=_ListMetadata)


class Pager:
    """Request `params` and hand the answer to `read`, until `done`."""

    def __init__(self, server: str, params: Params | None) -> None:
        self.params = {"limit": str(PAGE_SIZE), **(params or {})}
        self.done = False
        self.resource_version = ""
        self._server = server

    def read(self, body: bytes) -> list[bytes]:
        """The page's objects, still as JSON. They are copies, so keeping one does not keep the page."""
        page = decode_answer(body, _Page, self._server)
        self.resource_version = page.metadata.resource_version
        self.done = not page.metadata.next_page
        # The token fixes the version, and the server refuses to be given both.
        self.params = {
            key: value for key, value in self.params.items() if not key.startswith("resourceVersion")
        }
        self.params["continue"] = page.metadata.next_page or ""
        return [bytes(item) for item in page.items or ()]
