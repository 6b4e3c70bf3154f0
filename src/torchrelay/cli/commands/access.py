"""The commands that reach into a job, such as `attach`, `debug`, `cp` and `tensorboard`."""

import os
import re
import signal
from argparse import ArgumentParser, Namespace
from datetime import datetime, timezone
from pathlib import Path

from torchrelay.cli.arguments import (
    add_container_flags,
    add_job_name,
    add_output_flag,
    add_type_flag,
    connect,
    whole_number,
)
from torchrelay.cli.render.output import print_data, print_message, print_table
from torchrelay.client.checkpoints.listing import Checkpoint
from torchrelay.model.errors import JobNotFound, TorchrelayError
from torchrelay.model.safe_text import printable
from torchrelay.model.units import readable_size, short_duration

_REMOTE = re.compile(r"(?P<name>(pvc/)?[a-z0-9][-a-z0-9.]*(~[0-9]+)?)(:(?P<path>.*))?", re.DOTALL)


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


def add_debug_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    parser.add_argument("--rank", type=whole_number, metavar="R", help="default: the lowest that waits")


def execute_debug(arguments: Namespace) -> int:
    return connect(arguments).debug(arguments.name, rank=arguments.rank)


def add_cp_flags(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] {NAME[:PATH] DEST | SOURCE NAME:[PATH]}"
    parser.add_argument(
        "source",
        metavar="NAME[:PATH]",
        help="a job or pvc/CLAIM, and by default the job's output, where a relative PATH starts too",
    )
    parser.add_argument("destination", metavar="DEST", help="a new path, or a directory to copy into")
    add_type_flag(parser)
    parser.add_argument("-i", "--instance", metavar="POD", help="default: the Master, or Worker 0")
    parser.add_argument("--image", help="for pvc/CLAIM: any that has Python (default: the project's)")


def execute_cp(arguments: Namespace) -> None:
    source, destination = arguments.source, arguments.destination
    names_claim = destination.startswith("pvc/") and not Path("pvc").is_dir()
    target = _REMOTE.fullmatch(destination) if ":" in destination or names_claim else None
    if target and names_claim and ":" in source and not os.path.lexists(source):
        raise TorchrelayError("one side of a copy must be on this machine; download first, and then upload")
    is_upload = target and os.path.lexists(source)
    no_file = TorchrelayError(f"there is no {source!r} on this machine, nor such a job; check the path")
    if not (remote := target if is_upload else _REMOTE.fullmatch(source)):
        name = source.partition(":")[0]
        no_job = TorchrelayError(f"{name!r} is not a job name; write NAME:PATH DEST, or SOURCE NAME:PATH")
        raise no_file if target else no_job
    name, path, image = remote["name"], remote["path"] or "", arguments.image
    if "/" in name and not image:
        from torchrelay.cli.config import project_image

        image = project_image(Path.cwd())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what is half-made is removed.
    client, options = connect(arguments), {"instance": arguments.instance, "image": image or ""}
    if is_upload:
        print(printable(client.upload(source, name, path, **options)))
        return
    try:
        print(printable(str(client.copy(name, path, destination, **options))))
    except JobNotFound:
        if target:
            raise no_file from None
        raise


def add_checkpoints_flags(parser: ArgumentParser) -> None:
    add_job_name(parser, help="a job or, with a slash, a directory of this machine or a URL")
    add_output_flag(parser)


def execute_checkpoints(arguments: Namespace) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a pod made for reading is removed.
    checkpoints = connect(arguments).checkpoints(arguments.name)
    if arguments.output != "wide":
        print_data(checkpoints, arguments.output)
    elif checkpoints:
        columns: dict[str, list[object]] = {
            "STEP": [each.step for each in checkpoints],
            "AGE": [_age(each.saved_at) if each.saved_at else "-" for each in checkpoints],
            "SIZE": [readable_size(each.size) for each in checkpoints],
            "WORLD SIZE": [each.world_size or "-" for each in checkpoints],
            "JOB": [each.job or "-" for each in checkpoints],
            "PATH": [each.path for each in checkpoints],
            "NOTE": [_note(each) for each in checkpoints],
        }
        print_table(columns)
    else:
        print_message(f"{arguments.name} has no checkpoint of a Session or a callback")


def _age(moment: datetime) -> str:
    return short_duration(max((datetime.now(timezone.utc) - moment).total_seconds(), 0))


def _note(checkpoint: Checkpoint) -> str:
    notes = (
        checkpoint.resumes and "resumes from here",
        checkpoint.milestone and "milestone",
        checkpoint.damage and f"damaged: {checkpoint.damage}",
    )
    return ", ".join(note for note in notes if note)


def add_tensorboard_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    parser.add_argument("--port", type=whole_number, help="0 for any (default: 6006 if it is free)")


def execute_tensorboard(arguments: Namespace) -> None:
    client = connect(arguments)
    client.forward_tensorboard(arguments.name, lambda url: print(url, flush=True), port=arguments.port)


add_logviewer_flags = add_job_name


def execute_logviewer(arguments: Namespace) -> None:
    print(f"Your LogViewer will be available on:\n{connect(arguments).log_viewer(arguments.name)}")
