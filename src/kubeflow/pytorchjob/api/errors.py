"""torchrelay's errors as this SDK's users expect them: a RuntimeError with an ApiException's text."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from torchrelay import InvalidJob, JobExists, NotFound, TorchrelayError
from torchrelay.kube import ApiError

_AS_THE_SERVER_WOULD = (
    (NotFound, HTTPStatus.NOT_FOUND, "NotFound"),
    (JobExists, HTTPStatus.CONFLICT, "AlreadyExists"),
    (InvalidJob, HTTPStatus.UNPROCESSABLE_ENTITY, "Invalid"),
)


@contextmanager
def as_runtime_errors() -> Iterator[None]:
    try:
        yield
    except TorchrelayError as error:
        raise RuntimeError(f"{error}{_api_exception_text(error)}") from error


def _api_exception_text(error: TorchrelayError) -> str:
    """Programs look in it for `(404)`, `Conflict` or `AlreadyExists`, so a local error gets one too."""
    if isinstance(error.__cause__, ApiError):
        return _format(error.__cause__.status, error.__cause__.body)
    for kind, code, reason in _AS_THE_SERVER_WOULD:
        if isinstance(error, kind):
            status = {
                "kind": "Status",
                "status": "Failure",
                "message": str(error),
                "reason": reason,
                "code": code,
            }
            return _format(code.value, json.dumps(status, separators=(",", ":")))
    return ""


def _format(code: int, body: str) -> str:
    phrase = next((each.phrase for each in HTTPStatus if each == code), "")
    return f"\n({code})\nReason: {phrase}\nHTTP response body: {body}"
