"""Turn a child of the fork server into a rank that behaves as if it had started cold."""

from __future__ import annotations

import atexit
import builtins
import gc
import io
import os
import runpy
import signal
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import FunctionType, GeneratorType, ModuleType
from typing import Any, Callable, NoReturn

from torchrelay.agent import processes
from torchrelay.agent.forkserver import finder, process_state
from torchrelay.agent.rank import (
    Program,
    RankDirectory,
    modules,
    overwrites,  # noqa: F401 (or else every restarted rank would compile it from the bundle)
)
from torchrelay.agent.rank.hooks import RankHooks
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE

_FLUSH_FAILED = 120


def become_rank(
    program: Program,
    own_modules: dict[str, ModuleType],
    words: list[str],
    arguments: list[str],
    variables: dict[str, str],
) -> NoReturn:
    """Set up this fork's environment, streams and hooks, run the program, and exit."""
    os.setsid()
    processes.die_with_parent()
    teardown = Teardown()
    os.environ.update(variables)
    directory = RankDirectory(Path(variables[PROGRESS_VARIABLE]).parent)
    for stream, pipe in ((1, directory.stdout), (2, directory.stderr)):
        file = os.open(pipe, os.O_WRONLY)
        os.dup2(file, stream)
        os.close(file)
    process_state.renew()
    with modules.importing_from(own_modules):
        hooks = RankHooks()
    hooks.register_as_rank()
    _replace_main(program, words, arguments)
    teardown.exit(_run_to_exit_code(program, hooks))


def _run_to_exit_code(program: Program, hooks: RankHooks) -> int:
    """Run the program, and return its exit code, or minus the signal to die of."""
    error = _run(program)
    if error is None or isinstance(error, SystemExit):
        return _exit_code(error)
    if request := _print_uncaught(error):
        return _exit_code(request)
    hooks.report_exception(error)
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _replace_main(program: Program, words: list[str], arguments: list[str]) -> None:
    sys.argv[1:] = arguments
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = words
    sys.path[:0] = finder.first_path_entries(program)
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    for name in ("__main__", "__mp_main__"):  # The second is multiprocessing's alias.
        if name in sys.modules:
            sys.modules[name] = main


def _run(program: Program) -> BaseException | None:
    """Run the program as `__main__`. Return what it raised, without our frames in the traceback."""
    try:
        if program.is_module:
            vars(runpy)["_run_module_as_main"](program.target)  # What `python -m` calls.
        else:
            main = sys.modules["__main__"]
            is_absolute = sys.version_info[:2] > (3, 8)
            file = os.path.join(Path.cwd(), program.target) if is_absolute else program.target  # noqa: PTH118
            vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
            exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))
    except BaseException as error:
        return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    return None


def _exit_code(request: SystemExit | None) -> int:
    if request is None or request.code is None:
        return 0
    if isinstance(request.code, int):
        return request.code & 0xFF
    print(request.code, file=sys.stderr)
    return 1


def _print_uncaught(error: BaseException) -> SystemExit | None:
    """Call `sys.excepthook`, and return the SystemExit that it raised, if any."""
    details = (type(error), error, error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = details
    try:
        sys.excepthook(*details)
    except SystemExit as request:
        return request
    except BaseException:
        sys.__excepthook__(*details)
    return None


class Teardown:
    """Exits as the interpreter would, but without unloading torch. Create it before the program runs."""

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
