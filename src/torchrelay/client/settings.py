"""Arena's settings file: `key=value` lines in $ARENA_CONFIG or ~/.arena/config."""

import os
from typing import NamedTuple

from torchrelay.model.errors import TorchrelayError
from torchrelay.model.validation import check_dns_label


class Settings(NamedTuple):
    namespace: str = ""
    image_pull_secrets: tuple[str, ...] = ()


def read_settings() -> Settings:
    path = os.path.expanduser(os.environ.get("ARENA_CONFIG") or "~/.arena/config")  # noqa: PTH111
    try:
        with open(path, encoding="utf-8-sig") as file:  # noqa: PTH123
            lines = [line.partition("=") for line in file]
    except FileNotFoundError:
        return Settings()
    except (OSError, UnicodeError) as error:
        raise TorchrelayError(f"{path} cannot be read ({error}); mend it or remove it") from error
    values = {key.strip(): value.strip() for key, _, value in lines}
    if namespace := values.get("namespace", ""):
        check_dns_label(f"{path}: namespace", namespace)
    secrets = (name.strip() for name in values.get("imagePullSecrets", "").split(","))
    return Settings(namespace, tuple(filter(None, secrets)))
