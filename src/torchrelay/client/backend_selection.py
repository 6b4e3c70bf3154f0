"""Choose the client's backend, and read its defaults from Arena's settings file."""

import os
import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

from torchrelay.client.backend import Backend
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.kube import Config, find_config
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.validation import check_dns_label

_YES, _NO = ("1", "true", "yes"), ("", "0", "false", "no")


class ArenaSettings(NamedTuple):
    namespace: str = ""
    image_pull_secrets: tuple[str, ...] = ()


def read_settings() -> ArenaSettings:
    """Read the `key=value` lines of $ARENA_CONFIG or ~/.arena/config."""
    path = os.path.expanduser(os.environ.get("ARENA_CONFIG") or "~/.arena/config")  # noqa: PTH111
    try:
        with open(path, encoding="utf-8-sig") as file:  # noqa: PTH123
            lines = [line.partition("=") for line in file]
    except FileNotFoundError:
        return ArenaSettings()
    except (OSError, UnicodeError) as error:
        raise TorchrelayError(f"{path} cannot be read ({error}); fix it or remove it") from error
    values = {key.strip(): value.strip() for key, _, value in lines}
    if namespace := values.get("namespace", ""):
        check_dns_label(f"{path}: namespace", namespace)
    secrets = (name.strip() for name in values.get("imagePullSecrets", "").split(","))
    return ArenaSettings(namespace, tuple(filter(None, secrets)))


def find_cluster(
    local: bool | None, kubeconfig: str | Config | None, context: str | None, notify: Callable[[str], None]
) -> Config | None:
    """Return the cluster's configuration, or None for this machine. A broken kubeconfig is an error."""
    if local is None:
        value = os.environ.get("TORCHRELAY_LOCAL", "")
        if value.lower() not in _YES + _NO:
            raise TorchrelayError(f"TORCHRELAY_LOCAL is {value!r}; set it to 1 for this machine, or unset it")
        local = value.lower() in _YES or None
    if local:
        return None
    with translated_errors():
        config = kubeconfig if isinstance(kubeconfig, Config) else find_config(kubeconfig, context)
    if config is None and local is False:
        raise TorchrelayError("this needs a cluster, and none is configured; set KUBECONFIG or pass --config")
    if config is None:
        notify("no cluster is configured, so using this machine")
    return config


def create_local_backend(api_versions: Collection[str]) -> Backend:
    if sys.platform == "win32":
        raise TorchrelayError("jobs cannot run on Windows itself; use WSL, or configure a cluster")
    from torchrelay.client.local.backend import LocalBackend

    return LocalBackend(api_versions)
