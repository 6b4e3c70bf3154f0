"""The commands that explain a job: `why`, `history` and `stacks`."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from msgspec.structs import replace

from torchrelay.cli.arguments import add_job_name, add_output_flag, backend_flags, connect
from torchrelay.cli.render.history_text import Screen, print_history
from torchrelay.cli.render.output import PROGRAM, print_data, write_bytes
from torchrelay.explain.history_view import as_data
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.safe_text import printable


def add_why_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_output_flag(parser)


def execute_why(arguments: Namespace) -> None:
    answer = connect(arguments).why(arguments.name)
    answer = replace(answer, command=with_backend_flags(answer.command, arguments))
    if arguments.output != "wide":
        return print_data(answer, arguments.output)
    lines = [answer.summary, *(f"  {line}" for line in answer.evidence)]
    if answer.advice:
        lines.append(f"Next: {answer.advice}")
    if answer.command:
        lines.append(f"  $ {shlex.join(answer.command)}")
    return print(*map(printable, lines), sep="\n")


def with_backend_flags(command: tuple[str, ...], arguments: Namespace) -> tuple[str, ...]:
    """Add this command's backend flags to a suggested command, so that it can be pasted."""
    if not command:
        return ()
    if command[0] != "torchrelay":  # kubectl's commands have their namespace already.
        return *command, *backend_flags(arguments, namespace=False)
    # To `install`, -n would mean where the operator goes.
    return PROGRAM, *command[1:], *backend_flags(arguments, namespace=command[1] != "install")


def add_history_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_output_flag(parser)
    parser.add_argument(
        "--html",
        type=_file_name,
        metavar="FILE",
        help="write it as one page, with stacks and logs; - is standard output",
    )


def execute_history(arguments: Namespace) -> None:
    if arguments.html == "-" and arguments.output != "wide":
        raise TorchrelayError(f"--html - and -o {arguments.output} both print; give --html a file")
    history = connect(arguments).history(arguments.name)
    if arguments.html:
        from torchrelay.ui.history_page import render, save

        page = render(history).encode()
        if arguments.html == "-":
            return write_bytes(page)
        save(page, arguments.html)
    if arguments.output != "wide":
        return print_data(as_data(history), arguments.output)
    if arguments.html:
        # What is no file may be this very output.
        return print(f"wrote {printable(arguments.html)}") if Path(arguments.html).is_file() else None
    return print_history(history, Screen.of_stdout())


def _file_name(text: str) -> str:
    if not text:
        raise ArgumentTypeError("needs a file's name, such as history.html")
    return text


def add_stacks_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_output_flag(parser)
    parser.add_argument("-i", "--instance", metavar="POD", help="default: all")


def execute_stacks(arguments: Namespace) -> int:
    stacks = connect(arguments).stacks(arguments.name, instance=arguments.instance)
    if arguments.output != "wide":
        print_data(stacks, arguments.output)
    for stack in stacks if arguments.output == "wide" else ():
        where = f"pod {stack.pod} on {stack.node}"
        who = where if stack.rank is None else f"rank {stack.rank} in {where}"
        print(printable(f"{who} {stack.problem}" if stack.problem else f"{who}:"))
        print(*(f"  {printable(line)}\n" for line in stack.text.splitlines()), sep="")
    return 0 if any(stack.rank is not None for stack in stacks) else 1
