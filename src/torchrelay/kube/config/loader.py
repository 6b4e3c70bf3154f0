"""Find the kubeconfig or service account that this process should use."""

import os
from pathlib import Path

from torchrelay.kube.config import Config
from torchrelay.kube.config.address import ServerUrl, choose_proxy
from torchrelay.kube.config.credentials import (
    Credential,
    CredentialCache,
    bearer_from_file,
    read_file,
    rereading,
)
from torchrelay.kube.config.kubeconfig import Kubeconfig
from torchrelay.kube.config.tls import ServerTrust
from torchrelay.kube.errors import ConfigError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def find_config(path: str | None = None, context: str | None = None) -> Config | None:
    """Use `path`, else KUBECONFIG, else ~/.kube/config, else the pod's service account.

    None means that no cluster is configured. Whatever is configured but broken raises ConfigError.
    """
    if files := [_absolute(path)] if path else _files_in_environment():
        return Kubeconfig(files).select(context)
    default = _absolute("~/.kube/config")
    if _exists(default) and not (kubeconfig := Kubeconfig([default])).is_empty():
        return kubeconfig.select(context)
    if context:
        raise ConfigError(f"context {context!r} is not defined in {default}; set KUBECONFIG to its file")
    return in_cluster_config()


def _files_in_environment() -> list[Path]:
    listed = [_absolute(entry) for entry in os.environ.get("KUBECONFIG", "").split(os.pathsep) if entry]
    present = [file for file in dict.fromkeys(listed) if _exists(file)]
    if listed and not present:
        names = ", ".join(map(str, listed))
        if "\n" in names or "apiVersion" in names or len(names) > 1000:
            raise ConfigError("KUBECONFIG must hold paths, not a file's content; save that to a file")
        raise ConfigError(f"KUBECONFIG names no file that exists ({names}); correct it or unset it")
    return present


def _absolute(path: str) -> Path:
    try:
        return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib's raises without a home)
    except (OSError, ValueError):
        return Path(path)


def _exists(file: Path) -> bool:
    """Return whether the file exists. An inaccessible one counts, so that reading it reports why."""
    try:
        file.lstat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def in_cluster_config() -> Config | None:
    """Return the Config of the pod's service account, or None outside a pod."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    token, authority, namespace = (SERVICE_ACCOUNT / name for name in ("token", "ca.crt", "namespace"))
    if not host or not _exists(token):
        return None
    source = "the pod's service account"
    host = f"[{host}]" if ":" in host else host
    port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    address = ServerUrl(f"https://{host}:{port}", "KUBERNETES_SERVICE_HOST with KUBERNETES_SERVICE_PORT")
    own_namespace = read_file(namespace, source).decode(errors="replace") if _exists(namespace) else ""
    config = Config(
        address,
        trust=ServerTrust(read_file(authority, source) if _exists(authority) else None, str(authority)),
        proxy=choose_proxy(address, None, source),
        credentials=CredentialCache(rereading(lambda: Credential(bearer_from_file(token, source)))),
        namespace=own_namespace.strip() or "default",
    )
    config.tls_context(config.credentials.current().key_pair)  # Reports a broken file now, not at first use.
    return config
