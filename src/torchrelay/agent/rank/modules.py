"""Watch for the script's imports, and keep the agent's own from shadowing them."""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, Tuple

Awaited = Tuple[str, str, Callable[[Any], None]]
"""A module's name, one of its attributes, and what to call with the module once it has that."""


class ImportWatcher:
    """Calls back once a module has an attribute, which on some versions of torch is never.

    On `sys.meta_path` it polls at every import and finds no module, so no import runs through our code.
    """

    def __init__(self, awaited: list[Awaited]) -> None:
        self.awaited = awaited

    def poll(self, *_: object, **__: object) -> None:
        for entry in self.awaited[:]:
            name, attribute, callback = entry
            if hasattr(sys.modules.get(name), attribute):
                self.awaited.remove(entry)
                callback(sys.modules[name])

    find_spec = poll


def forget(packages: Iterable[str]) -> dict[str, ModuleType]:
    """Remove packages from `sys.modules`, and return their modules. The next import starts afresh."""
    forgotten = set(packages)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in forgotten}


@contextmanager
def importing_from(own: dict[str, ModuleType]) -> Iterator[None]:
    """Make the block import the agent's torchrelay, given as `forget` returned it, and not the image's."""
    installed = forget(["torchrelay"])
    sys.modules.update(own)
    try:
        yield
    finally:
        forget(["torchrelay"])
        sys.modules.update(installed)


def shadowed(names: Iterable[str], directories: list[str]) -> dict[str, str]:
    """Return the loaded modules among `names` that an import would find in `directories`, and their files."""
    present: set[str] = set()
    for directory in directories:
        with suppress(OSError):
            present.update(entry.partition(".")[0] for entry in os.listdir(directory or "."))  # noqa: PTH208
    found = {}
    for name in sorted(present.intersection(names) - {"__main__", "sitecustomize"}):
        loaded = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
        found_spec = PathFinder.find_spec(name, directories)
        # A directory with no __init__.py has no origin, and loses to a real package wherever that is.
        if found_spec and found_spec.origin and loaded not in ("built-in", "frozen", found_spec.origin):
            found[name] = found_spec.origin
    return found


def pythonpath() -> list[str]:
    """Return the entries of PYTHONPATH, without the agent's."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in entries if not entry.endswith(".zip/site")]  # noqa: PTH100
