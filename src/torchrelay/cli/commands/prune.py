from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import add_all_namespaces_flag, connect, duration
from torchrelay.model.units import short_duration


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-s",
        "--since",
        metavar="DURATION",
        type=duration,
        required=True,
        help="created at least this long ago",
    )
    add_all_namespaces_flag(parser)


def execute(arguments: Namespace) -> None:
    for job in connect(arguments).prune(arguments.since, all_namespaces=arguments.all_namespaces):
        print(f"Delete pytorchjob {job.name} with Age {short_duration(job.age)}", flush=True)
