"""Turn a child of the fork server into a rank that behaves as if it had started cold."""

from __future__ import annotations

import builtins
import os
import runpy
import signal
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from torchrelay.agent import processes
from torchrelay.agent.forkserver import finder, process_state
from torchrelay.agent.forkserver.teardown import Teardown
from torchrelay.agent.rank import Program, RankDirectory, modules
from torchrelay.agent.rank.hooks import RankHooks, report_uncaught_exceptions
from torchrelay.protocol.shared_progress import PROGRESS_VARIABLE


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
    report_uncaught_exceptions(hooks)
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
