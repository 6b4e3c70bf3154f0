"""Statically find the installed modules that a program imports before it does anything else."""

from __future__ import annotations

import ast
import os
import pathlib
import warnings
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Iterable, Iterator, NamedTuple

from torchrelay.agent.forkserver import ColdStartRequired, finder
from torchrelay.agent.rank import Program

_BRING_TORCH = {"torch", "torchvision", "lightning", "pytorch_lightning", "transformers", "accelerate"}
_LAZY_PACKAGES = {"transformers"}
_ENVIRON_WRITERS = {"setdefault", "update", "pop", "clear"}
_ENVIRONMENT_FUNCTIONS = {"putenv", "unsetenv", "load_dotenv"}
# Calls that are common among imports, and cannot change what a later import does.
_HARMLESS_CALLS = {"print", "filterwarnings", "simplefilter", "setLevel"}

_MODULES = {"os": os, "os.path": os.path, "pathlib": pathlib, "sys": SimpleNamespace(path=[])}
_PATH_FUNCTIONS = {"abspath", "dirname", "expanduser", "fspath", "getcwd", "join", "normpath", "realpath"}
_PURE_CALLS = {*_PATH_FUNCTIONS, "Path", "absolute", "as_posix", "cwd", "joinpath", "resolve", "split", "str"}


class Import(NamedTuple):
    module: str
    names: tuple[str, ...] = ()
    is_optional: bool = False


class ScanResult(NamedTuple):
    leading: list[Import]
    """The installed modules that it imports before any statement that could affect an import."""
    imports_torch: bool
    """Whether it imports torch anywhere, even after the leading imports."""
    early_write: str
    """The `FILE:LINE` that sets the environment before torch is imported, if any."""
    inserted: list[str]
    """The directories that it prepends to `sys.path`."""
    lazy: list[Import]
    """What it uses of a leading import that loads its parts on first use, as `transformers.Trainer`."""


class ImportScan:
    """Parses the program and the project's modules that it imports, in the order in which they would run."""

    def __init__(self, program: Program) -> None:
        self.files: list[str] = []
        self._main_file = program.target
        self._first_entries = finder.first_path_entries(program)
        self._leading: list[Import] = []
        self._inserted: list[str] = []
        self._trees: dict[str, ast.AST] = {}
        self._is_leading = True
        self._imports_torch = False
        self._first_write = ""
        self._early_write = ""
        self.variables_set: set[str] = set()
        self._functions: dict[str, list[tuple[ast.AST, str, str]]] = {}
        """By name, the functions that no call has led to yet."""
        if program.is_module:
            self._read_main_module(program.target)
        elif Path(program.target).is_file() and not program.target.endswith((".pyc", ".zip", ".pyz")):
            self._read_file(program.target, "")
        else:
            raise ColdStartRequired(f"{program.target} is not a Python source file")
        self._is_leading = False
        self._read_functions()
        lazy = [
            Import(each.module, (name,), is_optional=True)
            for each in self._leading
            if each.module in _LAZY_PACKAGES and not each.names
            for name in sorted(_attributes_used(each.module, self._trees.values()))
        ]
        self.findings = ScanResult(
            self._leading, self._imports_torch, self._early_write, self._inserted, lazy
        )

    def _read_main_module(self, name: str) -> None:
        """Scan the target of `python -m`.

        Even an installed one is not preloaded: it must run as `__main__`.
        """
        specs = finder.find(f"{name}.__main__", self._first_entries)
        self._main_file = specs[-1].origin or "" if specs else ""
        for spec in specs:
            self._read_module(spec)

    def _read_module(self, spec: ModuleSpec) -> None:
        if spec.origin and spec.origin.endswith(".py"):
            self._read_file(spec.origin, spec.parent or "")

    def _read_file(self, file: str, package: str) -> None:
        if file in self.files:
            return
        self.files.append(file)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The rank will give them.
                tree = self._trees[file] = ast.parse(Path(file).read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            self._is_leading = False
            return
        self._read_block(_statements_run(tree), file, package, is_optional=False)

    def _read_block(self, block: list[ast.stmt], file: str, package: str, *, is_optional: bool) -> None:
        for statement in block:
            if isinstance(statement, (ast.Import, ast.ImportFrom)):
                for each in _imports_in(statement, package):
                    self._follow(each._replace(is_optional=is_optional))
            elif isinstance(statement, ast.Try):
                self._read_block(statement.body, file, package, is_optional=True)
                for rest in (*statement.handlers, *statement.orelse, *statement.finalbody):
                    self._read_other(rest, file, package)
            elif not _is_skipped(statement, is_main=file == self._main_file):
                self._read_other(statement, file, package)

    def _read_other(self, statement: ast.AST, file: str, package: str) -> None:
        """Scan any other statement. Its imports may never run, so they are followed but not preloaded."""
        waiting = [statement]
        while waiting:
            node = waiting.pop()
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
                self._functions.setdefault(node.name, []).append((node, file, package))
                continue
            if isinstance(node, ast.Call):
                for function, its_file, its_package in self._functions.pop(_name_of(node.func), []):
                    for inner in ast.iter_child_nodes(function):
                        self._read_other(inner, its_file, its_package)
            self._note_write(node, file)
            if _may_affect_imports(node):
                self._is_leading = False
            for each in _imports_in(node, package):
                self._follow(each, is_certain=False)
            waiting += reversed(list(ast.iter_child_nodes(node)))

    def _read_functions(self) -> None:
        """Scan the remaining functions. They may run in any order, so all writes count before all imports."""
        while self._functions:
            functions = [each for named in self._functions.values() for each in named]
            nodes = [(node, file, package) for body, file, package in functions for node in ast.walk(body)]
            self._functions = {}
            for node, file, _ in nodes:
                self._note_write(node, file)
            for node, _, package in nodes:
                for each in _imports_in(node, package):
                    self._follow(each, is_certain=False)

    def _follow(self, wanted: Import, *, is_certain: bool = True) -> None:
        top = wanted.module.partition(".")[0]
        outermost = finder.find(top, self._first_entries)
        if top == "torchrelay":
            self._note_torch(wanted.module.startswith("torchrelay.train") or "train" in wanted.names)
        elif outermost and finder.is_installed(outermost[0]):
            self._note_torch(top in _BRING_TORCH)
            if self._is_leading and is_certain and wanted not in self._leading:
                self._leading.append(wanted)
        elif outermost:
            was_leading, self._is_leading = self._is_leading, self._is_leading and is_certain
            for name in (wanted.module, *(f"{wanted.module}.{name}" for name in wanted.names)):
                for spec in finder.find(name, self._first_entries):
                    self._read_module(spec)
            if not is_certain:
                self._is_leading = was_leading and not self._first_write

    def _note_torch(self, is_imported: bool) -> None:
        if is_imported and not self._imports_torch:
            self._imports_torch, self._early_write = True, self._first_write

    def _note_write(self, node: ast.AST, file: str) -> None:
        for directory in _inserted_directories(node, self._trees[file], file):
            self._is_leading = False
            self._inserted.insert(0, directory)
            self._first_entries.insert(0, directory)
        if _writes_environment(node):
            self._is_leading = False
            self._first_write = self._first_write or f"{Path(file).name}:{getattr(node, 'lineno', 0)}"
            for part in ast.walk(node):
                name = part.value if isinstance(part, ast.Constant) else getattr(part, "arg", None)
                if isinstance(name, str):
                    self.variables_set.add(name)


def _statements_run(module: ast.Module) -> list[ast.stmt]:
    """Return a module's body or, if that is only a function and a call of it, the function's.

    Kubeflow's SDK sends such files, with all of their imports in the function.
    """
    function, call = module.body if len(module.body) == 2 else (None, None)
    if not (isinstance(function, ast.FunctionDef) and isinstance(call, ast.Expr)) or function.decorator_list:
        return module.body
    is_called = isinstance(call.value, ast.Call) and _name_of(call.value.func) == function.name
    return function.body if is_called else module.body


def _imports_in(node: ast.AST, package: str) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (package or not node.level):
        base = package.rsplit(".", node.level - 1)[0] if node.level else ""
        yield Import(".".join(filter(None, [base, node.module])), tuple(alias.name for alias in node.names))


def _attributes_used(package: str, trees: Iterable[ast.AST]) -> set[str]:
    used: set[str] = set()
    for nodes in (list(ast.walk(tree)) for tree in trees):
        imports = (node for node in nodes if isinstance(node, ast.alias) and node.name == package)
        aliases = {each.asname or package for each in imports}
        attributes = (node for node in nodes if isinstance(node, ast.Attribute))
        used.update(each.attr for each in attributes if getattr(each.value, "id", None) in aliases)
    return used


def _is_skipped(statement: ast.stmt, *, is_main: bool) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    is_main_guard = isinstance(statement.test, ast.Compare) and _name_of(statement.test.left) == "__name__"
    return _name_of(statement.test) == "TYPE_CHECKING" or (is_main_guard and not is_main)


def _name_of(node: ast.AST) -> str:
    """Return the last part of a dotted name."""
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _writes_environment(node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript):
        return _name_of(node.value) == "environ" and not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.AugAssign):
        return _name_of(node.target) == "environ"
    if not isinstance(node, ast.Call):
        return False
    is_on_environ = isinstance(node.func, ast.Attribute) and _name_of(node.func.value) == "environ"
    return _name_of(node.func) in (_ENVIRON_WRITERS if is_on_environ else _ENVIRONMENT_FUNCTIONS)


def _may_affect_imports(node: ast.AST) -> bool:
    """Return whether a node may change later imports, as `matplotlib.use(...)` does."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _name_of(node.value.func) not in _HARMLESS_CALLS
    return isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load)


def _inserted_directories(node: ast.AST, tree: ast.AST, file: str) -> list[str]:
    """Return the directories that an AST node inserts in `sys.path`. Only those can shadow a module."""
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
        place = f"{Path(file).name}:{node.lineno}"
        raise ColdStartRequired(
            f"{place} puts a directory on sys.path that only running it can tell"
        ) from error


def _is_sys_path(node: ast.AST, tree: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr == "path" and _name_of(node.value) in ("sys", "_sys")
    if not isinstance(node, ast.Name) or node.id != "path":
        return False
    imports = (each for each in ast.iter_child_nodes(tree) if isinstance(each, ast.ImportFrom))
    return any(each.module == "sys" and alias.name == "path" for each in imports for alias in each.names)


def _evaluate(expression: ast.expr, tree: ast.AST, file: str) -> Any:
    """Evaluate an expression that only manipulates paths. Raise for any other."""
    names: dict[str, Any] = {"__file__": str(Path(file).absolute()), "str": str}
    for node in ast.walk(expression):
        if isinstance(node, ast.Call):
            if _name_of(node.func) not in _PURE_CALLS:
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
