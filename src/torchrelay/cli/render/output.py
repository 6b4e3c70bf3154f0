"""Print messages, tables, JSON and YAML. Control characters from jobs and clusters are escaped."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import msgspec

from torchrelay.model.errors import JobExists, JobNotFound, TorchrelayError
from torchrelay.model.meta import Manifest
from torchrelay.model.safe_text import printable

PROGRAM = "arena" if os.path.basename(sys.argv[0]).startswith("arena") else "torchrelay"  # noqa: PTH119
NONE = "N/A"

_ERASE_LINE, _NO_WRAP, _WRAP = "\r\x1b[K", "\x1b[?7l", "\x1b[?7h"


class StatusLine:
    """A terminal's last line, which is rewritten in place and makes way for all other output."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._text = ""
        self._is_enabled = self._is_drawn = self._is_mid_line = False

    @contextmanager
    def enabled(self) -> Iterator[None]:
        self._is_enabled = True
        try:
            yield
        finally:
            with self.hidden():
                self._is_enabled = False

    def show(self, text: str) -> None:
        with self._lock, self.hidden(ends_line=not self._is_mid_line):
            self._text = printable(text)

    def _fitted(self) -> str:
        """Return the text, less the comma-separated parts that do not fit, so that no number is cut."""
        text, width = self._text, os.get_terminal_size(sys.stderr.fileno()).columns or 80
        while text and len(text) >= width:
            text = text.rpartition(", ")[0]
        return text

    @contextmanager
    def hidden(self, *, ends_line: bool = True) -> Iterator[None]:
        """Erase it while the block prints. It stays away while a line, such as a progress bar, is open."""
        # With no line, a message need not wait for a stdout that is blocked.
        with self._lock if self._is_enabled else nullcontext():
            if self._is_drawn:
                self._is_drawn = False
                print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
            yield
            self._is_mid_line = not ends_line
            if self._is_enabled and self._text and ends_line:
                self._is_drawn = True
                print(f"{_NO_WRAP}{self._fitted()}{_WRAP}", end="", file=sys.stderr, flush=True)


status_line = StatusLine()


def print_message(message: str) -> None:
    """Print one line to standard error, after the program's name."""
    with status_line.hidden():
        print(f"{PROGRAM}: {printable(message)}", file=sys.stderr, flush=True)


def print_error(error: TorchrelayError) -> None:
    """Print an error. Under `arena`, the two that Arena's SDK recognises by their text keep Arena's words."""
    text = str(error)
    if PROGRAM == "arena" and isinstance(error, JobExists):
        text = f"the job {error.name} is already exist, please delete it first."
    elif PROGRAM == "arena" and isinstance(error, JobNotFound):
        text = (
            f"Not found training job {error.name} in namespace {error.namespace},"
            "please use 'arena submit' to create it."
        )
    print_message(f"error: {text}")


def print_outcome(manifest: Manifest, outcome: str) -> None:
    """Print a line such as `pytorchjob.kubeflow.org/mnist created`, as kubectl does."""
    kind = ".".join(filter(None, [manifest["kind"].lower(), manifest["apiVersion"].rpartition("/")[0]]))
    print(f"{kind}/{manifest['metadata']['name']} {outcome}")


def print_table(columns: Mapping[str, Sequence[object]], *, section: str = "") -> None:
    """Print left-aligned columns under their titles. A section's table is indented, and underlines them."""
    if section:
        print(f"\n{section}:")
    padded = []
    for title, values in columns.items():
        cells = [title, *(["-" * len(title)] if section else []), *(printable(str(each)) for each in values)]
        width = max(map(len, cells))
        padded.append([cell.ljust(width) for cell in cells])
    for row in zip(*padded, strict=True):
        print(("  " if section else "") + "  ".join(row).rstrip())


def print_fields(fields: dict[str, str]) -> None:
    width = max(map(len, fields)) + 3
    for name, value in fields.items():
        print(f"{name + ':':<{width}}{printable(value)}".rstrip())


def print_data(value: object, form: str) -> None:
    if form == "json":
        print(_escaped(msgspec.json.format(msgspec.json.encode(value), indent=4).decode(), _as_json_escape))
    else:
        print_documents([msgspec.to_builtins(value)])


def print_documents(documents: Iterable[object]) -> None:
    # The dumper puts such a text in double quotes, where Python's escapes mean the same.
    print(_escaped(dump_yaml(documents), printable), end="")


def _escaped(document: str, escape: Callable[[str], str]) -> str:
    """Escape the characters that JSON and YAML allow but a terminal acts on, such as bidi controls."""
    if document.replace("\n", "").isprintable():
        return document
    return "".join(char if char == "\n" or char.isprintable() else escape(char) for char in document)


def _as_json_escape(char: str) -> str:
    digits = char.encode("utf-16-be").hex()
    return "".join(f"\\u{digits[start : start + 4]}" for start in range(0, len(digits), 4))


def write_bytes(data: bytes) -> None:
    with status_line.hidden(ends_line=data.endswith(b"\n")):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def dump_yaml(documents: Iterable[object]) -> str:
    """Return YAML that kubectl reads back unchanged."""
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    Dumper.add_representer(
        str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, _yaml_style(text))
    )
    return yaml.dump_all(documents, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def _yaml_style(text: str) -> str | None:
    if not text.replace("\n", "").isprintable():
        return '"'  # Only double quotes keep YAML's other line breaks, such as U+0085.
    if "\n" in text:
        return "|"
    # kubectl reads `y`, `n` and `1e3` as a boolean or a number, where PyYAML sees no need for quotes.
    is_ambiguous = text in ("y", "Y", "n", "N") or text[:1].isdigit() or text[:1] in "+-."
    return '"' if is_ambiguous and not text.startswith("--") else None
