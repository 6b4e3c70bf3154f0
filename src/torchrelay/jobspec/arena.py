"""Arena's conventions: the labels and names by which its tools know a job, and its toleration syntax."""

import re

from torchrelay.model.meta import Manifest
from torchrelay.model.validation import is_label_value, is_qualified_name

CHART = "pytorchjob-0.5.2"
USER_ANNOTATION = "arena.kubeflow.org/username"
USER_LABEL = "arena.kubeflow.org/uid"
ISOLATION_LABEL = "arena.kubeflow.org/isolate-user"

SYNC_CONTAINER = "init-code"
SYNC_VOLUME = "code-sync"
SYNC_ROOT = "/code"


def release_labels(job_name: str) -> dict[str, str]:
    return {
        "app": "pytorchjob",
        "release": job_name,
        "chart": CHART,
        "heritage": "Helm",
        "createdBy": "PyTorchJob",
    }


def digest(text: str | bytes) -> str:
    """Return the MD5 hex digest by which Arena names things. It is not used for security."""
    import hashlib

    data = text.encode() if isinstance(text, str) else text
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


_EFFECTS = ("", "NoSchedule", "PreferNoSchedule", "NoExecute")
_FORM = re.compile(r"([^=:,]+)(?:=([^:,]*))?(?::([^:,]*)(?:[:,]([^:,]*)(?::([0-9]{1,9}))?)?)?")


def parse_toleration(text: str) -> Manifest:
    """Parse `all` or `key[=value][:effect[,operator[:seconds]]]`, or raise ValueError."""
    if text == "all":
        return {"operator": "Exists"}
    match = _FORM.fullmatch(text)
    if not (match and is_qualified_name(match[1]) and is_label_value(match[2] or "")):
        raise ValueError("is not of the form key=value:effect,operator; write that, or 'all'")
    key, value, effect, operator, seconds = match.groups("")
    operator = operator or ("Equal" if value else "Exists")
    if effect not in _EFFECTS:
        raise ValueError(f"has the effect {effect!r}; use one of {', '.join(_EFFECTS[1:])}")
    if operator not in ("Equal", "Exists"):
        raise ValueError(f"has the operator {operator!r}; use Equal or Exists")
    if operator == "Exists" and value:
        raise ValueError("has both a value and Exists; use Equal, or drop the value")
    if seconds and effect != "NoExecute":
        raise ValueError("has seconds, which need the effect NoExecute; drop them")
    fields = {"key": key, "value": value, "effect": effect, "operator": operator}
    return {name: each for name, each in fields.items() if each} | (
        {"tolerationSeconds": int(seconds)} if seconds else {}
    )
