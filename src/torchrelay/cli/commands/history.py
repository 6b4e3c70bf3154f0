from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from torchrelay.cli.arguments import add_job_name, add_output_flag, add_type_flag, connect
from torchrelay.cli.output import print_data, write_bytes
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.text import printable


def add_flags(parser: ArgumentParser) -> None:
    add_job_name(parser)
    add_type_flag(parser)
    add_output_flag(parser)
    parser.add_argument(
        "--html",
        type=_file_name,
        metavar="FILE",
        help="write it as one page, with stacks and logs; - is standard output",
    )


def execute(arguments: Namespace) -> None:
    from torchrelay.cli.history.data import as_data
    from torchrelay.cli.history.screen import Screen
    from torchrelay.cli.history.terminal import print_history

    if arguments.html == "-" and arguments.output != "wide":
        raise TorchrelayError(f"--html - and -o {arguments.output} both print; give --html a file")
    history = connect(arguments).history(arguments.name)
    if arguments.html:
        from torchrelay.cli.history.page import render
        from torchrelay.cli.history.saving import save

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
