"""End a fork with all that a program can observe of an interpreter's exit, but without unloading torch."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
from contextlib import suppress
from types import FunctionType, GeneratorType
from typing import Any, NoReturn

_FLUSH_FAILED = 120


class Teardown:
    """Make it before the program runs."""

    def exit(self, code: int) -> NoReturn:
        """A negative code is a signal to die of."""
        try:
            if threading := sys.modules.get("threading"):
                threading._shutdown()  # Waits for threads that are no daemons.
        except BaseException as error:
            sys.__excepthook__(type(error), error, None)
        atexit._run_exitfuncs()
        self._finalise_objects()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            try:
                if stream and not getattr(stream, "closed", False):
                    stream.flush()
            except Exception:
                code = code or _FLUSH_FAILED
        if ctypes := sys.modules.get("ctypes"):
            ctypes.CDLL(None).fflush(None)
        if code < 0:
            signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code & 0xFF)

    def _finalise_objects(self) -> None:
        """The template's objects are frozen, so the collector lists just those that the program made."""
        gc.disable()
        objects = gc.get_objects()
        if not any(each is self for each in objects):  # The program has frozen its own.
            gc.unfreeze()
            objects = gc.get_objects()
        turns = {kind: _turn_of(kind) for kind in set(map(type, objects))}
        mortal = [each for each in objects if turns[type(each)]]
        for each in sorted(mortal, key=lambda each: turns[type(each)]):
            with suppress(Exception):
                _finalise(each)


def _turn_of(kind: type) -> int:
    """Whoever writes through another goes before it. 0 if there is nothing to do."""
    bases = type.mro(kind) if kind is type else kind.__mro__
    if kind is GeneratorType or any(isinstance(vars(base).get("__del__"), FunctionType) for base in bases):
        return 1
    if io.TextIOWrapper in bases:
        return 2
    if io.BufferedWriter in bases or io.BufferedRandom in bases:
        return 4
    return 3 if io.IOBase in bases else 0  # Such as a GzipFile, which has an ending to write.


def _finalise(each: Any) -> None:
    if isinstance(each, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
        if each.writable():
            each.flush()
    else:
        each.__del__()
