"""Flags that several commands share, and the client that the global flags select."""

import argparse
from collections.abc import Callable
from typing import Any

from torchrelay.cli.render.output import PROGRAM, print_message
from torchrelay.client import Client
from torchrelay.client.kubernetes.backend import KubernetesBackend
from torchrelay.model.errors import TorchrelayError
from torchrelay.protocol.units import parse_duration

FORMATS = ["wide", "json", "yaml"]


def connect(
    arguments: argparse.Namespace, *, local: bool | None = None, notify: Callable[[str], None] | None = None
) -> Client:
    if arguments.local and (arguments.config or arguments.context):
        raise TorchrelayError("--local excludes --config and --context; give one or the other")
    for flag in ("pprof", "trace", "helm_binary"):
        if getattr(arguments, flag):
            print_message(f"--{flag.replace('_', '-')} is about Arena's own program, and has no effect")
    return Client(
        local=arguments.local if local is None else local,
        kubeconfig=arguments.config or None,
        context=arguments.context or None,
        namespace=arguments.namespace or None,
        arena_namespace=arguments.arena_namespace or "arena-system",
        notify=notify or notifier(arguments),
    )


def notifier(arguments: argparse.Namespace) -> Callable[[str], None]:
    """Return the function that prints notes and warnings, unless --loglevel hides them."""
    return (lambda _: None) if arguments.loglevel == "error" else print_message


def connect_to_cluster(arguments: argparse.Namespace) -> KubernetesBackend:
    if arguments.local:
        raise TorchrelayError("this command is for a cluster, and local jobs do not need it; drop --local")
    backend = connect(arguments, local=False).backend
    assert isinstance(backend, KubernetesBackend)
    return backend


def backend_flags(arguments: argparse.Namespace, *, namespace: bool = True) -> list[str]:
    """Return the flags that another command needs to find the same jobs. kubectl accepts a cluster's too."""
    given = {
        "-n": namespace and arguments.namespace,
        "--kubeconfig": arguments.config,
        "--context": arguments.context,
    }
    words = [word for flag, value in given.items() if value for word in (flag, value)]
    return words + ["--local"] * bool(arguments.local)


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 2")
    return int(text)


def positive_number(text: str) -> int:
    if whole_number(text) == 0:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def assignment(text: str) -> tuple[str, str]:
    """Split KEY=VALUE at the first `=`. The value may contain commas and more `=`."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    return key, value


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", choices=FORMATS, default="wide", help="default: wide")


def add_type_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-T", "--type", type=job_type, help="pytorchjob, which is the only type")


def job_type(text: str) -> str:
    if text.lower() not in ("", "pytorchjob", "pytorch", "py"):
        raise argparse.ArgumentTypeError(f"{text!r} jobs are not supported; only pytorchjob is")
    return "pytorchjob"


def add_all_namespaces_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-A", "--all-namespaces", "--allNamespaces", action="store_true", help="include every namespace"
    )


def add_job_name(parser: argparse.ArgumentParser, dest: str = "name", **settings: Any) -> None:
    """Add the NAME argument, with shell completion, and Arena's --type."""
    parser.add_argument(dest, metavar="NAME", **settings).completer = _job_names  # type: ignore[attr-defined]
    add_type_flag(parser)


def add_job_choice(parser: argparse.ArgumentParser) -> None:
    add_job_name(parser, "words", nargs="*")
    parser.add_argument(
        "-l", "--selector", action="append", help="the jobs with these labels, such as sweep=lr, and no NAME"
    )


def chosen_selector(arguments: argparse.Namespace, *, required_by: str = "") -> str | None:
    """Return the label selector, or None if jobs are chosen by name.

    `required_by` names a command that needs one or the other.
    """
    if arguments.words and arguments.selector:
        raise TorchrelayError("jobs are chosen by name or by -l; give one or the other")
    if required_by and not (arguments.words or arguments.selector):
        raise TorchrelayError(f"NAME or -l is required; see '{PROGRAM} {required_by} --help'")
    return ",".join(arguments.selector) if arguments.selector else None


def add_container_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--instance", metavar="POD", help="default: the Master, or Worker 0")
    parser.add_argument("-c", "--container", help="default: pytorch")


def _job_names(parsed_args: argparse.Namespace, **_: object) -> list[str]:
    """Return the job names for shell completion."""
    parsed_args.loglevel = "error"
    try:
        return [job.name for job in connect(parsed_args).list(tensorboards=False)]
    except TorchrelayError:
        return []
