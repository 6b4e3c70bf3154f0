"""The authority that the API server trusts for client certificates."""

import re
import secrets

from .processes import run

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
LIFETIME = ("-days", "365")


def create_authority(state):
    """Return the path of the new authority's certificate."""
    certificate, key = _authority(state)
    outputs = ("-keyout", key, "-out", certificate)
    run("openssl", "req", "-x509", *NEW_KEY, *LIFETIME, "-subj", "/CN=lab-clients", *outputs)
    return certificate


def issue(state, user, groups):
    serial = secrets.randbits(63)
    certificate, key = state / f"client-{serial}.crt", state / f"client-{serial}.key"
    subject = f"/CN={_escape(user)}" + "".join(f"/O={_escape(group)}" for group in groups)
    request = run("openssl", "req", "-new", *NEW_KEY, "-utf8", "-subj", subject, "-keyout", key)
    ca_certificate, ca_key = _authority(state)
    signer = ("-CA", ca_certificate, "-CAkey", ca_key, "-set_serial", serial)
    run("openssl", "x509", "-req", *signer, *LIFETIME, "-out", certificate, input=request)
    return certificate, key


def _authority(state):
    return state / "client-ca.crt", state / "client-ca.key"


def _escape(name):
    return re.sub(r"[\\/+]", r"\\\g<0>", name)
