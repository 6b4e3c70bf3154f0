"""The command line. Each command parses its flags, calls the client and prints the result."""

import gc
import io
import os
import sys
from collections.abc import Sequence

from torchrelay.cli.parser import parse
from torchrelay.cli.render.output import print_error, print_message
from torchrelay.model.errors import InvalidArguments, TorchrelayError, WaitTimeout

TIMED_OUT = 124
INTERRUPTED = 130
_READER_GONE = 141


def start() -> None:
    """Run the `torchrelay` or `arena` program, and exit with its code."""
    # Modules and a long listing's dicts are not garbage, so frequent collections only cost time.
    gc.set_threshold(100_000)
    # Manifests are UTF-8 whatever the locale, which may lack the letters of a user's text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)

    code = main(sys.argv[1:])
    # Output is flushed and nothing else is held, so there is no need to take the interpreter apart.
    os._exit(code)


def main(argv: Sequence[str]) -> int:
    """Run one command, and turn its result or its error into an exit code."""
    try:
        try:
            arguments = parse(argv)
            code: int = arguments.execute(arguments) or 0
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except TorchrelayError as error:
        for problem in error.problems if isinstance(error, InvalidArguments) else [error]:
            print_error(problem)
        return TIMED_OUT if isinstance(error, WaitTimeout) else 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        # Python flushes once more at exit, and would fail again then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _READER_GONE
        print_message(
            f"error: cannot use {error.filename or 'the output'} ({error.strerror}); fix that and try again"
        )
        return 1
    return code
