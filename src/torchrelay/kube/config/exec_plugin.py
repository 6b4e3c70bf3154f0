"""Run a kubeconfig's exec credential plug-in, by the ExecCredential protocol."""

import math
import os
import subprocess
from datetime import datetime

import msgspec

from torchrelay.kube.config.credentials import Credential, KeyPair, bearer
from torchrelay.kube.config.kubeconfig import Section
from torchrelay.kube.config.tls import ServerTrust
from torchrelay.kube.errors import ConfigError

API_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
UNATTENDED_TIMEOUT_SECONDS = 120.0


class _ExecCredentialStatus(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct, rename="camel"):
    api_version: str
    status: _ExecCredentialStatus


class ExecPlugin:
    def __init__(self, settings: Section, cluster: Section, trust: ServerTrust) -> None:
        self._api_version = settings.text("apiVersion")
        if self._api_version not in API_VERSIONS:
            raise settings.error("apiVersion", f"must be {' or '.join(API_VERSIONS)}; get a newer kubeconfig")
        self._mode = settings.text("interactiveMode") or "IfAvailable"
        if self._mode not in ("Never", "IfAvailable", "Always"):
            raise settings.error("interactiveMode", "must be Never, IfAvailable or Always")
        command = settings.required_text("command")
        # A bare name is looked up on PATH; any other is relative to the kubeconfig.
        program = str(settings.path("command")) if "/" in command or os.sep in command else command
        self._arguments = [program, *settings.texts("args")]
        self._environment = {
            variable.required_text("name"): variable.text("value") for variable in settings.sections("env")
        }
        self._cluster = _cluster_info(cluster, trust) if settings.flag("provideClusterInfo") else None
        self._install_hint = settings.text("installHint")
        self._source = f"{settings.source()}: the credential plug-in {command!r}"

    def run(self) -> Credential:
        interactive = self._mode != "Never" and os.isatty(0)
        if self._mode == "Always" and not interactive:
            raise self._error("needs a terminal (interactiveMode is Always); run this from one")
        try:
            # Standard error stays the user's, because plug-ins print their log-in prompts there.
            finished = subprocess.run(
                self._arguments,
                env={**os.environ, **self._environment, "KUBERNETES_EXEC_INFO": self._exec_info(interactive)},
                stdin=None if interactive else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                timeout=None if interactive else UNATTENDED_TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise self._error(f"was not found; {self._install_hint or 'install it, or check PATH'}") from None
        except subprocess.TimeoutExpired:
            raise self._error(f"gave no answer in {UNATTENDED_TIMEOUT_SECONDS:g} s; log in again") from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "invalid args or env"
            raise self._error(f"cannot be run ({cause}); check the command") from None
        if finished.returncode:
            raise self._error(f"exited with code {finished.returncode}; see its output, or log in again")
        return self._parse_output(finished.stdout)

    def _exec_info(self, interactive: bool) -> str:
        spec = {"interactive": interactive, **({"cluster": self._cluster} if self._cluster else {})}
        info = {"apiVersion": self._api_version, "kind": "ExecCredential", "spec": spec}
        return msgspec.json.encode(info, enc_hook=_typed_scalar).decode()

    def _parse_output(self, output: bytes) -> Credential:
        try:
            response = msgspec.json.decode(output.decode("utf-8-sig"), type=_ExecCredential)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise self._error("did not print a valid ExecCredential as JSON; run it to see why") from None
        if response.api_version != self._api_version:
            raise self._error(f"answered in {response.api_version}; set that as apiVersion, or upgrade it")
        status = response.status
        key_pair = None
        if status.client_certificate_data and status.client_key_data:
            certificate, key = status.client_certificate_data.encode(), status.client_key_data.encode()
            key_pair = KeyPair(certificate, key, self._source)
        elif not status.token:
            raise self._error("gave neither a token nor a certificate with its key; log in again")
        return Credential(
            bearer(status.token, f"{self._source}: its token") if status.token else None,
            key_pair,
            status.expiration_timestamp.timestamp() if status.expiration_timestamp else math.inf,
        )

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self._source} {problem}")


def _cluster_info(cluster: Section, trust: ServerTrust) -> dict[str, object]:
    extensions = {each.text("name"): each.fields.get("extension") for each in cluster.sections("extensions")}
    info = {
        "server": cluster.text("server"),
        "tls-server-name": trust.server_name,
        "insecure-skip-tls-verify": not trust.verify,
        "certificate-authority-data": trust.authority,
        "proxy-url": cluster.text("proxy-url"),
        "config": extensions.get("client.authentication.k8s.io/exec"),
    }
    return {field: value for field, value in info.items() if value}


def _typed_scalar(unquoted: object) -> object:
    """Restore the type of a number or boolean in the cluster's extension."""
    try:
        return msgspec.json.decode(str(unquoted))
    except msgspec.DecodeError:
        return str(unquoted)
