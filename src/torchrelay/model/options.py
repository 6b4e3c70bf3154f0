"""The job options that the planner reads. Each is an annotation `torchrelay/<name>`, never a spec field."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, get_args

from msgspec.structs import fields

from torchrelay.model.errors import InvalidJob
from torchrelay.model.meta import Record
from torchrelay.protocol.units import parse_duration

PREFIX = "torchrelay/"
DEFAULT_RETRIES = 3
DEFAULT_SAVE_GRACE = 120

_LONGEST_SECONDS = 365 * 86400


def read_switch(field: str, text: str) -> bool:
    if text not in ("true", "false"):
        raise InvalidJob(field, f'is {text[:60]!r}; use "true" or "false"')
    return text == "true"


def _read_modules(field: str, text: str) -> tuple[str, ...]:
    modules = tuple(name.strip() for name in text.split(","))
    if bad := [name for name in modules if not re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+)*", name)]:
        raise InvalidJob(field, f"{bad[0][:60]!r} is not a module's name; write one like timm.models")
    return modules


def _read_duration(field: str, text: str, *, shortest: int) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise InvalidJob(field, str(error)) from None
    if not shortest <= seconds <= _LONGEST_SECONDS:
        raise InvalidJob(field, f"is {text}; use from {shortest}s to 365d")
    return seconds


def _read_count(field: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,4}", text):
        raise InvalidJob(field, f'is {text[:60]!r}; use a number of pods, such as "1"')
    return int(text)


class Options(Record, frozen=True):
    """Each field is annotated with the function that parses its annotation. Durations are in seconds."""

    lost_after: Annotated[float, partial(_read_duration, shortest=2)] = 15
    hang_after: Annotated[float | None, partial(_read_duration, shortest=1)] = None
    save_grace: Annotated[float | None, partial(_read_duration, shortest=0)] = None
    """None leaves it to the pod template's grace period."""
    start_deadline: Annotated[float | None, partial(_read_duration, shortest=1)] = None
    spares: Annotated[int, _read_count] = 0
    preload: Annotated[tuple[str, ...], _read_modules] = ()
    no_warm_start: Annotated[bool, read_switch] = False
    wait_for_workers: Annotated[float, partial(_read_duration, shortest=0)] = 300
    """How long an unsupervised job's Workers may keep running after its Master has succeeded."""


PARSERS = {field.name.replace("_", "-"): get_args(field.type)[1] for field in fields(Options)}
"""The parser of each option, by its annotation's name. It takes the field to blame, and the text."""


def read_options(annotations: Mapping[str, str]) -> Options:
    """Return the options in a job's annotations, or raise InvalidJob."""
    values: dict[str, Any] = {
        name.replace("-", "_"): parse(f"metadata.annotations.{PREFIX}{name}", text)
        for name, parse in PARSERS.items()
        if (text := annotations.get(PREFIX + name)) is not None
    }
    return Options(**values)
