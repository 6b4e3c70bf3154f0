"""The list of commands, and the flags that all of them take."""

import argparse
from typing import Any, NoReturn

from torchrelay.cli.commands import apply, delete, get, install, list_jobs, logs, operator, run, wait
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.schema import suggestion

COMMANDS = {
    "run": run,
    "apply": apply,
    "list": list_jobs,
    "get": get,
    "logs": logs,
    "wait": wait,
    "delete": delete,
    "operator": operator,
    "install": install,
}
_ALIASES = {"list": ["ls"], "logs": ["log"], "delete": ["del"]}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise TorchrelayError(f"{message}; see '{self.prog} --help'")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise argparse.ArgumentError(action, f"{value!r} is unknown; {suggestion(value, action.choices)}")


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from importlib.metadata import version

        print(f"torchrelay {version('torchrelay')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchrelay", description="Run distributed PyTorch training here or on Kubernetes.")
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    _add_global_flags(parser, default=None)
    parser.set_defaults(execute=lambda _: parser.print_help())
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name,
            aliases=_ALIASES.get(name, []),
            help=module.SUMMARY,
            description=f"{module.SUMMARY[0].upper()}{module.SUMMARY[1:]}.",
            epilog=f"example:\n  torchrelay {module.EXAMPLE}",
        )
        module.add_flags(command)
        # With no default of its own, a command leaves alone what was given before it.
        _add_global_flags(command, default=argparse.SUPPRESS)
        command.set_defaults(execute=module.execute)
    return parser


def _add_global_flags(parser: argparse.ArgumentParser, default: object) -> None:
    group = parser.add_argument_group("global flags")
    flags: dict[tuple[str, ...], dict[str, Any]] = {
        ("--local",): {"action": "store_true", "help": "use this machine, even if a cluster is configured"},
        ("-n", "--namespace"): {"help": "default: the kubeconfig context's"},
        ("--config", "--kubeconfig"): {"metavar": "FILE", "help": "default: KUBECONFIG, or ~/.kube/config"},
        ("--context",): {"help": "default: the kubeconfig's current one"},
        ("--loglevel",): {"choices": ["debug", "info", "warn", "error"], "help": "default: info"},
    }
    for names, settings in flags.items():
        group.add_argument(*names, default=default, **settings)
