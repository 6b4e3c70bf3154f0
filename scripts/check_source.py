"""Check three rules that ruff and import-linter cannot express. `make lint` runs this.

1. Only the KubeDL packages test for KubeDL. Other code asks the job's `Dialect`.
2. No code parses torchrelay's own messages, so rewording one never changes behaviour. A string counts as
   such a parser if code searches for it, and a message anywhere in the source has the same words.
3. In the planner, only `plan/trainer` knows of TrainJobs.
"""

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"

KUBEDL_PACKAGES = ("torchrelay/dialects/kubedl/", "torchrelay/plan/kubedl/")
MAY_IMPORT_KUBEDL = {
    # The registries name each implementation, and the model declares the types of KubeDL's fields.
    "torchrelay/dialects/registry.py",
    "torchrelay/plan/__init__.py",
    "torchrelay/model/job.py",
    "torchrelay/model/status.py",
}

MAY_PARSE_MESSAGES = {"torchrelay/explain/failure.py", "torchrelay/protocol/log_markers.py"}
"""These read text that earlier releases stored."""
FOREIGN_PHRASES = {
    *("not found", "already exists", "is being deleted", "node affinity", "exceeds the"),  # Kubernetes
    *("out of memory", "out of shared memory", "write to"),  # PyTorch
}
"""Phrases that code looks for in other programs' output, and that our own messages happen to use too."""

_SEARCH_METHODS = {
    *("startswith", "endswith", "removeprefix", "removesuffix", "replace", "find", "rfind", "index", "count"),
    *("partition", "rpartition", "split", "rsplit"),
    *("compile", "search", "match", "fullmatch", "findall", "finditer", "sub"),
}
_PHRASE = re.compile(r"(?<![\\\w])[A-Za-z][a-z']+(?: [A-Za-z][A-Za-z']*)+")


def search_terms(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield the expressions that code compares a value with, or looks for in a string."""
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left, _, others):
                yield from (left, *others)
            case ast.Call(ast.Attribute(attr=method), [first, *_]) if method in _SEARCH_METHODS:
                yield first
            case ast.MatchValue(value):
                yield value


def strings_in(node: ast.AST, constants: Mapping[str, ast.AST]) -> Iterator[ast.Constant]:
    """Yield the string literals that make up an expression, following the names of constants."""
    match node:
        case ast.Constant(str()):
            yield node
        case ast.Name(name) if name in constants:
            yield from strings_in(constants[name], {})
        case ast.JoinedStr() | ast.FormattedValue() | ast.BinOp() | ast.Tuple() | ast.List() | ast.Set():
            for child in ast.iter_child_nodes(node):
                yield from strings_in(child, constants)


def constants_of(tree: ast.Module) -> dict[str, ast.AST]:
    assignments = (node for node in tree.body if isinstance(node, ast.Assign))
    return {ast.unparse(node.targets[0]): node.value for node in assignments}


def searched_strings(trees: Mapping[str, ast.Module]) -> Iterator[tuple[str, int, ast.Constant]]:
    """Yield the file, the line and the literal of every string that code searches for."""
    by_module = {
        path.removesuffix(".py").replace("/", "."): constants_of(tree) for path, tree in trees.items()
    }
    for path, tree in trees.items():
        constants = constants_of(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                theirs = by_module.get(node.module or "", {})
                constants |= {each.name: theirs[each.name] for each in node.names if each.name in theirs}
        for term in search_terms(tree):
            for literal in strings_in(term, constants):
                yield path, getattr(term, "lineno", 0), literal


def _imports(node: ast.AST, package: str) -> bool:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return False
    paths = (getattr(node, "module", None) or "", *(alias.name for alias in node.names))
    return any(package in path.lower().split(".") for path in paths)


def kubedl_tests(trees: Mapping[str, ast.Module]) -> Iterator[tuple[str, int, str]]:
    for path, tree in trees.items():
        if path.startswith(KUBEDL_PACKAGES):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr == "kubedl":
                yield path, node.lineno, "reads `.kubedl`; ask the job's Dialect"
            elif _imports(node, "kubedl") and path not in MAY_IMPORT_KUBEDL:
                yield path, getattr(node, "lineno", 0), "imports KubeDL's code; ask the job's Dialect"
        for term in search_terms(tree):
            for literal in strings_in(term, constants_of(tree)):
                if "kubedl" in str(literal.value).lower():
                    yield path, literal.lineno, f"compares with {literal.value!r}; ask the job's Dialect"


def train_job_tests(trees: Mapping[str, ast.Module]) -> Iterator[tuple[str, int, str]]:
    for path, tree in trees.items():
        is_exempt = path.startswith("torchrelay/plan/trainer/") or path == "torchrelay/plan/__init__.py"
        if is_exempt or not path.startswith("torchrelay/plan/"):
            continue
        compared = (each for term in search_terms(tree) for each in strings_in(term, constants_of(tree)))
        named = {each for each in compared if re.search(r"(?i)trainjob|trainer\.kubeflow", str(each.value))}
        for node in ast.walk(tree):
            is_read = isinstance(node, ast.Attribute) and node.attr == "trainer"
            if is_read or node in named or _imports(node, "trainer"):
                yield path, getattr(node, "lineno", 0), "tests for a TrainJob; add a hook"


def message_parsers(trees: Mapping[str, ast.Module]) -> Iterator[tuple[str, int, str]]:
    searched = list(searched_strings(trees))
    files = {node: path for path, tree in trees.items() for node in ast.walk(tree)}
    docstrings = {node.value for node in files if isinstance(node, ast.Expr)}
    # A constant that one file writes and another searches for is both a message and a search term.
    only_searched = {literal for path, _, literal in searched if files[literal] == path}
    literals = {node for node in files if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    messages = "\n".join(str(each.value) for each in literals - docstrings - only_searched)
    for path, line, literal in searched:
        for phrase in _PHRASE.findall(str(literal.value)):
            if path not in MAY_PARSE_MESSAGES and phrase not in FOREIGN_PHRASES and phrase in messages:
                yield path, line, f"searches for our own words {phrase!r}; use a field or a reason code"


def violations(root: Path) -> list[str]:
    trees = {path.relative_to(root).as_posix(): ast.parse(path.read_bytes()) for path in root.rglob("*.py")}
    found = {*kubedl_tests(trees), *train_job_tests(trees), *message_parsers(trees)}
    return [f"{path}:{line}: {problem}" for path, line, problem in sorted(found)]


if __name__ == "__main__":
    sys.exit("\n".join(violations(SOURCE)) or None)
