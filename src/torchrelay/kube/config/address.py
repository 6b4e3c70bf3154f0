"""Parse the API server's URL, and choose the proxy that leads to it."""

import os
import re
from base64 import b64encode
from urllib.parse import unquote, urlsplit

from torchrelay.kube.errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443}


class ServerUrl:
    """A validated http(s) URL. Errors name the setting `source`, and never show the URL's password."""

    def __init__(self, url: str, source: str) -> None:
        try:
            parts = urlsplit(url.strip())
            port = parts.port
            host = parts.hostname or ""
            self.host = host if host.isascii() else host.encode("idna").decode()
            if not re.fullmatch(r"[\w.:%-]+", self.host):
                raise ValueError
        except ValueError:
            raise ConfigError(f"{source} is not a valid URL; write it as SCHEME://HOST:PORT") from None
        if parts.scheme not in _DEFAULT_PORTS:
            raise ConfigError(f"{source} has the unsupported scheme {parts.scheme!r}; use http or https")
        self.secure = parts.scheme == "https"
        self.port = port or _DEFAULT_PORTS[parts.scheme]
        self.prefix = parts.path.rstrip("/")
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        self.authorization = basic_authorization(user, password) if user else None
        host = f"[{self.host}]" if ":" in self.host else self.host
        self.host_and_port = f"{host}:{self.port}"
        self.origin = f"{parts.scheme}://{self.host_and_port if port else host}"


def basic_authorization(user: str, password: str) -> str:
    return "Basic " + b64encode(f"{user}:{password}".encode(errors="replace")).decode()


def choose_proxy(server: ServerUrl, url: str | None, source: str) -> ServerUrl | None:
    """Return the proxy at `url`, or else the environment's, chosen by the same rules as in kubectl."""
    if not url:
        source = "HTTPS_PROXY" if server.secure else "HTTP_PROXY"
        url = _variable(source)
        if not url or _is_exempt(server):
            return None
    scheme, separator, _ = url.strip().lower().partition("://")
    if separator and scheme != "http":
        named = f"a {scheme}" if scheme.isalnum() else "an unknown kind of"
        raise ConfigError(
            f"{source} names {named} proxy, and only http:// proxies are supported; "
            "use one of those, or run `kubectl proxy` and point a kubeconfig at it"
        )
    return ServerUrl(url if separator else f"http://{url.strip()}", source)


def _variable(name: str) -> str:
    return os.environ.get(name) or os.environ.get(name.lower(), "")


def _is_exempt(server: ServerUrl) -> bool:
    rules = ["127.0.0.0/8", "::1", *_variable("NO_PROXY").lower().replace(",", " ").split()]
    return server.host == "localhost" or any(_matches(rule, server) for rule in rules)


def _matches(rule: str, server: ServerUrl) -> bool:
    import ipaddress

    if rule == "*":
        return True
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", rule):
        if int(with_port[2]) != server.port:
            return False
        rule = with_port[1]
    try:
        return ipaddress.ip_address(server.host) in ipaddress.ip_network(rule.strip("[]"), strict=False)
    except ValueError:
        domain = rule.removeprefix("*")
        return server.host == domain or server.host.endswith("." + domain.removeprefix("."))
