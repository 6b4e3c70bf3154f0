"""Adapt torchrelay's client to the SDK: build it from the SDK's arguments, and translate its errors."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import kubernetes

from kubeflow.pytorchjob import utils
from torchrelay import Client, InvalidJob, JobExists, NotFound, TorchrelayError
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.dialects.kubeflow import API_VERSION
from torchrelay.kube import ApiError, Config, static_config
from torchrelay.kube.config.loader import in_cluster_config

_UNSET_HOST = "http://localhost"
_AS_THE_SERVER_WOULD = (
    (NotFound, HTTPStatus.NOT_FOUND, "NotFound"),
    (JobExists, HTTPStatus.CONFLICT, "AlreadyExists"),
    (InvalidJob, HTTPStatus.UNPROCESSABLE_ENTITY, "Invalid"),
)


@dataclass(frozen=True)
class ClientFactory:
    """Builds torchrelay's client and the official Kubernetes client from the same arguments."""

    config_file: str | None
    context: str | None
    client_configuration: Any
    persist_config: bool

    def client(self) -> Client:
        with translated_errors():
            kubeconfig = self.config_file or self._adapted_configuration() or self._in_cluster()
        return Client(
            kubeconfig=kubeconfig,
            context=self.context,
            isolate_users=False,
            notify=logging.warning,
            api_versions=[API_VERSION],
        )

    def api_client(self) -> Any:
        if not self.config_file and self._adapted_configuration():
            return kubernetes.client.ApiClient(self.client_configuration)
        settings = self.client_configuration or kubernetes.client.Configuration()
        if not self.config_file and self._in_cluster():
            kubernetes.config.load_incluster_config(settings)
        else:
            # The official loader reads KUBECONFIG once, when it is imported.
            files = self.config_file or os.environ.get("KUBECONFIG")
            kubernetes.config.load_kube_config(files, self.context, settings, self.persist_config)
        return kubernetes.client.ApiClient(settings)

    def _in_cluster(self) -> Config | None:
        return in_cluster_config() if utils.is_running_in_k8s() and not self.context else None

    def _adapted_configuration(self) -> Config | None:
        """Convert `client_configuration` if it names a server. A blank one is filled from the kubeconfig."""
        settings = self.client_configuration
        if settings is None or settings.host in (None, "", _UNSET_HOST):
            return None

        def authorization() -> str | None:
            # The key's name differs between versions of the official client.
            values = map(settings.get_api_key_with_prefix, ("authorization", "BearerToken"))
            return next((str(value) for value in values if value), None)

        return static_config(
            settings.host,
            ca_file=settings.ssl_ca_cert,
            verify=settings.verify_ssl,
            cert_file=settings.cert_file,
            key_file=settings.key_file,
            proxy=settings.proxy,
            tls_server_name=getattr(settings, "tls_server_name", None),
            authorization=authorization,
        )


@contextmanager
def as_runtime_errors() -> Iterator[None]:
    """Raise torchrelay's errors as the SDK's users expect: a RuntimeError with an ApiException's text."""
    try:
        yield
    except TorchrelayError as error:
        raise RuntimeError(f"{error}{_api_exception_text(error)}") from error


def _api_exception_text(error: TorchrelayError) -> str:
    """Return an ApiException's text, also for a local error. Programs search it for `(404)` and the like."""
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
