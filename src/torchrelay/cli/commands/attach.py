from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import add_container_flags, add_job_name, add_type_flag, connect


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    parser.add_argument(
        "words", metavar="CMD", nargs="*", default=[], help="default: sh; put -- before its flags"
    )
    add_type_flag(parser)
    add_container_flags(parser)


def execute(arguments: Namespace) -> int:
    return connect(arguments).attach(
        arguments.name, arguments.words or ["sh"], instance=arguments.instance, container=arguments.container
    )
