"""The URL paths of API resources."""

from urllib.parse import quote

import msgspec

from torchrelay.kube.errors import KubeError


class Resource(msgspec.Struct, frozen=True):
    api_version: str
    plural: str

    def path(
        self, namespace: str | None = None, name: str | None = None, subresource: str | None = None
    ) -> str:
        """Only None leaves a part out: an empty name or namespace never widens the request."""
        segments = ["", "apis" if "/" in self.api_version else "api", self.api_version]
        if namespace is not None:
            segments += ["namespaces", _segment("namespace", namespace)]
        segments.append(self.plural)
        if name is not None:
            segments.append(_segment("name", name))
        if subresource is not None:
            if name is None:
                raise KubeError(f"the subresource {subresource!r} of {self.plural} needs an object's name")
            segments.append(_segment("subresource", subresource))
        return "/".join(segments)


def _segment(role: str, text: str) -> str:
    # Quoting cannot tame a slash, because the API server decodes the path before it routes.
    if text in ("", ".", "..") or "/" in text:
        raise KubeError(f"{text!r} is not a valid {role}: it may not be empty, '.' or '..', or contain '/'")
    return quote(text, safe="", errors="replace")
