"""Translate the Kubernetes API's errors, and make the requests for which some errors are expected."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchrelay.client.backend import ClusterError
from torchrelay.dialects.registry import DIALECTS
from torchrelay.kube import Api, ApiError, KubeError
from torchrelay.kube.request import ANY_JSON
from torchrelay.kube.resources import delete_options
from torchrelay.model.errors import JobExists, JobNotFound

_JOB_PLURALS = {dialect.PLURAL for dialect in DIALECTS.values()}


@contextmanager
def translated_errors(namespace: str = "", job_name: str = "") -> Iterator[None]:
    """Turn the API's errors into the client's, by status code and never by text."""
    try:
        yield
    except ApiError as error:
        kind = error.details.get("kind")
        if error.status == 404 and kind is None:
            raise ClusterError(
                "the cluster does not know PyTorchJobs; run 'torchrelay install --crds-only'"
            ) from error
        if error.status == 404 and kind == "namespaces":
            raise ClusterError(f"{error.message}; create it with kubectl, or choose another") from error
        if job_name and kind in _JOB_PLURALS and error.status == 404:
            raise JobNotFound(namespace, job_name) from error
        if job_name and kind in _JOB_PLURALS and error.reason == "AlreadyExists":
            raise JobExists(job_name) from error
        raise ClusterError(str(error)) from error
    except KubeError as error:
        raise ClusterError(str(error)) from error


def get_optional(api: Api, path: str, *, accept: str = ANY_JSON, **params: str) -> Any:
    """Return the object at `path`, or None if it is missing or forbidden."""
    try:
        return api.request("GET", path, params=params, accept=accept)
    except ApiError as error:
        if error.status in (403, 404):
            return None
        raise


def is_missing(api: Api, path: str, *, accept: str = ANY_JSON) -> bool:
    """Return whether the object is known not to exist. False if reading it is forbidden."""
    try:
        api.request("GET", path, accept=accept)
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return error.status == 404
    return False


def delete_if_there(api: Api, path: str, *, uid: str | None = None) -> None:
    """Delete an object unless it is gone. With `uid`, a newer object of that name stays."""
    try:
        api.request("DELETE", path, body=delete_options(uid))
    except ApiError as error:
        if error.status not in (404, 409):
            raise
