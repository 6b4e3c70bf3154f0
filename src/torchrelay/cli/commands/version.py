from argparse import ArgumentParser, Namespace
from importlib.metadata import version


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--short", action="store_true", help="the number alone")


def execute(arguments: Namespace) -> None:
    print(version("torchrelay") if arguments.short else f"torchrelay {version('torchrelay')}")
