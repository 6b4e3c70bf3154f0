"""The commands that reach into a job: `attach`, `cp`, `checkpoints`, `tensorboard` and `logviewer`."""

import signal
from argparse import ArgumentParser, Namespace
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from torchrelay.cli.arguments import (
    add_container_flags,
    add_job_name,
    add_output_flag,
    add_type_flag,
    connect,
    whole_number,
)
from torchrelay.cli.render.output import print_data, print_message, print_table
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.text import printable
from torchrelay.model.units import readable_size, short_duration
from torchrelay.model.validation import is_dns_name

if TYPE_CHECKING:
    from torchrelay.client.checkpoints import Checkpoint


def add_attach_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    parser.add_argument(
        "words", metavar="CMD", nargs="*", default=[], help="default: sh; put -- before its flags"
    )
    add_container_flags(parser)


def execute_attach(arguments: Namespace) -> int:
    return connect(arguments).attach(
        arguments.name, arguments.words or ["sh"], instance=arguments.instance, container=arguments.container
    )


def add_cp_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="NAME[:PATH]", help="default: the job's output, where a relative PATH starts too"
    )
    parser.add_argument("destination", metavar="DEST", help="a new path, or a directory to copy into")
    add_type_flag(parser)
    parser.add_argument("-i", "--instance", metavar="POD", help="default: the Master, or Worker 0")


def execute_cp(arguments: Namespace) -> None:
    name, _, path = arguments.source.partition(":")
    if not is_dns_name(name):
        raise TorchrelayError(
            f"{name!r} is not a job name, and cp only copies from a job; write NAME:PATH DEST"
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what is half-made is removed.
    copied = connect(arguments).copy(name, path, arguments.destination, instance=arguments.instance)
    print(printable(str(copied)))


def add_checkpoints_flags(parser: ArgumentParser) -> None:
    add_job_name(parser, help="a job or, with a slash, a directory of this machine or a URL")
    add_output_flag(parser)


def execute_checkpoints(arguments: Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a pod made for reading is removed.
    checkpoints = connect(arguments).checkpoints(arguments.name)
    if arguments.output != "wide":
        print_data(checkpoints, arguments.output)
    elif checkpoints:
        print_table(("STEP", "AGE", "SIZE", "WORLD SIZE", "JOB", "PATH", "NOTE"), map(_row, checkpoints))
    else:
        print_message(f"{arguments.name} has no checkpoint of a Session or a callback")


def _row(checkpoint: "Checkpoint") -> tuple[object, ...]:
    age = datetime.now(timezone.utc) - checkpoint.saved_at if checkpoint.saved_at else None
    notes = (
        checkpoint.resumes and "resumes from here",
        checkpoint.milestone and "milestone",
        checkpoint.damage and f"damaged: {checkpoint.damage}",
    )
    return (
        checkpoint.step,
        "-" if age is None else short_duration(max(age.total_seconds(), 0)),
        readable_size(checkpoint.size),
        checkpoint.world_size or "-",
        checkpoint.job or "-",
        checkpoint.path,
        ", ".join(note for note in notes if note),
    )


def add_tensorboard_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    parser.add_argument("--port", type=whole_number, help="0 for any (default: 6006 if it is free)")


def execute_tensorboard(arguments: Namespace) -> None:
    client = connect(arguments)
    client.forward_tensorboard(arguments.name, lambda url: print(url, flush=True), port=arguments.port)


def add_logviewer_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)


def execute_logviewer(arguments: Namespace) -> None:
    print(f"Your LogViewer will be available on:\n{connect(arguments).log_viewer(arguments.name)}")
