"""From the SDK's constructor arguments to a place, and to the official client for that place."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import kubernetes

from kubeflow.pytorchjob import utils
from torchrelay import Client
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.dialects.kubeflow import API_VERSION
from torchrelay.kube import Config, static_config
from torchrelay.kube.config.discovery import in_cluster_config

_UNSET_HOST = "http://localhost"


@dataclass(frozen=True)
class Connection:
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
        """A configuration that names a server is used as it is. A blank one waits to be filled."""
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
