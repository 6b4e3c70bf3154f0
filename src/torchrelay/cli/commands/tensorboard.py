from argparse import ArgumentParser, Namespace

from torchrelay.cli.arguments import add_job_name, add_type_flag, connect, whole_number


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    parser.add_argument("--port", type=whole_number, help="0 for any (default: 6006 if it is free)")


def execute(arguments: Namespace) -> None:
    client = connect(arguments)
    client.forward_tensorboard(arguments.name, lambda url: print(url, flush=True), port=arguments.port)
