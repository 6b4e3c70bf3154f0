"""Work out from the job's command what each rank runs, and whether it can start warm."""

from __future__ import annotations

import re
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchrelay.agent.command import launchers, shell
from torchrelay.agent.rank import ATTEMPT_VARIABLES, Program
from torchrelay.protocol.launch import TORCHRUN_VARIABLES, placeholder

_PYTHON_OPTION = re.compile(r"-[uBOsqbP]+|-[WX].+")
_NOT_PYTHON = "the command is not a plain `python SCRIPT`, `python -m MODULE` or `torchrun`"


@dataclass(frozen=True)
class RankCommand:
    """A parsed command, with any shell and torchrun taken out."""

    words: list[str]
    """The command line of a cold rank."""
    program: Program | None = None
    """The same as a Python program, if the fork server can run it."""
    cold_reason: str = ""
    assigned: dict[str, str] = field(default_factory=dict)
    directory: str = ""
    nproc_per_node: str = ""
    """From the launcher that the agent replaces."""
    arguments: list[str] = field(default_factory=list)
    """The program's arguments, with which `words` ends."""
    local_rank_flag: str = ""
    """The flag that torch.distributed.launch puts before the arguments."""
    runs_launcher: bool = False
    """Whether the command starts the pod's ranks itself, and so runs only once."""
    replaces_launcher: bool = False

    def python(self, environment: dict[str, str]) -> str:
        """Return the Python that trains, which on a user's own machine need not be the agent's."""
        if self.program:
            python = self.program.interpreter[0]
            return str(Path(self.directory, python).absolute()) if "/" in python else python
        found = (shutil.which(name, path=environment.get("PATH")) for name in ("python", "python3"))
        return next(filter(None, found), sys.executable)

    def words_for(self, local_rank: int) -> list[str]:
        return [*self.words[: len(self.words) - len(self.arguments)], *self.arguments_for(local_rank)]

    def arguments_for(self, local_rank: int) -> list[str]:
        flag = [f"{self.local_rank_flag}={local_rank}"] if self.local_rank_flag else []
        return [*flag, *self.arguments]


def parse_command(
    words: list[str], environment: dict[str, str], *, needs_launcher: bool = False
) -> RankCommand:
    """Parse a container's command. With `needs_launcher`, any but torchrun runs once, like a launcher."""
    command = _parse(words, environment)
    return (
        replace(command, runs_launcher=True) if needs_launcher and not command.replaces_launcher else command
    )


def _parse(words: list[str], environment: dict[str, str]) -> RankCommand:
    reason = _NOT_PYTHON
    try:
        if command := _recognise(_unwrap(words, environment), environment):
            return command
    except shell.NeedsShell:
        reason = "the command needs a shell"
    except launchers.UnsupportedOption as error:
        return RankCommand(words, cold_reason=str(error), runs_launcher=True)
    if launcher := launchers.find_launcher(words, environment):
        return RankCommand(words, cold_reason=f"the command runs {launcher} itself", runs_launcher=True)
    return RankCommand(words, cold_reason=reason)


def _unwrap(words: list[str], environment: dict[str, str]) -> shell.SimpleCommand:
    simple = shell.SimpleCommand(words, {}, "")
    is_shell = Path(words[0]).name in ("sh", "bash", "dash", "ash")
    if is_shell and len(words) > 2 and re.fullmatch(r"-[eu]*c[eu]*", words[1]):
        if "BASH_ENV" in environment and Path(words[0]).name == "bash":
            raise shell.NeedsShell
        changing = {*ATTEMPT_VARIABLES, *TORCHRUN_VARIABLES}
        known = {name: value for name, value in environment.items() if name not in changing}
        simple = shell.simplify(words[2], {**known, "PWD": str(Path.cwd())}, words[4:])
        if any(
            placeholder(name) in value for name in TORCHRUN_VARIABLES for value in simple.assigned.values()
        ):
            raise shell.NeedsShell
    return simple


def _recognise(simple: shell.SimpleCommand, environment: dict[str, str]) -> RankCommand | None:
    variables = {**environment, **simple.assigned}
    first, *rest = simple.words
    executable = str(Path(simple.directory or Path.cwd(), first)) if "/" in first else first
    program = python_program(simple.words) or _console_script(executable, rest, variables)
    if Path(first).name == "torchrun":
        python = launchers.python_of(executable, variables.get("PATH"))
        command = _replace_launcher(python, rest, variables, legacy=False)
    elif program and _is_torchrun(program):
        legacy = program.target == launchers.LEGACY_MODULE
        command = _replace_launcher(first, program.arguments, variables, legacy=legacy)
    elif program and not launchers.find_launcher(simple.words, variables):
        if ATTEMPT_VARIABLES.intersection(simple.assigned):
            raise shell.NeedsShell
        command = RankCommand(simple.words, program, arguments=program.arguments)
    else:
        return None
    if any(shell.UNKNOWN in word for word in (*command.words, command.nproc_per_node)):
        raise shell.NeedsShell
    return replace(command, assigned=simple.assigned, directory=simple.directory)


def _is_torchrun(program: Program) -> bool:
    if program.is_module:
        return program.target in launchers.TORCHRUN_MODULES
    return Path(program.target).name == "torchrun"


def _console_script(executable: str, arguments: list[str], variables: dict[str, str]) -> Program | None:
    """Return the program if it is a script whose first line names Python, as those from pip do."""
    file = shutil.which(executable, path=variables.get("PATH"))
    interpreter = launchers.interpreter_of(file) if file else []
    return (
        python_program([*interpreter, str(Path(file).absolute()), *arguments])
        if file and interpreter
        else None
    )


def python_program(words: list[str]) -> Program | None:
    if not launchers.PYTHON.fullmatch(Path(words[0]).name):
        return None
    position = 1
    while position < len(words):
        word = words[position]
        if word == "-m" and position + 1 < len(words):
            return Program(words[:position], words[position + 1], True, words[position + 2 :])
        if word.startswith("-m") and word != "-m":
            return Program(words[:position], word[2:], True, words[position + 1 :])
        if not word.startswith("-"):
            return Program(words[:position], word, False, words[position + 1 :])
        if word not in ("-W", "-X") and not _PYTHON_OPTION.fullmatch(word):
            break
        position += 2 if word in ("-W", "-X") else 1
    return None


def _replace_launcher(
    python: str, words: list[str], variables: dict[str, str], *, legacy: bool
) -> RankCommand:
    flags, target, arguments = launchers.parse_torchrun(words, variables)
    if "no-python" in flags:
        command = RankCommand([target, *arguments], cold_reason="torchrun's --no-python runs another program")
    else:
        interpreter = [variables.get("PYTHON_EXEC", python), "-u"]
        program = Program(interpreter, target, "module" in flags, arguments)
        command = RankCommand([*interpreter, *["-m"] * program.is_module, target, *arguments], program)
    passes_rank = legacy and "use-env" not in flags
    return replace(
        command,
        nproc_per_node=flags.get("nproc-per-node", ""),
        local_rank_flag=launchers.local_rank_flag(python, variables.get("PATH")) if passes_rank else "",
        arguments=arguments,
        replaces_launcher=True,
    )
