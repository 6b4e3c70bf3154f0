"""Remove credentials from checkpoint URLs, for logs and the job's status."""

from __future__ import annotations

import os
import re

# A password may hold a slash, unlike a port's number. Azure's `container@account` is an address.
_LOGIN = re.compile(r"(?<=://)[^/@:]*:(?!\d+/)\S*@|(?<!abfs://)(?<!abfss://)(?<=://)[^/]*@")
_QUERY = re.compile(r"\?.*", re.DOTALL)


def is_url(location: str) -> bool:
    return "://" in location


def redacted(location: str | os.PathLike[str]) -> str:
    """Return an absolute path, or a URL without its login and its query, which may be a signature."""
    text = os.fspath(location)
    if is_url(text):
        return _QUERY.sub("", _LOGIN.sub("", text))
    return text and os.path.abspath(text)  # noqa: PTH100


def redact_error(url: str, text: str) -> str:
    """Mask a URL's secrets in a driver's error, which may quote the URL whole or in pieces."""
    logins = [login[:-1].partition(":") for login in _LOGIN.findall(url)]
    passwords = [password or token for token, _, password in logins]
    pieces = [piece for each in passwords for piece in each.split("/")]
    for secret in (*_QUERY.findall(url), *passwords, *pieces):
        text = text.replace(secret, "***") if secret else text
    return text
