from argparse import ArgumentParser, Namespace

from torchrelay.cli import views
from torchrelay.cli.arguments import add_output_flag, connect
from torchrelay.cli.output import print_data

SUMMARY = "list jobs, newest first"
EXAMPLE = "list -A -o json"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-A", "--all-namespaces", action="store_true", help="the jobs of every namespace")
    add_output_flag(parser)


def execute(arguments: Namespace) -> None:
    jobs = connect(arguments).list(all_namespaces=arguments.all_namespaces)
    if arguments.output == "wide":
        views.print_jobs(jobs, with_namespace=arguments.all_namespaces)
    else:
        print_data([views.job_data(job) for job in jobs], arguments.output)
