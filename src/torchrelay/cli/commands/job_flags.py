"""The argparse flags that describe a job, for `submit`, `run` and `drill`.

`jobspec.options` declares them.
"""

import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import asdict

from torchrelay.cli.arguments import assignment, duration, positive_number, whole_number
from torchrelay.jobspec.builder import BuiltJob, PyTorchJobBuilder
from torchrelay.jobspec.options import OPTIONS, JobOptions, Syntax, flag_of
from torchrelay.model.errors import InvalidArguments, InvalidJob, TorchrelayError


class Flag(NamedTuple):
    names: tuple[str, ...]
    dest: str
    """The field of `JobOptions` that it sets, if it is a job's."""
    metavar: str | None = None
    """None for a switch."""
    convert: Callable[[str], Any] = str
    repeats: bool = False
    help: str = ""
    group: str = ""
    """Its heading in the help. The parser keeps every value of a flag that has one, and not just the last."""

    @property
    def keys(self) -> list[str]:
        """Return its keys in `[tool.torchrelay]`."""
        return [name[2:] for name in self.names if name.startswith("--")]

    @property
    def separator(self) -> str:
        """Return the character between an entry's key and value, if it takes entries."""
        return "=" if self.convert is _entry else ":" if self.convert in (_path_pair, _secret_mount) else ""


def _size(text: str) -> int:
    if ":" in text:
        raise ArgumentTypeError(f"{text!r} is a range, which only 'run' takes; give one number")
    return positive_number(text)


def _seconds(text: str) -> int:
    return math.ceil(duration(text))


def _source(text: str) -> str:
    if not text:  # As from a shell variable that is not set.
        raise ArgumentTypeError("is empty; give a step, a path, a URL or a job's name")
    return text


def _entry(text: str) -> dict[str, str]:
    return dict([assignment(text)])


def _path_pair(text: str) -> dict[str, str]:
    source, _, target = text.partition(":")
    if not source or text.endswith(":"):
        raise ArgumentTypeError(f"{text!r} is not of the form SOURCE:/PATH")
    return {source: target}


def _secret_mount(text: str) -> dict[str, str]:
    name, _, path = text.partition(":")
    if not path.startswith("/"):
        raise ArgumentTypeError("takes a Secret's name, and never a value; write NAME:/path")
    return {name: path}


_CONVERTERS: dict[Syntax, Callable[[str], Any]] = {
    "text": str,
    "count": whole_number,
    "positive": positive_number,
    "size": _size,
    "seconds": _seconds,
    "source": _source,
    "key=value": _entry,
    "paths": _path_pair,
    "secret": _secret_mount,
}


_LISTS = {field for field, default in asdict(JobOptions()).items() if isinstance(default, list)}
FLAGS = [
    Flag(each.flags, field, each.metavar, _CONVERTERS[each.syntax], field in _LISTS, each.help, each.group)
    for field, each in OPTIONS.items()
]
REFUSED = dict.fromkeys(
    ("--model-name", "--model-source"),
    "needs Arena's model registry; drop it, and use MLflow from the script",
)
"""Flags that are known only so that the error can say why they cannot be given."""


def add_job_flags(
    parser: ArgumentParser, flags: list[Flag], refused: Mapping[str, str], helps: Mapping[str, str]
) -> None:
    """Add the flags to the parser, and the refused ones as hidden flags. `helps` replaces some help texts."""
    groups = {
        title: parser.add_argument_group(title) for title in dict.fromkeys(each.group for each in flags)
    }
    for flag in flags:
        takes_value: dict[str, Any] = {"action": "append", "metavar": flag.metavar}
        kind = takes_value if flag.metavar else {"action": "store_true"}
        text = helps.get(flag.names[0], flag.help)
        text = f"{text} (repeatable)".lstrip() if flag.repeats else text
        groups[flag.group].add_argument(*flag.names, dest=flag.dest, help=text, **kind)
    for name in refused:
        parser.add_argument(name, dest=name, help=SUPPRESS)


def check_refused(arguments: Namespace, refused: Mapping[str, str]) -> None:
    """Raise if a refused flag was given."""
    for name, reason in refused.items():
        if getattr(arguments, name):
            raise TorchrelayError(f"{name} {reason}")


def build_job(builder: PyTorchJobBuilder, arguments: Namespace, flags: list[Flag]) -> BuiltJob:
    """Build the job from parsed flags. InvalidArguments lists parse errors and the builder's together."""
    problems = []
    for flag in flags:
        given = getattr(arguments, flag.dest)
        if given is True:
            builder.set_option(flag.dest, True)
        elif given:
            # Of a flag that takes one value the last counts, even if it is empty.
            for text in given if flag.repeats else given[-1:]:
                try:
                    builder.set_option(flag.dest, flag.convert(text))
                except ArgumentTypeError as error:
                    problems.append(InvalidJob(flag_of(flag.dest), str(error)))
    try:
        job = builder.build()
    except InvalidArguments as error:
        raise InvalidArguments(problems + error.problems) from None
    if problems:
        raise InvalidArguments(problems)
    return job
