"""Find modules as a cold start would, and tell installed code from the project's."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from torchrelay.agent.rank import Program


def first_path_entries(program: Program) -> list[str]:
    """Return what the interpreter puts at the front of `sys.path` for this program."""
    if getattr(sys.flags, "safe_path", False):
        return []
    return [str(Path.cwd() if program.is_module else Path(program.target).resolve().parent)]


def find(name: str, first_entries: list[str]) -> list[ModuleSpec]:
    """Return the specs of a module's parent packages and of itself, as far as they exist. It imports none."""
    top, *inner = name.split(".")
    spec = _find_top_level(top, first_entries)
    found = []
    while spec:
        found.append(spec)
        if not inner or spec.submodule_search_locations is None:
            break
        # By its last name alone: with the full one, a namespace package wants its parent imported.
        part = inner.pop(0)
        parent, spec = spec, PathFinder.find_spec(part, list(_locations(spec)))
        if spec:
            spec.submodule_search_locations = _locations(spec) or None
            spec.name = f"{parent.name}.{part}"
    return found


def is_installed(spec: ModuleSpec) -> bool:
    """Return whether a module is installed. Editable installs and plain directories on PYTHONPATH are not."""
    if spec.origin in ("built-in", "frozen"):
        return True
    places = [spec.origin] if spec.origin else _locations(spec)
    return bool(places) and all(map(is_installed_file, places))


def is_installed_file(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_other_installations())


def file_of(module: object) -> str | None:
    """Return a module's `__file__`, without triggering a lazy module's import."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return None
    return file if isinstance(file, str) else None


def _find_top_level(name: str, first_entries: list[str]) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if finder is PathFinder:
            spec = PathFinder.find_spec(name, [*first_entries, *sys.path])
            if spec:
                spec.submodule_search_locations = _locations(spec) or None
        else:
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None


def _locations(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())


@lru_cache(maxsize=None)
def _other_installations() -> tuple[str, ...]:
    """Return the standard library's directories, and those that `pip install --target` has filled."""
    library = [str(Path(os.__file__).parent), *(entry for entry in sys.path if entry.endswith("lib-dynload"))]
    targets = [
        entry for entry in sys.path if Path(entry) != Path.cwd() and any(Path(entry).glob("*.dist-info"))
    ]
    return tuple(f"{directory}/" for directory in library + targets)
