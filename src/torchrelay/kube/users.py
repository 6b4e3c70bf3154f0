"""The ways in which a kubeconfig's user entry says who is calling."""

from urllib.parse import quote

from torchrelay.kube.address import basic_authorization
from torchrelay.kube.credentials import (
    Credential,
    Credentials,
    KeyPair,
    bearer,
    bearer_from_file,
    header_value,
    rereading,
)
from torchrelay.kube.document import Section
from torchrelay.kube.errors import ConfigError
from torchrelay.kube.tls import Trust

_STORED = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")


def stored_credentials(user: Section) -> Credentials | None:
    """None if a plug-in must supply them. As in kubectl, stored credentials win over a plug-in."""
    if user.section("exec").fields and not any(user.text(field) for field in _STORED):
        return None
    return Credentials(rereading(lambda: Credential(_authorization(user), _key_pair(user))))


def plugin_credentials(user: Section, cluster: Section, trust: Trust) -> Credentials:
    from torchrelay.kube.plugin import Plugin

    return Credentials(Plugin(user.section("exec"), cluster, trust).run)


def impersonation_headers(user: Section) -> list[tuple[str, str]]:
    headers = [
        (header, header_value(value, user.source(field)))
        for header, field, values in (
            ("Impersonate-User", "as", [user.text("as")]),
            ("Impersonate-Uid", "as-uid", [user.text("as-uid")]),
            ("Impersonate-Group", "as-groups", user.texts("as-groups")),
        )
        for value in values
        if value
    ]
    extra = user.section("as-user-extra")
    for key in extra.fields:
        header = "Impersonate-Extra-" + quote(str(key), safe="")
        headers += [(header, header_value(value, extra.source(key))) for value in extra.texts(key)]
    if headers and not user.text("as"):
        raise user.error("as", "is missing; groups, a uid or extras can be impersonated only with a user")
    return headers


def _authorization(user: Section) -> str | None:
    token = user.text("token")
    if token_file := user.path("tokenFile"):
        try:
            return bearer_from_file(token_file, user.source("tokenFile"))
        except ConfigError:
            if not token:
                raise
    if token:
        return bearer(token, user.source("token"))
    if username := user.text("username"):
        return basic_authorization(username, user.text("password"))
    if user.section("auth-provider").fields:
        return _oidc_authorization(user.section("auth-provider"))
    return None


def _oidc_authorization(provider: Section) -> str:
    name = provider.text("name")
    if name != "oidc":
        raise provider.error(
            "",
            f"{name!r} is not supported; get a kubeconfig that uses an exec plug-in, "
            "such as gke-gcloud-auth-plugin or kubelogin",
        )
    settings = provider.section("config")
    if not settings.text("id-token"):
        raise settings.error("id-token", "is missing; log in with kubectl first, or use an exec plug-in")
    return bearer(settings.text("id-token"), settings.source("id-token"))


def _key_pair(user: Section) -> KeyPair | None:
    certificate, key = user.content("client-certificate"), user.content("client-key")
    if certificate is None:
        return None
    if key is None:
        raise user.error("client-key", "is missing; client-certificate needs it, or client-key-data")
    return KeyPair(certificate, key, user.source("client-certificate"))
