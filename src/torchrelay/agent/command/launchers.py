"""Parse torchrun's arguments, so that the agent can replace it, and detect a launcher that it cannot."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

LEGACY_MODULE = "torch.distributed.launch"
TORCHRUN_MODULES = ("torch.distributed.run", LEGACY_MODULE)

_SWITCHES = ("module", "no-python", "standalone", "use-env")
_SWITCH_VARIABLES = {"module": "PET_MODULE", "no-python": "PET_NO_PYTHON"}
# All but the first are about rendezvous and restarts, which the job now does.
_VALUED = (
    "nproc-per-node",
    "nnodes",
    "node-rank",
    "master-addr",
    "master-port",
    "local-addr",
    "rdzv-backend",
    "rdzv-conf",
    "rdzv-endpoint",
    "rdzv-id",
    "max-restarts",
    "monitor-interval",
    "shutdown-timeout",
    "start-method",
)

_MODULE = re.compile(r"torch\.distributed\.(run|launch)|accelerate\.commands\.\w+|deepspeed\.launcher\.\w+")
_SUBCOMMANDS = (("accelerate", "launch"), ("tune", "run"))
_SHELL = re.compile(r"(ba|da|a|z|k)?sh|source|\.")
PYTHON = re.compile(r"python[\d.]*")
_KEYWORD = re.compile(r"[!{]|if|then|elif|else|while|until|do|export|local|readonly|\d*[<>].*")
# These run a later word. So may a variable whose value is unknown.
_WRAPPER = re.compile(
    r"exec|env|time|timeout|nohup|nice|ionice|stdbuf|unbuffer|setsid|numactl|taskset|xargs|sudo|gosu|tini"
    r"|dumb-init|srun|nsys|xvfb-run|uvx?|poetry|pipenv|pdm|hatch|pixi|conda|(micro)?mamba|\$.*"
)
_TOKEN = re.compile(
    r"""#.*|(?P<end>[;&|()`\n])|(?P<word>(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[<>]&|\$\([^()]*\)|[^\s;&|()`])+)"""
)
_QUOTED = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\.)*)"|\\(.)""")
_VARIABLE = re.compile(r"\$(?:(\w+|[@*])|\{(\w+|[@*])(?::?[-=]([^}]*))?\})")
_MAX_TEXTS = 200
"""A limit on the scripts read, since they may call each other in a cycle."""


class UnsupportedOption(Exception):
    """The agent cannot replace this launcher. The message says why."""


class TorchrunArguments(NamedTuple):
    flags: dict[str, str]
    program: str
    arguments: list[str]


def parse_torchrun(words: list[str], variables: dict[str, str]) -> TorchrunArguments:
    """Read the words after the launcher's name as its argparse does.

    Unlike that, this accepts a script's argument that abbreviates several of the launcher's flags.
    """
    flags = {name: "" for name, variable in _SWITCH_VARIABLES.items() if variables.get(variable, "0") != "0"}
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        word = rest.pop(0)
        spelled, has_value, value = word.partition("=")
        start = "module" if spelled == "-m" else spelled[2:].replace("_", "-")
        # argparse takes any unambiguous beginning of a flag.
        names = [name for name in (*_SWITCHES, *_VALUED) if name.startswith(start)]
        if len(names) != 1:
            raise UnsupportedOption(f"only torchrun itself can honour {spelled}")
        flags[names[0]] = rest.pop(0) if names[0] in _VALUED and not has_value and rest else value
    if "--" in rest[:2]:  # argparse drops the first one, if it is next to the script.
        rest.remove("--")
    if not rest:
        raise UnsupportedOption("torchrun is given no script")
    return TorchrunArguments(flags, rest[0], rest[1:])


def python_of(torchrun: str, search_path: str | None) -> str:
    """Return the interpreter that this torchrun would start ranks with."""
    found = shutil.which(torchrun, path=search_path)
    if not found:
        raise UnsupportedOption(f"{torchrun} is not installed")
    beside = shutil.which("python", path=str(Path(found).parent))
    return next(iter(interpreter_of(found)), beside or "python3")


def interpreter_of(script: str) -> list[str]:
    """Return the Python that a script's first line names, with its options, or else nothing."""
    with suppress(OSError), Path(script).open(errors="replace") as file:
        # The first form is how installers write a path that is too long for the second.
        if named := re.match(
            r"""#!(?:/bin/sh\n'''exec' ["']?|\s*(?:\S*/env\s+)?)(\S*python[\d.]*)["']?(?=\s)(.*)""",
            file.read(4096),
        ):
            return [named[1], *named[2].partition('"$0"')[0].split()]
    return []


def local_rank_flag(python: str, search_path: str | None) -> str:
    """Return the local rank flag of `torch.distributed.launch`, whose spelling changed in torch 2."""
    prefix = Path(shutil.which(python, path=search_path) or python).parent.parent
    return "--local_rank" if any(prefix.glob("lib/python*/*-packages/torch-1.*")) else "--local-rank"


def find_launcher(words: list[str], environment: dict[str, str]) -> str:
    """Return the name of the launcher that the command runs, or an empty string."""
    return _LauncherSearch(environment).in_command(words)


class _LauncherSearch:
    def __init__(self, environment: dict[str, str]) -> None:
        self._variables = dict(environment)
        self._directories = [Path()]
        """All that the shell may be in by now, the likeliest first."""
        self._texts_left = _MAX_TEXTS

    def in_command(self, words: list[str]) -> str:
        is_wrapped = False
        for position, word in enumerate(words):
            name, rest = Path(word).name, words[position + 1 :]
            if assignment := re.fullmatch(r"(\w+)=(.*)", word, re.DOTALL):
                self._variables[assignment[1]] = assignment[2]
            elif rest and (launcher := _launcher_name(word, rest)):  # Alone, it is a pattern of `case`.
                return launcher
            elif PYTHON.fullmatch(name):
                return _in_python(rest)
            elif _SHELL.fullmatch(name or word) and not (is_wrapped and word == "."):
                return self._in_shell(rest)
            elif word == "eval":
                return self._in_text(" ".join(rest))
            elif word in ("cd", "pushd") and rest:
                self._directories.insert(0, self._directories[0] / rest[-1])
                break
            elif not _KEYWORD.fullmatch(word):
                if launcher := self._in_script(word, rest, is_certain=False):
                    return launcher
                is_wrapped = is_wrapped or bool(_WRAPPER.fullmatch(name))
                if not is_wrapped or word.endswith((".py", ".sh")) or word in ("pip", "install", "add"):
                    break
        return ""

    def _in_shell(self, words: list[str]) -> str:
        has_text = False
        for position, word in enumerate(words):
            rest = words[position + 1 :]
            if word.startswith(("-", "+")):
                has_text = has_text or bool(re.fullmatch(r"-[a-z]*c[a-z]*", word))
            elif not (position and re.fullmatch(r"[-+][a-z]*o", words[position - 1])):
                if has_text:
                    return self._in_text(word, rest[1:])
                return _launcher_name(word, rest) or self._in_script(word, rest, is_certain=True)
        return ""

    def _in_script(self, word: str, arguments: list[str], *, is_certain: bool) -> str:
        known_part = re.sub(r".*[$)][^/]*/", "", word)  # Of `$(dirname $0)/go.sh`.
        files = [directory / known_part for directory in self._directories]
        for file in (*files, Path(shutil.which(word, path=self._variables.get("PATH")) or "")):
            with suppress(OSError, ValueError):
                if file.is_file():
                    with file.open(errors="replace") as script:
                        text = script.read(64 * 1024)
                    if is_certain or word.endswith(".sh") or re.match(r"#!.*sh\b", text):
                        self._directories.append(file.parent)
                        return self._in_text(text, arguments)
        return ""

    def _in_text(self, text: str, arguments: list[str] | None = None) -> str:
        self._texts_left -= 1
        if self._texts_left < 0:
            return ""
        words: list[str] = []
        for token in _TOKEN.finditer(text.replace("\\\n", "") + "\n"):
            if token["word"]:
                words += self._expand(token["word"], arguments or [])
            elif token["end"]:
                if launcher := self.in_command(words):
                    return launcher
                words = []
        return ""

    def _expand(self, word: str, arguments: list[str]) -> list[str]:
        def value_of(found: re.Match[str]) -> str:
            return self._variables.get(found[1] or found[2]) or found[3] or found[0]

        bare = _QUOTED.sub(lambda found: found[1] or found[2] or found[3] or "", word)
        if bare in ("$@", "${@}", "$*"):
            return arguments
        expanded = _VARIABLE.sub(value_of, bare)
        return expanded.split() if _VARIABLE.fullmatch(word) else [expanded]


def _launcher_name(word: str, rest: list[str]) -> str:
    name = Path(word).name
    is_launcher = name in ("torchrun", "deepspeed") or (name, *rest[:1]) in _SUBCOMMANDS
    return name if is_launcher or _MODULE.fullmatch(word) else ""


def _in_python(words: list[str]) -> str:
    for position, word in enumerate(words):
        if word.startswith("-m") and word != "-m":
            return _launcher_name(word[2:], [])
        if not word.startswith("-") and not (position and words[position - 1] in ("-W", "-X")):
            return _launcher_name(word, words[position + 1 :])
    return ""
