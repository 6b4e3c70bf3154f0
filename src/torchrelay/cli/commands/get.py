from argparse import ArgumentParser, Namespace

from torchrelay.cli import views
from torchrelay.cli.arguments import add_output_flag, connect
from torchrelay.cli.output import print_data

SUMMARY = "show a job and its pods"
EXAMPLE = "get digits"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME")
    add_output_flag(parser)


def execute(arguments: Namespace) -> None:
    job = connect(arguments).get(arguments.name)
    if arguments.output == "wide":
        views.print_job(job)
    else:
        print_data(views.job_data(job), arguments.output)
