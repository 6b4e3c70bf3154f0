"""The command line. Each command parses, calls the client and shows the result."""

import os
import sys
from collections.abc import Sequence

from torchrelay.cli.output import complain
from torchrelay.cli.parser import build_parser
from torchrelay.model.errors import TorchrelayError, WaitTimeout

TIMED_OUT = 124
INTERRUPTED = 130
_READER_GONE = 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = build_parser().parse_args(argv)
        code: int = arguments.execute(arguments) or 0
        sys.stdout.flush()
    except TorchrelayError as error:
        complain(f"error: {error}")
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
