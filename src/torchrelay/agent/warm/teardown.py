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
from typing import Any, Callable, NoReturn

from torchrelay.agent.warm import places

_FLUSH_FAILED = 120


class Teardown:
    """Make it before the program runs."""

    def __init__(self) -> None:
        self._inherited = set(sys.modules)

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
        # The collector may close a file before the buffer above it.
        _flush(self._objects())
        self._let_go_of_the_program()
        gc.collect()
        # Still held by a library or a thread. The interpreter would get at these by unloading everything.
        survivors = self._objects()
        for each in _select(survivors, _has_finaliser):
            _finalise(each)
        _flush(survivors)
        for each in _select(survivors, lambda kind: io.IOBase in kind.__mro__ and not _has_finaliser(kind)):
            _finalise(each)  # Such as a GzipFile, which has an ending to write.
        _flush(survivors)

    def _objects(self) -> list[Any]:
        """The template's are frozen, so the collector lists just those that the program made."""
        objects = gc.get_objects()
        if id(self) not in map(id, objects):  # The program has frozen its own.
            gc.unfreeze()
            return gc.get_objects()
        return objects

    def _let_go_of_the_program(self) -> None:
        sys.last_type = sys.last_value = sys.last_traceback = None
        files = {name: places.file_of(sys.modules.get(name)) for name in set(sys.modules) - self._inherited}
        own = [name for name, file in files.items() if file and not places.is_installed_file(file)]
        for name in ("__main__", "__mp_main__", *own):
            sys.modules.pop(name, None)


def _select(objects: list[Any], wanted: Callable[[type], bool]) -> list[Any]:
    kinds = {id(kind): kind for kind in map(type, objects)}
    chosen = {key for key, kind in kinds.items() if wanted(kind)}
    return [each for each in objects if id(type(each)) in chosen]


def _has_finaliser(kind: type) -> bool:
    return kind is GeneratorType or any(
        type(vars(base).get("__del__")) is FunctionType for base in kind.__mro__
    )


def _finalise(each: Any) -> None:
    with suppress(Exception):
        each.__del__()


def _flush(objects: list[Any]) -> None:
    buffering = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    for file in _select(objects, lambda kind: issubclass(kind, buffering)):
        with suppress(Exception):
            if file.writable():  # Flushing a reader would wait for a thread that is reading.
                file.flush()
