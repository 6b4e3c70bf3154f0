"""Parse the command line of torchrun or `torch.distributed.launch`, which the agent replaces."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from typing import NamedTuple

LEGACY_MODULE = "torch.distributed.launch"
MODULES = ("torch.distributed.run", LEGACY_MODULE)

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


class UnsupportedOption(Exception):
    """The agent cannot replace this launcher. The message says why."""


class TorchrunArguments(NamedTuple):
    flags: dict[str, str]
    program: str
    arguments: list[str]


def parse_arguments(words: list[str], variables: dict[str, str]) -> TorchrunArguments:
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
    with Path(found).open(errors="replace") as script:
        # The second form is how installers write a path that is too long for the first.
        named = re.match(
            r"""#!(?:/bin/sh\n'''exec' ["']?|\s*(?:\S*/env\s+)?)(\S*python[\d.]*)["'\s]""", script.read(4096)
        )
    return named.group(1) if named else shutil.which("python", path=str(Path(found).parent)) or "python3"


def local_rank_flag(python: str, search_path: str | None) -> str:
    """Return the local rank flag of `torch.distributed.launch`, whose spelling changed in torch 2."""
    prefix = Path(shutil.which(python, path=search_path) or python).parent.parent
    return "--local_rank" if any(prefix.glob("lib/python*/*-packages/torch-1.*")) else "--local-rank"
