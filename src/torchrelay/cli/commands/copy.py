import signal
from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import add_type_flag, connect
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.text import printable
from torchrelay.model.validation import is_dns_name


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="NAME[:PATH]", help="default: the job's output, where a relative PATH starts too"
    )
    parser.add_argument("destination", metavar="DEST", help="a new path, or a folder to copy into")
    add_type_flag(parser)
    parser.add_argument("-i", "--instance", metavar="POD", help="default: the Master, or Worker 0")


def execute(arguments: Namespace) -> None:
    name, _, path = arguments.source.partition(":")
    if not is_dns_name(name):
        raise TorchrelayError(
            f"{name!r} is no job's name, and only copies from a job are made; write NAME:PATH DEST"
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that what is half-made is removed.
    copied = connect(arguments).copy(name, path, arguments.destination, instance=arguments.instance)
    print(printable(str(copied)))
