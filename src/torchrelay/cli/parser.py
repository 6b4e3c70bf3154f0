"""The list of commands, and the flags that all of them take."""

import argparse
import os
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from torchrelay.cli.flags import Parser
from torchrelay.cli.output import PROGRAM


class Command(NamedTuple):
    module: str
    summary: str
    example: str
    aliases: tuple[str, ...] = ()


_SUBMIT_EXAMPLE = 'submit pytorch --name=mnist --workers=2 --gpus=1 --image=IMAGE "python train.py"'
COMMANDS = {
    "run": Command(
        "run", "train a script across ranks, and keep it running", "run --workers 2 train.py --lr 0.1"
    ),
    "drill": Command(
        "drill", "put a script through faults: exit 1 unless it resumes", "drill --workers 2 train.py"
    ),
    "apply": Command("apply", "create or update the jobs in a manifest", "apply -f job.yaml"),
    "submit": Command("", "submit a job from flags", _SUBMIT_EXAMPLE),
    "submit pytorchjob": Command("submit", "submit a PyTorch job", _SUBMIT_EXAMPLE, ("pytorch",)),
    "list": Command("list_jobs", "list jobs, newest first", "list -A -o json", ("ls",)),
    "get": Command("get", "show a job and its pods", "get mnist --events"),
    "logs": Command("logs", "print a job's output, by pod, rank or attempt", "logs mnist -f --all", ("log",)),
    "wait": Command(
        "wait", "wait for jobs: exit 0 on success, 1 on failure, 124 on time-out", "wait mnist --timeout 10m"
    ),
    "attach": Command(
        "attach", "run a shell or a command in one of a job's pods", "attach mnist -- nvidia-smi -L"
    ),
    "cp": Command("copy", "copy a job's output, or another of its files, here", "cp mnist:model.pt ."),
    "checkpoints": Command("checkpoints", "list a job's checkpoints, newest first", "checkpoints mnist"),
    "why": Command("why", "say why a job is not training, and what to do next", "why mnist"),
    "history": Command(
        "history", "show a job's attempts, and where its time went", "history mnist --html mnist.html"
    ),
    "stacks": Command("stacks", "print where each rank of a supervised job is", "stacks mnist"),
    "tensorboard": Command(
        "tensorboard", "port-forward a job's TensorBoard until Ctrl-C, and print its URL", "tensorboard mnist"
    ),
    "scale": Command("scale", "change the number of a job's pods", "scale mnist --workers 4"),
    "suspend": Command("suspend", "remove a job's pods until it is resumed", "suspend mnist"),
    "resume": Command("resume", "let a suspended job go on", "resume mnist"),
    "delete": Command("delete", "stop jobs, and remove all that was made for them", "delete mnist", ("del",)),
    "prune": Command("prune", "delete finished jobs that are old", "prune --since 72h"),
    "top": Command("", "show who holds the GPUs", "top node"),
    "top job": Command("top_job", "show the GPUs of jobs", "top job -A"),
    "top node": Command("top_node", "show the GPUs of nodes", "top node --details"),
    "logviewer": Command("logviewer", "print the address of a job's log in the dashboard", "logviewer mnist"),
    "operator": Command(
        "operator", "run a cluster's jobs: those of --namespace, or all", "operator -n research"
    ),
    "install": Command("install", "install or upgrade the CRDs and the operator", "install --image IMAGE"),
    "uninstall": Command("uninstall", "remove the operator, and keep its jobs and the CRDs", "uninstall"),
    "doctor": Command("doctor", "check a cluster's installation, and say how to mend it", "doctor"),
    "completion": Command("completion", "print a shell's completion script", "completion bash >> ~/.bashrc"),
    "version": Command("version", "print the version", "version"),
}
"""By the words that name them. One with no module is a group."""

_PATHS_BY_SPELLING = {path: path for path in COMMANDS} | {
    f"{path.rpartition(' ')[0]} {alias}".lstrip(): path
    for path, command in COMMANDS.items()
    for alias in command.aliases
}

LOG_LEVELS = ["debug", "info", "warn", "error"]
_GLOBAL_FLAGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("--local",): {"action": "store_true", "help": "use this machine, even if a cluster is configured"},
    ("-n", "--namespace"): {"help": "default: that of Arena's settings file, or of the kubeconfig context"},
    ("--config", "--kubeconfig"): {"metavar": "FILE", "help": "default: KUBECONFIG, or ~/.kube/config"},
    ("--context",): {"help": "default: the kubeconfig's current one"},
    ("--loglevel",): {"choices": LOG_LEVELS, "help": "default: info"},
    ("--arena-namespace",): {"metavar": "NAME", "help": "where Arena's settings are (default: arena-system)"},
    ("--pprof",): {"action": "store_true", "help": argparse.SUPPRESS},
    ("--trace",): {"action": "store_true", "help": argparse.SUPPRESS},
    ("--helm-binary",): {"action": "store_true", "help": argparse.SUPPRESS},
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(_build(None))
    argv = ["version"] if list(argv) == ["--version"] else argv
    return _build(_named_commands(argv)).parse_args(argv)


def _named_commands(argv: Sequence[str]) -> set[str] | None:
    """The command that `argv` plainly names, and its group. Building the rest would slow its start."""
    words = iter(argv)
    group = ""
    for word in words:
        if settings := next(
            (each for names, each in _GLOBAL_FLAGS.items() if word.partition("=")[0] in names), None
        ):
            if "action" not in settings and "=" not in word:
                next(words, None)
            continue
        path = _PATHS_BY_SPELLING.get(f"{group} {word}".lstrip())
        if path is None or COMMANDS[path].module:
            return {group, path} if path else None
        group = path
    return None


def _build(only: set[str] | None) -> Parser:
    root = Parser(prog=PROGRAM, description="Run distributed PyTorch training here or on Kubernetes.")
    _add_global_flags(root, default=None)
    root.set_defaults(execute=lambda _: root.print_help())
    groups = {"": root.add_subparsers(title="commands", metavar="COMMAND", prog=PROGRAM)}
    for path, command in COMMANDS.items():
        if only and path not in only:
            continue
        group, _, name = path.rpartition(" ")
        parser = groups[group].add_parser(
            name,
            aliases=command.aliases,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog=f"example:\n  {PROGRAM} {command.example}",
        )
        if command.module:
            module = import_module(f"torchrelay.cli.commands.{command.module}")
            module.add_flags(parser)
            parser.set_defaults(execute=module.execute)
        else:
            groups[path] = parser.add_subparsers(
                title="kinds", metavar="KIND", required=True, prog=parser.prog
            )
        # With no default of its own, a command leaves alone what was given before it.
        _add_global_flags(parser, default=argparse.SUPPRESS)
    return root


def _add_global_flags(parser: argparse.ArgumentParser, default: object) -> None:
    group = parser.add_argument_group("global flags")
    for names, settings in _GLOBAL_FLAGS.items():
        group.add_argument(*names, default=default, **settings)
