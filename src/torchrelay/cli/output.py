"""Writing to the terminal. Text from jobs and clusters cannot move the cursor or break a line."""

import json
import sys
from collections.abc import Iterable, Sequence

import yaml


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def complain(message: str) -> None:
    print(f"torchrelay: {printable(message)}", file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, indent: str = "") -> None:
    """Left-aligned, two spaces apart. An indented table is a section's, and has a rule under its header."""
    rule = [["-" * len(title) for title in header]] if indent else []
    lines = [header, *rule, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(
            indent + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        )


def print_fields(fields: dict[str, str]) -> None:
    width = max(map(len, fields)) + 3
    for name, value in fields.items():
        print(f"{name + ':':<{width}}{printable(value)}".rstrip())


def print_data(value: object, form: str) -> None:
    if form == "json":
        print(json.dumps(value, indent=4))
    else:
        print_documents([value])


def print_documents(documents: Iterable[object]) -> None:
    print(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30), end="")


def write_bytes(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # kubectl reads `y`, `n` and `1e3` as a flag or a number, where PyYAML sees no need for quotes.
        ambiguous = data in ("y", "Y", "n", "N") or data[:1].isdigit() or data[:1] in "+."
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_str)
