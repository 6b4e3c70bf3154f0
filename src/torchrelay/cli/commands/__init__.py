"""The table of commands. A command's module is imported only when that command runs.

A module with one command defines `add_flags(parser)` and `execute(arguments)`. One with several defines
`add_NAME_flags` and `execute_NAME` for each, and the table names them as `module:NAME`.
"""

import argparse
from importlib import import_module
from typing import NamedTuple


class Subcommand(NamedTuple):
    module: str
    summary: str
    example: str
    aliases: tuple[str, ...] = ()

    def configure(self, parser: argparse.ArgumentParser) -> None:
        """Import the command's module, and give `parser` its flags and its function."""
        path, _, name = self.module.partition(":")
        module, suffix = import_module(f"{__name__}.{path}"), f"_{name}" if name else ""
        getattr(module, f"add{suffix}_flags")(parser)
        parser.set_defaults(execute=getattr(module, f"execute{suffix}"))


_SUBMIT_EXAMPLE = 'submit pytorch --name=mnist --workers=2 --gpus=1 --image=IMAGE "python train.py"'
COMMANDS = {
    "run": Subcommand(
        "run", "train a script across ranks, and keep it running", "run --workers 2 train.py --lr 0.1"
    ),
    "drill": Subcommand(
        "drill", "inject faults into a script's job: exit 1 unless it resumes", "drill --workers 2 train.py"
    ),
    "apply": Subcommand("lifecycle:apply", "create or update the jobs in a manifest", "apply -f job.yaml"),
    "submit": Subcommand("", "submit a job from flags", _SUBMIT_EXAMPLE),
    "submit pytorchjob": Subcommand("submit", "submit a PyTorch job", _SUBMIT_EXAMPLE, ("pytorch",)),
    "list": Subcommand("status:list", "list jobs, newest first", "list -A -o json", ("ls",)),
    "get": Subcommand("status:get", "show a job and its pods", "get mnist --events"),
    "logs": Subcommand(
        "logs", "print a job's output, by pod, rank or attempt", "logs mnist -f --all", ("log",)
    ),
    "wait": Subcommand(
        "wait", "wait for jobs: exit 0 on success, 1 on failure, 124 on timeout", "wait mnist --timeout 10m"
    ),
    "attach": Subcommand(
        "access:attach", "run a shell or a command in one of a job's pods", "attach mnist -- nvidia-smi -L"
    ),
    "cp": Subcommand(
        "access:cp", "copy files from or to a job's output, its pods or a claim", "cp mnist:model.pt ."
    ),
    "checkpoints": Subcommand(
        "access:checkpoints", "list a job's checkpoints, newest first", "checkpoints mnist"
    ),
    "ui": Subcommand("ui", "serve a live dashboard of the jobs until Ctrl-C, and print its URL", "ui --open"),
    "why": Subcommand("diagnose:why", "say why a job is not training, and what to do next", "why mnist"),
    "history": Subcommand(
        "diagnose:history",
        "show a job's attempts, and where its time went",
        "history mnist --html mnist.html",
    ),
    "stacks": Subcommand(
        "diagnose:stacks", "print the stack trace of each rank of a supervised job", "stacks mnist"
    ),
    "debug": Subcommand(
        "access:debug", "open pdb in a rank that is held by --hold or at a breakpoint", "debug mnist --rank 1"
    ),
    "tensorboard": Subcommand(
        "access:tensorboard",
        "port-forward a job's TensorBoard until Ctrl-C, and print its URL",
        "tensorboard mnist",
    ),
    "scale": Subcommand("lifecycle:scale", "change the number of a job's pods", "scale mnist --workers 4"),
    "suspend": Subcommand("lifecycle:suspend", "remove a job's pods until it is resumed", "suspend mnist"),
    "resume": Subcommand("lifecycle:resume", "resume a suspended job", "resume mnist"),
    "delete": Subcommand(
        "lifecycle:delete",
        "delete jobs and their pods; their output and record stay",
        "delete mnist",
        ("del",),
    ),
    "prune": Subcommand(
        "lifecycle:prune", "delete finished jobs older than a given age", "prune --since 72h"
    ),
    "top": Subcommand("", "show GPU allocation", "top node"),
    "top job": Subcommand("top:job", "show the GPUs of jobs", "top job -A"),
    "top node": Subcommand("top:node", "show the GPUs of nodes", "top node --details"),
    "logviewer": Subcommand(
        "access:logviewer", "print the address of a job's log in the Kubernetes Dashboard", "logviewer mnist"
    ),
    "operator": Subcommand(
        "operator", "run a cluster's jobs: those of --namespace, or all", "operator -n research"
    ),
    "install": Subcommand("install", "install or upgrade the CRDs and the operator", "install --image IMAGE"),
    "uninstall": Subcommand(
        "install:uninstall", "remove the operator, and keep its jobs and the CRDs", "uninstall"
    ),
    "doctor": Subcommand("install:doctor", "check a cluster's installation, and say how to fix it", "doctor"),
    "completion": Subcommand(
        "about:completion", "print a shell's completion script", "completion bash >> ~/.bashrc"
    ),
    "version": Subcommand("about:version", "print the version", "version"),
}
"""By the words that name them. One with no module is a group."""
