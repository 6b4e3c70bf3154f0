"""What several commands make of their arguments."""

import argparse

from torchrelay.cli.output import complain
from torchrelay.client import Client
from torchrelay.client.cluster import Cluster
from torchrelay.model.duration import parse_duration
from torchrelay.model.errors import TorchrelayError


def connect(arguments: argparse.Namespace, *, local: bool | None = None) -> Client:
    if arguments.local and (arguments.config or arguments.context):
        raise TorchrelayError("--local excludes --config and --context; give one or the other")
    return Client(
        local=arguments.local if local is None else local,
        kubeconfig=arguments.config or None,
        context=arguments.context or None,
        namespace=arguments.namespace or None,
        notify=(lambda _: None) if arguments.loglevel == "error" else complain,
    )


def connect_to_cluster(arguments: argparse.Namespace) -> Cluster:
    if arguments.local:
        raise TorchrelayError("this command is for a cluster, and local jobs do not need it; drop --local")
    place = connect(arguments, local=False).place
    assert isinstance(place, Cluster)
    return place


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
    """Split at the first `=` only: the rest is the user's, commas and all."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form KEY=VALUE")
    return key, value


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", choices=["wide", "json", "yaml"], default="wide", help="default: wide"
    )
