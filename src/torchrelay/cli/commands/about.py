"""The `completion` and `version` commands."""

from argparse import ArgumentParser, Namespace
from importlib.metadata import version

from torchrelay.cli.render.output import PROGRAM


def add_completion_flags(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish", "powershell"])


def execute_completion(arguments: Namespace) -> None:
    from argcomplete.shell_integration import shellcode

    print(shellcode([PROGRAM], shell=arguments.shell))


def add_version_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--short", action="store_true", help="print only the number")


def execute_version(arguments: Namespace) -> None:
    print(version("torchrelay") if arguments.short else f"torchrelay {version('torchrelay')}")
