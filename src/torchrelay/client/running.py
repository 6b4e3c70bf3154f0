"""The steps of `Client.run`: build a job from keywords, and print its output."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from torchrelay.client.run_command import builder_for
from torchrelay.jobspec.builder import BuiltJob, ScriptJobBuilder
from torchrelay.jobspec.options import OPTIONS, SUBMIT_ONLY, SUPERVISION, JobOptions
from torchrelay.model.errors import InvalidJob
from torchrelay.model.schema import suggestion
from torchrelay.protocol.units import parse_duration

Target = str | os.PathLike[str] | Callable[..., object]


def build(target: Target, arguments: Iterable[object], options: Mapping[str, Any]) -> BuiltJob:
    if callable(target):
        from torchrelay.client.functions import builder_for_call

        builder = builder_for_call(target, list(arguments))
    else:
        builder = builder_for([str(each) for each in (target, *arguments)])
    known = [name for name in OPTIONS if name not in SUBMIT_ONLY]
    for name, value in options.items():
        if name not in known:
            advice = suggestion(name, known, "the options are the long flags of run, with underscores")
            raise InvalidJob(name, f"is unknown; {advice}")
        if value is not None:
            _set(builder, name, value)
    return builder.build()


def _set(builder: ScriptJobBuilder, name: str, value: Any) -> None:
    """Set an option. As on the command line, a number may stand for text, and a duration for seconds."""
    option = OPTIONS[name]
    value = f"{value.total_seconds()}s" if isinstance(value, timedelta) else value
    is_number = type(value) in (int, float)
    if name == "workers" and (value == 0 or isinstance(value, str)):
        raise InvalidJob(name, f"is {value!r}; give 1 or more, or a range such as (2, 4)")
    if name == "resume_from":
        builder.resume_from(value)
        return
    if isinstance(value, Mapping):
        value = {str(key): str(each) for key, each in value.items()}
    elif is_number and isinstance(getattr(JobOptions(), name), str):
        value = f"{value}s" if option.group == SUPERVISION else str(value)
    elif option.syntax == "seconds" and isinstance(value, str):
        try:
            value = math.ceil(parse_duration(value))
        except ValueError as error:
            raise InvalidJob(name, str(error)) from None
    builder.set_option(name, value)


def labelled(line: bytes, pod: str, job: BuiltJob) -> bytes:
    """Return a line of output, with its pod's name if the job has several."""
    return f"[{pod.removeprefix(f'{job.name}-')}] ".encode() + line if job.args.workers > 1 else line


def print_output(lines: Iterable[tuple[str, bytes]], job: BuiltJob) -> None:
    """Print as text, since a notebook's stdout takes no bytes."""
    for pod, line in lines:
        sys.stdout.write(labelled(line, pod, job).decode(errors="replace"))
        sys.stdout.flush()
