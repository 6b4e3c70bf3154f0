"""Kubernetes' rules for names, labels and annotations."""

import os
import re
from collections.abc import Iterable, Mapping

from torchrelay.model.errors import InvalidJob

MAX_LABEL_LENGTH = 63

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"


def is_dns_label(text: str) -> bool:
    return len(text) <= MAX_LABEL_LENGTH and re.fullmatch(_DNS_LABEL, text) is not None


def is_dns_name(text: str) -> bool:
    return len(text) <= 253 and re.fullmatch(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", text) is not None


def is_qualified_name(text: str) -> bool:
    prefix, slash, word = text.rpartition("/")
    return (not slash or is_dns_name(prefix)) and re.fullmatch(_WORD, word) is not None


def is_label_value(text: str) -> bool:
    return not text or re.fullmatch(_WORD, text) is not None


def as_job_name(text: str) -> str:
    """The nearest thing to `text` that can name a job."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"job-{name}")[:40].strip("-")


def with_random_suffix(prefix: str) -> str:
    """As the API server completes a `generateName`: five characters that spell no word."""
    alphabet = "bcdfghjklmnpqrstvwxz2456789"
    return prefix + "".join(alphabet[byte % len(alphabet)] for byte in os.urandom(5))


def check_dns_label(field: str, text: str) -> None:
    if not is_dns_label(text):
        raise InvalidJob(
            field,
            f"{text!r} cannot work as a name; use at most 63 lower-case letters, digits and '-', "
            f"such as {as_job_name(text)!r}",
        )


def check_job_name(field: str, name: str) -> None:
    """A job's name starts its services' names, and those must start with a letter."""
    if not (is_dns_label(name) and name[0].isalpha()):
        raise InvalidJob(
            field,
            f"{name!r} cannot work as a job's name; start with a letter and use only lower-case letters, "
            f"digits and '-', such as {as_job_name(name)!r}",
        )


def check_keys(field: str, keys: Iterable[str]) -> None:
    for key in keys:
        if not is_qualified_name(key):
            raise InvalidJob(
                field, f"{key!r} cannot be a key; use an optional 'dns.prefix/' and {_WORD_RULE}"
            )


def check_label(field: str, key: str, value: str) -> None:
    check_keys(field, [key])
    if not is_label_value(value):
        raise InvalidJob(field, f"{value!r} cannot be a label's value; use {_WORD_RULE}")


def check_labels(field: str, labels: Mapping[str, str]) -> None:
    check_keys(field, labels)
    for key, value in labels.items():
        check_label(f"{field}.{key}", key, value)


def check_variable_name(field: str, name: str) -> None:
    if not (name and name.isascii() and name.isprintable()) or "=" in name:
        raise InvalidJob(field, f"{name!r} cannot name a variable; use printable ASCII without '='")
