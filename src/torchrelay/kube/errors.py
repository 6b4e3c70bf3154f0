"""Errors, sorted by what the caller can do. Each prints as one line that holds no credential."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ADVICE = {
    401: "log in to the cluster again, or renew the credentials in the kubeconfig",
    403: "if you need this, ask the cluster's administrator",
    407: "check the proxy's user name and password",
    429: "try again later",
}


def one_line(text: str) -> str:
    """Return `text` as one line of printable characters."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


class KubeError(Exception):
    """The base of every error that this package raises."""

    def __str__(self) -> str:
        return one_line(super().__str__())


class ConfigError(KubeError):
    """The kubeconfig is invalid, or its credentials cannot be obtained."""


class Unreachable(KubeError):
    """No complete response came from the API server. A write may still have been applied."""


class ApiError(KubeError):
    """The server refused a request. `reason`, `message` and `details` are those of its Status."""

    def __init__(
        self,
        status: int,
        reason: str = "",
        message: str = "",
        details: dict[str, Any] | None = None,
        body: str = "",
        retry_after: float | None = None,
    ) -> None:
        advice = "try again, then check the cluster's health" if status >= 500 else _ADVICE.get(status)
        text = f"{message or reason or 'the request was refused'} (HTTP {status})"
        super().__init__(f"{text}; {advice}" if advice else text)
        self.status = status
        self.reason = reason
        self.message = message
        self.details = details or {}
        self.body = body
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.reason, self.message, self.details, self.body, self.retry_after)


@contextmanager
def suppress_status(*statuses: int) -> Iterator[None]:
    """Suppress an ApiError with one of these HTTP statuses, as `contextlib.suppress` does by type."""
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise
