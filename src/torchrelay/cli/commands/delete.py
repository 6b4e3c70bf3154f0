from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import connect
from torchrelay.cli.output import complain
from torchrelay.model.errors import JobNotFound

SUMMARY = "stop jobs, and remove them with their pods and logs"
EXAMPLE = "delete digits"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("names", metavar="NAME", nargs="+")


def execute(arguments: Namespace) -> int:
    """A missing job fails the command, but does not spare the jobs named after it."""
    client = connect(arguments)
    code = 0
    for name in dict.fromkeys(arguments.names):
        try:
            client.delete(name)
        except JobNotFound as error:
            complain(f"error: {error}")
            code = 1
        else:
            print(f"pytorchjob.kubeflow.org/{name} deleted")
    return code
