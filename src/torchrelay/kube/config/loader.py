"""Load a Config: from a kubeconfig, from the pod's service account, or from plain values."""

import os
from collections.abc import Callable, Sequence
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
    read_file,
    rereading,
)
from torchrelay.kube.config.kubeconfig import Section, read_document
from torchrelay.kube.config.tls import ServerTrust
from torchrelay.kube.errors import ConfigError, KubeError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_TOP_LEVEL_FIELDS = {"apiVersion", "kind", "preferences", "clusters", "contexts", "users", "current-context"}
_STORED_CREDENTIAL_FIELDS = (
    "token",
    "tokenFile",
    "username",
    "client-certificate",
    "client-certificate-data",
)


def find_config(path: str | None = None, context: str | None = None) -> Config | None:
    """Use `path`, else KUBECONFIG, else ~/.kube/config, else the pod's service account.

    None means that no cluster is configured. Whatever is configured but broken raises ConfigError.
    """
    if files := [_absolute(path)] if path else _files_in_environment():
        return _MergedKubeconfig(files).select(context)
    default = _absolute("~/.kube/config")
    if _exists(default) and not (kubeconfig := _MergedKubeconfig([default])).is_empty():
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


def static_config(
    server: str,
    *,
    ca_file: str | None = None,
    verify: bool = True,
    cert_file: str | None = None,
    key_file: str | None = None,
    proxy: str | None = None,
    tls_server_name: str | None = None,
    authorization: Callable[[], str | None] | None = None,
) -> Config:
    """Build a Config from plain values. `authorization` gives that header's value before each request."""

    def read_key_pair() -> Credential:
        if not cert_file:
            return Credential()
        certificate = read_file(Path(cert_file), "cert_file")
        key = read_file(Path(key_file), "key_file") if key_file else b""
        return Credential(key_pair=KeyPair(certificate, key, f"cert_file {cert_file}"))

    files = CredentialCache(rereading(read_key_pair))

    def ask() -> Credential:
        try:
            value = authorization() if authorization else None
        except KubeError:
            raise
        except Exception as error:
            raise ConfigError(
                f"getting the cluster's credentials failed with {type(error).__name__}; log in again"
            ) from error
        header = header_value(value, "the Authorization header") if value else None
        return Credential(header, files.current().key_pair, expires_at=0)

    address = ServerUrl(server if "://" in server else f"https://{server}", "the server's address")
    authority = read_file(Path(ca_file), "ca_file") if ca_file and verify else None
    return Config(
        address,
        trust=ServerTrust(authority, f"ca_file {ca_file}", verify, tls_server_name or None),
        proxy=choose_proxy(address, proxy, "the proxy setting"),
        credentials=CredentialCache(ask) if authorization else files,
    )


class _MergedKubeconfig:
    """Files merged as kubectl does. The first to define a name wins, and unused entries may be invalid."""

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
        stored = _stored_credentials(user) if address.secure else CredentialCache(Credential)
        config = Config(
            address,
            trust=trust,
            proxy=choose_proxy(address, cluster.text("proxy-url"), cluster.source("proxy-url")),
            credentials=stored or _plugin_credentials(user, cluster, trust),
            impersonation=_impersonation_headers(user),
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


def _stored_credentials(user: Section) -> CredentialCache | None:
    """Return the user's stored credentials, or None if a plug-in must supply them.

    As in kubectl, stored credentials win over a plug-in.
    """
    if user.section("exec").fields and not any(user.text(field) for field in _STORED_CREDENTIAL_FIELDS):
        return None
    return CredentialCache(rereading(lambda: Credential(_authorization(user), _key_pair(user))))


def _plugin_credentials(user: Section, cluster: Section, trust: ServerTrust) -> CredentialCache:
    from torchrelay.kube.config.exec_plugin import ExecPlugin  # Loads `subprocess`.

    return CredentialCache(ExecPlugin(user.section("exec"), cluster, trust).run)


def _impersonation_headers(user: Section) -> list[tuple[str, str]]:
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
