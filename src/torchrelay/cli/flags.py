"""argparse, taught to read flags as Arena does and to fail in one line."""

import argparse
from typing import Any, NoReturn

from torchrelay.model.errors import TorchrelayError
from torchrelay.model.schema import suggestion


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        # argparse makes one for every flag, and to learn the terminal's width would load shutil.
        super().__init__(prog, max_help_position=36, width=100)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=_Formatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise TorchrelayError(f"{message}; see '{self.prog} --help'")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """As Arena does, take flags anywhere among a command's `words`, and all after `--` as words."""
        # A group's parser leaves its arguments to the command's, and a script's arguments are never touched.
        if args is None or any(
            action.nargs in (argparse.PARSER, argparse.REMAINDER) for action in self._actions
        ):
            return super().parse_known_args(args, namespace)
        cut = args.index("--") if "--" in args else len(args)
        flagged = self._without_switch_values(args[:cut])
        if all(action.dest != "words" for action in self._actions):
            return super().parse_known_args(flagged + args[cut:], namespace)
        namespace, rest = super().parse_known_args(flagged, namespace)
        if unknown := [word for word in rest if word.startswith("-") and " " not in word.partition("=")[0]]:
            flag = unknown[0].partition("=")[0]
            advice = suggestion(flag, self._option_string_actions)
            advice = advice if advice.endswith("?") else "if it is the command's own, quote the command"
            self.error(f"{flag} is unknown: {advice}")
        namespace.words = [*(namespace.words or ()), *rest, *args[cut + 1 :]]
        return namespace, []

    def _without_switch_values(self, args: list[str]) -> list[str]:
        """Go's switches take `--rdma=true`. Arena's help also shows `--rdma true`, meaning the same."""
        kept: list[str] = []
        rest = list(args)
        while rest:
            word = rest.pop(0)
            flag, equals, value = word.partition("=")
            action = self._option_string_actions.get(flag)
            is_switch = action is not None and action.nargs == 0
            if (
                is_switch
                and not equals
                and flag.startswith("--")
                and len(rest) > 1
                and rest[0] in ("true", "false")
            ):
                value = rest.pop(0)
            if not (is_switch and value.lower() in ("true", "false")):
                kept.append(word)
            elif value.lower() == "true":
                kept.append(flag)
        return kept

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise argparse.ArgumentError(action, f"{value!r} is unknown; {suggestion(value, action.choices)}")
