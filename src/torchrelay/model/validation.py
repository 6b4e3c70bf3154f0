"""Validate names, labels, annotations and pod templates, beyond what a schema can express."""

import os
import re
from collections.abc import Iterable, Mapping

from torchrelay.model import job, left_out
from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import MAIN_CONTAINER, Role
from torchrelay.model.meta import Manifest, Record
from torchrelay.model.options import PARSERS, PREFIX
from torchrelay.model.schema import checked, closest, subfield, suggestion

MAX_LABEL_LENGTH = 63

KNOWN_ANNOTATIONS = (
    job.SUPERVISE_ANNOTATION,
    *(PREFIX + name for name in PARSERS),
    job.OUTPUT_ANNOTATION,
    left_out.ANNOTATION,
    job.LOGDIR_ANNOTATION,
    job.TENSORBOARD_IMAGE_ANNOTATION,
    job.SUSPEND_ANNOTATION,
)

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
    """Return the valid job name that is closest to `text`."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    return (name if name[:1].isalpha() else f"job-{name}")[:40].strip("-")


def with_random_suffix(prefix: str) -> str:
    """Append five random characters, as the API server does for `generateName`."""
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
    """Raise InvalidJob unless `name` is a DNS label that starts with a letter, as services' names must."""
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


def check_annotations(keys: Iterable[str], of_dialect: Iterable[str] = ()) -> None:
    """Raise InvalidJob for an unknown name under our prefix, or one of our names under a misspelt prefix.

    Only clients check this. A stored job may carry a newer release's annotation, and must keep running.
    """
    known = (*KNOWN_ANNOTATIONS, *of_dialect)
    names = [key.removeprefix(PREFIX) for key in known]
    for key in keys:
        prefix, _, name = key.rpartition("/")
        if key not in known and (
            key.startswith(PREFIX) or (name in names and closest(prefix, [PREFIX[:-1]]))
        ):
            close = closest(name, names)
            advice = f"did you mean {PREFIX + close!r}?" if close else suggestion(name, names)
            raise InvalidJob(subfield("metadata.annotations", key), f"unknown annotation; {advice}")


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


PULL_POLICY = {"type": "string", "enum": ["Always", "IfNotPresent", "Never"]}
_PORT = {"type": "integer", "minimum": 1, "maximum": 65535}


class _Resources(Record, frozen=True):
    requests: Manifest = {}
    limits: Manifest = {}


class _Container(Record, frozen=True):
    name: str
    resources: _Resources = _Resources()


class PodOutline(Record, frozen=True):
    """The fields of a pod spec that listing a job reads. It is much faster to check than the schema."""

    containers: list[_Container]
    node_selector: dict[str, str] = {}
    priority_class_name: str = ""


def check_metadata(field: str, metadata: Manifest) -> None:
    check_labels(f"{field}.labels", metadata.get("labels", {}))
    check_keys(f"{field}.annotations", metadata.get("annotations", {}))


def check_template(field: str, template: Manifest, *, trains: bool = True) -> None:
    """Raise InvalidJob unless the template's pods can be created and, if `trains`, have a main container."""
    check_metadata(f"{field}.metadata", template.get("metadata", {}))
    spec = template.get("spec", {})
    if not spec.get("containers"):
        raise InvalidJob(f"{field}.spec.containers", f"has no container; add one named {MAIN_CONTAINER!r}")
    main_name = Role("", 1, "", template).main_name
    if trains and all(container["name"] != main_name for container in spec["containers"]):
        raise InvalidJob(
            f"{field}.spec.containers",
            f"none is named {main_name!r}; give the training container that name",
        )
    check_labels(f"{field}.spec.nodeSelector", spec.get("nodeSelector", {}))

    volumes = {volume["name"] for volume in spec.get("volumes", ())}
    names: set[str] = set()
    for kind in ("initContainers", "containers"):
        for number, container in enumerate(spec.get(kind, ())):
            path = f"{field}.spec.{kind}[{number}]"
            if container["name"] in names:
                raise InvalidJob(f"{path}.name", f"{container['name']!r} names two containers; rename one")
            names.add(container["name"])
            _check_container(path, container, volumes)


def _check_container(field: str, container: Manifest, volumes: set[str]) -> None:
    check_dns_label(f"{field}.name", container["name"])
    if not container.get("image", "").strip():
        raise InvalidJob(f"{field}.image", "is missing; name the image to run")
    for number, variable in enumerate(container.get("env", ())):
        check_variable_name(f"{field}.env[{number}].name", variable["name"])
    checked(container.get("imagePullPolicy", "Always"), PULL_POLICY, f"{field}.imagePullPolicy")
    for number, port in enumerate(container.get("ports", ())):
        checked(port["containerPort"], _PORT, f"{field}.ports[{number}].containerPort")
    for number, mount in enumerate(container.get("volumeMounts", ())):
        if mount["name"] not in volumes:
            raise InvalidJob(
                f"{field}.volumeMounts[{number}].name",
                f"no volume is named {mount['name']!r}; add it to the pod's 'volumes'",
            )
