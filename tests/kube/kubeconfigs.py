"""Builds kubeconfig files."""

from base64 import b64encode

import yaml

from tests.kube.certificates import AUTHORITY


def encoded(content):
    return b64encode(content).decode()


def kubeconfig(server="https://127.0.0.1:1", *, name="main", cluster=None, user=None, context=None):
    cluster = {"server": server, "certificate-authority-data": encoded(AUTHORITY.pem), **(cluster or {})}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **(context or {})}}],
    }


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(document if isinstance(document, bytes) else yaml.safe_dump(document).encode())
    return str(path)
