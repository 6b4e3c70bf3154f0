"""Parse the command line: the global flags, Arena's forms of flags, and one-line usage errors."""

import argparse
import copy
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from torchrelay.cli.commands import COMMANDS
from torchrelay.cli.render.output import PROGRAM
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.schema import suggestion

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


class Parser(argparse.ArgumentParser):
    """An argument parser that reads flags as Arena does, and raises TorchrelayError for bad usage."""

    def __init__(self, **settings: Any) -> None:
        # argparse makes a formatter for every flag, and to learn the terminal's width would load shutil.
        formatter = partial(argparse.RawDescriptionHelpFormatter, max_help_position=36, width=100)
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise TorchrelayError(f"{message}; see '{self.prog} --help'")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Accept flags anywhere among a command's `words`, as Arena does. All after `--` are words."""
        # A group's parser leaves its arguments to the command's, and a script's arguments are never touched.
        kinds = {action.nargs for action in self._actions}
        if args is None or argparse.PARSER in kinds:
            return super().parse_known_args(args, namespace)
        if argparse.REMAINDER in kinds:
            cut = self._end_of_flags(args)
            flagged, _ = self._without_switch_values(args[:cut], loose=False)
            found, rest = super().parse_known_args(flagged, namespace)
            found.command += args[cut:]
            # A switch that is turned off overrules a project's default.
            found.switched_off = {word.partition("=")[0] for word in args[:cut] if word not in flagged}
            return found, rest
        cut = args.index("--") if "--" in args else len(args)
        takes_words = any(action.dest == "words" for action in self._actions)
        flagged, loose_values = self._without_switch_values(args[:cut], loose=takes_words)
        if not takes_words:
            return super().parse_known_args(flagged + args[cut:], namespace)
        found, rest = super().parse_known_args(flagged, copy.copy(namespace))
        if loose_values and not (found.words or rest or args[cut + 1 :]):
            # With no other word, `true` was the command.
            found, rest = super().parse_known_args(
                self._without_switch_values(args[:cut], loose=False)[0], namespace
            )
        if unknown := [word for word in rest if word.startswith("-") and " " not in word.partition("=")[0]]:
            flag = unknown[0].partition("=")[0]
            otherwise = "if it is the command's own, quote the command"
            advice = suggestion(flag, self._option_string_actions, otherwise)
            self.error(f"{flag} is unknown: {advice}")
        found.words = [*(found.words or ()), *rest, *args[cut + 1 :]]
        return found, []

    def _end_of_flags(self, args: list[str]) -> int:
        """Return the index of the first argument that is neither a flag nor a flag's value, or is `-m`."""
        at = 0
        while at < len(args) and args[at].startswith("-") and args[at][:2] != "-m" and args[at] != "--":
            action = self._option_string_actions.get(args[at])
            at += 2 if action and action.nargs != 0 else 1
        return at

    def _without_switch_values(self, args: list[str], *, loose: bool) -> tuple[list[str], bool]:
        """Return the arguments with the switches' values applied, and whether any had the `loose` form.

        Go's switches accept `--rdma=true`. Arena's help also shows `--rdma true`, which is the `loose` form.
        """
        kept: list[str] = []
        rest, met = list(args), False
        while rest:
            word = rest.pop(0)
            flag, equals, value = word.partition("=")
            is_switch = getattr(self._option_string_actions.get(flag), "nargs", None) == 0
            is_bare = is_switch and not equals and flag.startswith("--")
            if loose and is_bare and rest[:1] in (["true"], ["false"]):
                value, met = rest.pop(0), True
            if is_switch and value.lower() in ("false", "f", "0"):
                kept = [each for each in kept if each != flag]
            else:
                kept.append(flag if is_switch and value.lower() in ("true", "t", "1") else word)
        return kept, met

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise argparse.ArgumentError(action, f"{value!r} is unknown; {suggestion(value, action.choices)}")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    if "_ARGCOMPLETE" in os.environ:
        import argcomplete

        argcomplete.autocomplete(_build(None))
    argv = ["version"] if list(argv) == ["--version"] else argv
    return _build(_named_commands(argv)).parse_args(argv)


def _named_commands(argv: Sequence[str]) -> set[str] | None:
    """Return the command that `argv` names and its group, or None if that is unclear.

    Only those are built, because building the others would import their modules.
    """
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
            command.configure(parser)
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
