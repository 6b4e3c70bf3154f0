"""Exit a fork with all the visible effects of interpreter shutdown, but without unloading torch."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
from contextlib import suppress
from itertools import takewhile
from types import FunctionType, GeneratorType
from typing import Any, Callable, NoReturn

from torchrelay.agent.forkserver import finder

_FLUSH_FAILED = 120


class Teardown:
    """Finalises what the program created. Create it before the program runs."""

    def __init__(self) -> None:
        self._inherited = set(sys.modules)
        self._boundary: list[None] = []
        """Among frozen objects, the fork server's come before this one and the program's after it."""
        self._inherited_objects: dict[int, Any] = {}
        gc.freeze()
        self._unfrozen: list[None] = []

    def exit(self, code: int) -> NoReturn:
        """Run exit handlers and finalisers, flush files, and exit. A negative code is a signal to die of."""
        try:
            if threading := sys.modules.get("threading"):
                threading._shutdown()  # Waits for threads that are no daemons.
        except BaseException as error:
            sys.__excepthook__(type(error), error, None)
        atexit._run_exitfuncs()
        if not _flush_standard_streams() and code >= 0:
            code = _FLUSH_FAILED
        _stop_daemon_threads()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        self._finalise_objects()
        _flush_standard_streams()
        if ctypes := sys.modules.get("ctypes"):
            ctypes.CDLL(None).fflush(None)
        if code < 0:
            signal.signal(-code, signal.SIG_DFL)
            os.kill(os.getpid(), -code)
        os._exit(code & 0xFF)

    def _finalise_objects(self) -> None:
        # The collector may close a file before the buffer above it.
        _flush(self._objects())
        self._release_program()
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
        """Return the objects that the program created. Those of the fork server are frozen."""
        objects = gc.get_objects()
        if id(self._unfrozen) not in map(id, objects):  # The program has frozen its own.
            gc.freeze()
            gc.unfreeze()
            objects = gc.get_objects()
            older = takewhile(lambda each: each is not self._boundary, objects)
            self._inherited_objects = {id(each): each for each in older}
        return [each for each in objects if id(each) not in self._inherited_objects]

    def _release_program(self) -> None:
        sys.last_type = sys.last_value = sys.last_traceback = None
        files = {name: finder.file_of(sys.modules.get(name)) for name in set(sys.modules) - self._inherited}
        own = [name for name, file in files.items() if file and not finder.is_installed_file(file)]
        for name in ("__main__", "__mp_main__", *own):
            sys.modules.pop(name, None)


def _flush_standard_streams() -> bool:
    """Flush stdout and stderr, and return whether that succeeded."""
    is_fine = True
    for stream in (getattr(sys, "stdout", None), getattr(sys, "stderr", None)):
        try:
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
        except Exception:
            is_fine = False
    return is_fine


def _stop_daemon_threads() -> None:
    """Raise SystemExit in each daemon thread. Halting one instead could leave a file locked for ever."""
    threading: Any = sys.modules.get("threading")
    if not threading or threading.active_count() == 1:
        return
    threading.excepthook = lambda _: None
    with suppress(Exception):  # A Python may be built without ctypes.
        import ctypes

        for thread in threading.enumerate():
            if thread.daemon and not isinstance(thread, threading._DummyThread):  # Those are C code's.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit)
                )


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
