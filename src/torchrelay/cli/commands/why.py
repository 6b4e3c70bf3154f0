import shlex
from argparse import ArgumentParser, Namespace

from msgspec.structs import replace

from torchrelay.cli.arguments import add_job_name, add_output_flag, add_type_flag, backend_flags, connect
from torchrelay.cli.output import PROGRAM, print_data
from torchrelay.model.text import printable


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    add_output_flag(parser)


def execute(arguments: Namespace) -> None:
    answer = connect(arguments).why(arguments.name)
    answer = replace(answer, command=_with_backend_flags(answer.command, arguments))
    if arguments.output != "wide":
        return print_data(answer, arguments.output)
    lines = [answer.summary, *(f"  {line}" for line in answer.evidence)]
    if answer.advice:
        lines.append(f"Next: {answer.advice}")
    if answer.command:
        lines.append(f"  $ {shlex.join(answer.command)}")
    return print(*map(printable, lines), sep="\n")


def _with_backend_flags(command: tuple[str, ...], arguments: Namespace) -> tuple[str, ...]:
    """So that it can be pasted."""
    if not command:
        return ()
    if command[0] != "torchrelay":  # kubectl's commands have their namespace already.
        return *command, *backend_flags(arguments, namespace=False)
    # To `install`, -n would mean where the operator goes.
    return PROGRAM, *command[1:], *backend_flags(arguments, namespace=command[1] != "install")
