"""A job's options. Each is the annotation `torchrelay/<name>`, never a spec field, and most are flags too."""

import re
from collections.abc import Mapping

from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Record
from torchrelay.protocol.units import parse_duration

PREFIX = "torchrelay/"
DEFAULT_RETRIES = 3
DEFAULT_SAVE_GRACE = 120

FLAGS = ("lost-after", "hang-after", "save-grace", "start-deadline", "preload", "no-warm-start")
"""Those of a supervised job."""
NAMES = (*FLAGS, "wait-for-workers")

_SHORTEST_SECONDS = {
    "lost-after": 2,
    "hang-after": 1,
    "save-grace": 0,
    "start-deadline": 1,
    "wait-for-workers": 0,
}
_LONGEST_SECONDS = 365 * 86400


class Options(Record, frozen=True):
    """Durations are in seconds."""

    lost_after: float = 15
    hang_after: float | None = None
    save_grace: float | None = None
    """None leaves it to the pod's template."""
    start_deadline: float | None = None
    preload: tuple[str, ...] = ()
    no_warm_start: bool = False
    wait_for_workers: float = 300
    """How long a plain job's Workers may run on after its Master has succeeded."""


def read_options(annotations: Mapping[str, str]) -> Options:
    values = {
        flag.replace("-", "_"): read_option(f"metadata.annotations.{PREFIX}{flag}", flag, text)
        for flag in NAMES
        if (text := annotations.get(PREFIX + flag)) is not None
    }
    return Options(**values)  # type: ignore[arg-type]


def read_option(field: str, flag: str, text: str) -> float | bool | tuple[str, ...]:
    """`field` is what an error calls it."""
    if flag == "preload":
        modules = tuple(name.strip() for name in text.split(","))
        if bad := [name for name in modules if not re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+)*", name)]:
            raise InvalidJob(field, f"{bad[0][:60]!r} is not a module's name; write one like timm.models")
        return modules
    if flag == "no-warm-start":
        return read_switch(field, text)
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise InvalidJob(field, str(error)) from None
    if not _SHORTEST_SECONDS[flag] <= seconds <= _LONGEST_SECONDS:
        raise InvalidJob(field, f"is {text}; use from {_SHORTEST_SECONDS[flag]}s to 365d")
    return seconds


def read_switch(field: str, text: str) -> bool:
    if text not in ("true", "false"):
        raise InvalidJob(field, f'is {text[:60]!r}; use "true" or "false"')
    return text == "true"
