"""Predict the directories that a program prepends to `sys.path`, where they may shadow a preloaded module."""

from __future__ import annotations

import ast
import os
import pathlib
from types import SimpleNamespace
from typing import Any

from torchrelay.agent.forkserver import ColdStartRequired

_MODULES = {"os": os, "os.path": os.path, "pathlib": pathlib, "sys": SimpleNamespace(path=[])}
_PATH_FUNCTIONS = {"abspath", "dirname", "expanduser", "fspath", "getcwd", "join", "normpath", "realpath"}
_PURE_CALLS = {*_PATH_FUNCTIONS, "Path", "absolute", "as_posix", "cwd", "joinpath", "resolve", "split", "str"}


def directories(node: ast.AST, tree: ast.AST, file: str) -> list[str]:
    """Return the directories that an AST node inserts in `sys.path`. Appended ones shadow nothing."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "insert":
        targets, given = [node.func.value], node.args[-1:]
    elif isinstance(node, ast.Assign):
        targets = [each.value if isinstance(each, ast.Subscript) else each for each in node.targets]
        given = [node.value]
    else:
        return []
    if not any(_is_sys_path(each, tree) for each in targets):
        return []
    try:
        value = _evaluate(given[0], tree, file)
        return [os.path.abspath(each) for each in (value if isinstance(value, list) else [value])]  # noqa: PTH100
    except Exception as error:
        place = f"{pathlib.Path(file).name}:{node.lineno}"
        raise ColdStartRequired(
            f"{place} puts a directory on sys.path that only running it can tell"
        ) from error


def _is_sys_path(node: ast.AST, tree: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
        return node.attr == "path" and owner in ("sys", "_sys")
    if not isinstance(node, ast.Name) or node.id != "path":
        return False
    imports = (each for each in ast.iter_child_nodes(tree) if isinstance(each, ast.ImportFrom))
    return any(each.module == "sys" and alias.name == "path" for each in imports for alias in each.names)


def _evaluate(expression: ast.expr, tree: ast.AST, file: str) -> Any:
    """Evaluate an expression that only manipulates paths. Raise for any other."""
    names: dict[str, Any] = {"__file__": str(pathlib.Path(file).absolute()), "str": str}
    for node in ast.walk(expression):
        if isinstance(node, ast.Call):
            if (getattr(node.func, "attr", None) or getattr(node.func, "id", "")) not in _PURE_CALLS:
                raise ValueError
        elif isinstance(node, ast.Attribute) and node.attr == "environ":
            raise ValueError
        elif isinstance(node, ast.Name) and node.id not in names:
            names[node.id] = _value_of(node.id, tree, file)
    return eval(compile(ast.Expression(expression), file, "eval"), names)


def _value_of(name: str, tree: ast.AST, file: str) -> Any:
    """Return a name's value. Raise unless the file gives it just one, by import or plain assignment."""
    values: list[Any] = []
    assigned = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            assigned.update(dict.fromkeys(node.targets, node.value))
        elif isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load):
            values.append(_evaluate(assigned[node], tree, file))
        elif isinstance(node, ast.arg) and node.arg == name:
            raise ValueError
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                if (alias.asname or alias.name.partition(".")[0]) != name:
                    continue
                if isinstance(node, ast.ImportFrom):
                    values.append(getattr(_MODULES[node.module or ""], alias.name))
                else:
                    values.append(_MODULES[alias.name if alias.asname else name])
    if any(each != values[0] for each in values):
        raise ValueError
    return values[0]
