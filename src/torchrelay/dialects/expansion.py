"""Kubernetes' expansion of `$(NAME)` in a container's command and environment variables."""

import re
from collections.abc import Mapping

from torchrelay.model.errors import InvalidJob
from torchrelay.model.job import Job
from torchrelay.model.meta import Manifest

MAX_EXPANDED = 6 << 20
"""Linux starts no program with more bytes of arguments and variables."""

_SPECIAL = r"\$\$|\$\(([^)]*)\)"


def literal(text: str) -> str:
    """Escape `text` so that the container receives it unchanged."""
    return text.replace("$", "$$") if "$(" in text or "$$" in text else text


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Expand as the kubelet does: `$(NAME)` becomes its value, `$$` becomes `$`, and unknown names stay."""
    return re.sub(_SPECIAL, lambda m: "$" if m[1] is None else variables.get(m[1], m[0]), text)


def expand_only(text: str, variables: Mapping[str, str]) -> str:
    """Expand these variables, and leave all else for the kubelet."""
    return re.sub(_SPECIAL, lambda m: variables.get(m[1], m[0]), text)


def references(text: str) -> set[str]:
    """Return the names that `expand` looks up."""
    return {found[1] for found in re.finditer(_SPECIAL, text) if found[1] is not None}


def check_expansion(job: Job) -> None:
    """Raise InvalidJob if a container expands too far. Nested references can double at each level."""
    for role in job.all_roles:
        for container in (*role.pod_spec.get("initContainers", ()), *role.pod_spec["containers"]):
            if culprit := first_oversized(container):
                raise InvalidJob(
                    job.field_of(role),
                    f"{culprit} of container {container['name']!r} takes it past {MAX_EXPANDED >> 20} MiB "
                    "once each $(NAME) is expanded; nest fewer references",
                )


def first_oversized(container: Manifest) -> str:
    """Name the part at which the container exceeds MAX_EXPANDED, if any. Nothing is expanded to find it."""
    texts = [(each["name"], each.get("value", "")) for each in container.get("env", ())]
    texts += [("", word) for word in (*container.get("command", ()), *container.get("args", ()))]
    lengths: dict[str, int] = {}
    total = 0
    for name, text in texts:
        known = (found for found in re.finditer(_SPECIAL, text) if found[1] in lengths)
        length = len(text) + sum(lengths[found[1]] - len(found[0]) for found in known)
        if (total := total + length) > MAX_EXPANDED:
            return f"variable {name}" if name else "the command"
        if name:
            lengths[name] = max(length, 1)  # One with a `valueFrom` is not empty.
    return ""
