"""Run one command, and turn whatever ends it into an exit code."""

import os
import sys
from collections.abc import Sequence

from torchrelay.cli.output import complain
from torchrelay.cli.parser import parse
from torchrelay.model.errors import InvalidArguments, TorchrelayError, WaitTimeout

TIMED_OUT = 124
INTERRUPTED = 130
_READER_GONE = 141


def main(argv: Sequence[str]) -> int:
    try:
        try:
            arguments = parse(argv)
            code: int = arguments.execute(arguments) or 0
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except TorchrelayError as error:
        for problem in error.problems if isinstance(error, InvalidArguments) else [error]:
            complain(f"error: {problem}")
        return TIMED_OUT if isinstance(error, WaitTimeout) else 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        # Python flushes once more at exit, and would fail again then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _READER_GONE
        complain(
            f"error: cannot use {error.filename or 'the output'} ({error.strerror}); mend that and try again"
        )
        return 1
    return code
