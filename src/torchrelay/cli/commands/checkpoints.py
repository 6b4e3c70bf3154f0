import signal
from argparse import ArgumentParser, Namespace
from datetime import datetime, timezone
from typing import TYPE_CHECKING

from torchrelay.cli.arguments import add_job_name, add_output_flag, add_type_flag, connect
from torchrelay.cli.output import complain, print_data, print_table
from torchrelay.model.units import short_duration

if TYPE_CHECKING:
    from torchrelay.client.checkpoints import Checkpoint


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser, help="a job or, with a slash, a directory of this machine or a URL")
    add_type_flag(parser)
    add_output_flag(parser)


def execute(arguments: Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a pod made for reading is removed.
    checkpoints = connect(arguments).checkpoints(arguments.name)
    if arguments.output != "wide":
        print_data(checkpoints, arguments.output)
    elif checkpoints:
        print_table(("STEP", "AGE", "SIZE", "WORLD SIZE", "JOB", "PATH", "NOTE"), map(_row, checkpoints))
    else:
        complain(f"{arguments.name} has no checkpoint of a Session or a callback")


def _row(checkpoint: "Checkpoint") -> tuple[object, ...]:
    from torchrelay.client.shipping.contents import readable_size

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
