"""Merge kubeconfig files as kubectl does, and turn a context and its user into a Config."""

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from torchrelay.kube.config import Config
from torchrelay.kube.config.address import ServerUrl, basic_authorization, choose_proxy
from torchrelay.kube.config.credentials import (
    Credential,
    CredentialCache,
    KeyPair,
    bearer,
    bearer_from_file,
    header_value,
    rereading,
)
from torchrelay.kube.config.document import Section, read_document
from torchrelay.kube.config.tls import ServerTrust
from torchrelay.kube.errors import ConfigError


class Kubeconfig:
    """Merged kubeconfig files. The first to define a name wins, and unused entries may be invalid."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._source = "kubeconfig " + ", ".join(map(str, files))
        self._current_context = ""
        self._entries: dict[str, dict[str, list[Section]]] = {"cluster": {}, "context": {}, "user": {}}
        for file in files:
            self._merge(read_document(file))

    def is_empty(self) -> bool:
        return not self._entries["cluster"] and not self._entries["context"]

    def select(self, context_name: str | None) -> Config:
        """Return the Config of the named context, or of the current one."""
        if self.is_empty():
            raise ConfigError(f"{self._source} defines no cluster or context; get the cluster's kubeconfig")
        context_name = context_name or self._current_context
        if not context_name:
            raise ConfigError(
                f"{self._source}: current-context is not set; "
                f"choose one with `kubectl config use-context` ({self._choices('context')})"
            )
        context = self._entry("context", context_name)
        cluster = self._entry("cluster", context.required_text("cluster"))
        user_name = context.text("user")
        user = self._entry("user", user_name) if user_name else Section(None, context.file)

        trust = _trust(cluster)
        address = _address(cluster, secure_by_default=trust.authority is not None or bool(user.fields))
        # Like kubectl, never send credentials in clear text.
        stored = stored_credentials(user) if address.secure else CredentialCache(Credential)
        config = Config(
            address,
            trust=trust,
            proxy=choose_proxy(address, cluster.text("proxy-url"), cluster.source("proxy-url")),
            credentials=stored or plugin_credentials(user, cluster, trust),
            impersonation=impersonation_headers(user),
            namespace=context.text("namespace").strip() or "default",
            user=user_name,
        )
        # Reports broken files now. A plug-in waits for the first request.
        config.tls_context(stored.current().key_pair if stored else None)
        return config

    def _merge(self, document: Section) -> None:
        if document.fields and not document.fields.keys() & _TOP_LEVEL_FIELDS:
            raise document.error("", "has none of a kubeconfig's fields; correct or replace the file")
        if document.text("kind") not in ("", "Config"):
            raise document.error("kind", "must be Config; check that this is the right file")
        self._current_context = self._current_context or document.text("current-context")
        for kind, merged in self._entries.items():
            by_name: dict[str, list[Section]] = {}
            for entry in document.sections(f"{kind}s"):
                name = entry.text("name")
                by_name.setdefault(name, []).append(Section(entry.fields, entry.file, f"{kind}s[{name}]"))
            for name, entries in by_name.items():
                merged.setdefault(name, entries)

    def _entry(self, kind: str, name: str) -> Section:
        if name not in self._entries[kind]:
            raise ConfigError(
                f"{self._source}: {kind} {name!r} is not defined; use another ({self._choices(kind)})"
            )
        first, *others = self._entries[kind][name]
        if any(other.fields != first.fields for other in others):
            raise first.error("", "is defined twice, differently; remove one")
        return first.section(kind)

    def _choices(self, kind: str) -> str:
        names = sorted(self._entries[kind])
        return f"{kind}s: " + (", ".join(names[:10]) or "none") + (", ..." if names[10:] else "")


_TOP_LEVEL_FIELDS = {"apiVersion", "kind", "preferences", "clusters", "contexts", "users", "current-context"}


def _address(cluster: Section, *, secure_by_default: bool) -> ServerUrl:
    url = cluster.required_text("server").strip()
    if "://" not in url:
        secure = secure_by_default or cluster.flag("insecure-skip-tls-verify")
        url = f"https://{url}" if secure else f"http://{url}"
    return ServerUrl(url, cluster.source("server"))


def _trust(cluster: Section) -> ServerTrust:
    authority = cluster.content("certificate-authority")
    insecure = cluster.flag("insecure-skip-tls-verify")
    if insecure and authority is not None:
        raise cluster.error("insecure-skip-tls-verify", "contradicts certificate-authority; remove one")
    field = "certificate-authority" + ("-data" if cluster.text("certificate-authority-data") else "")
    return ServerTrust(
        authority, cluster.source(field), not insecure, cluster.text("tls-server-name") or None
    )


_STORED = ("token", "tokenFile", "username", "client-certificate", "client-certificate-data")


def stored_credentials(user: Section) -> CredentialCache | None:
    """Return the user's stored credentials, or None if a plug-in must supply them.

    As in kubectl, stored credentials win over a plug-in.
    """
    if user.section("exec").fields and not any(user.text(field) for field in _STORED):
        return None
    return CredentialCache(rereading(lambda: Credential(_authorization(user), _key_pair(user))))


def plugin_credentials(user: Section, cluster: Section, trust: ServerTrust) -> CredentialCache:
    from torchrelay.kube.config.exec_plugin import ExecPlugin

    return CredentialCache(ExecPlugin(user.section("exec"), cluster, trust).run)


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
