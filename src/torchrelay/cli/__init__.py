"""The command line. Each command parses, calls the client and shows the result."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from types import SimpleNamespace

from torchrelay.cli.parser import parse
from torchrelay.cli.render.output import print_message
from torchrelay.model.errors import InvalidArguments, TorchrelayError, WaitTimeout

TIMED_OUT = 124
INTERRUPTED = 130
_READER_GONE = 141


def start() -> None:
    """The `torchrelay` and `arena` programs. Starting and ending Python is most of a short command's time."""
    # What is loaded at the start is no garbage, and a long list's dicts are not either.
    gc.set_threshold(100_000)
    # msgspec loads uuid, which loads all of `platform` only to ask whether this is Linux.
    if sys.platform == "linux" and sys.version_info < (3, 13) and "platform" not in sys.modules:
        sys.modules["platform"] = SimpleNamespace(system=lambda: "Linux")  # type: ignore[assignment]
        try:
            import uuid  # noqa: F401
        finally:
            del sys.modules["platform"]
    # msgspec loads typing_extensions if it is installed, and with it `inspect`. None of our types needs it.
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        try:
            import msgspec  # noqa: F401
        finally:
            del sys.modules["typing_extensions"]

    # Manifests are UTF-8 whatever the locale, which may lack the letters of a user's text.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)

    code = main(sys.argv[1:])
    # Output is flushed and nothing else is held, so there is no need to take the interpreter apart.
    os._exit(code)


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
            print_message(f"error: {problem}")
        return TIMED_OUT if isinstance(error, WaitTimeout) else 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        # Python flushes once more at exit, and would fail again then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _READER_GONE
        print_message(
            f"error: cannot use {error.filename or 'the output'} ({error.strerror}); mend that and try again"
        )
        return 1
    return code
