"""Every page: its blocks have tests, and its prose names real commands, flags and link targets."""

import argparse
import ast
import contextlib
import re
import shlex
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from tests.manual.pages import page, paths
from tests.support import CHECKOUT
from torchrelay.cli import parser
from torchrelay.model.errors import TorchrelayError

OTHER_TOOLS_FLAGS = {
    "accelerate": "--multi_gpu",
    "helm": "--no-hooks --set",
    "KubeDL": "--workloads",
    "kubectl": "--delete-emptydir-data",
    "pip": "--find-links --index-url",
    "torchrun": "--local-rank --log-dir --max-restarts --tee",
}
EXAMPLE_OF = {"N": "1", "R": "0", "A": "1", "SHELL": "bash"}
OUR_SCRIPTS = (
    "examples/*.py",
    "benchmarks/*.py",
    "gpu_check/__main__.py",
    "tests/conftest.py",
    "tests/lab/__main__.py",
)

each_page = pytest.mark.parametrize("path", paths(), ids=lambda path: path.name)


@cache
def names_of_tests_with_blocks():
    sources = (file.read_text() for file in CHECKOUT.glob("tests/**/test_*.py"))
    return [
        node.name
        for source in sources
        if "blocks" in source
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and "blocks" in (each.arg for each in node.args.args)
    ]


@each_page
def test_every_block_names_one_test_that_takes_it(path):
    tests = names_of_tests_with_blocks()
    assert not [
        f"{block} names {name}"
        for block in page(path).blocks
        for name in block.tests or ["no test"]
        if block.language != "diagram" and tests.count(name.partition("[")[0]) != 1
    ]


def why_refused(command):
    """Prose may leave arguments out, and write `[optional]`, `one|other`, `...` and placeholders."""
    plain = re.sub(r"\|[\w-]+|\.\.\.|…|[][]", "", re.split(r" [|>&]", command)[0])
    words = [EXAMPLE_OF.get(word, word) for word in shlex.split(plain)]
    try:
        with contextlib.suppress(SystemExit):  # --help
            parser.parse([word for word in words if word != "COMMAND"])
    except TorchrelayError as error:
        return None if re.search("are required|expected one argument", str(error)) else f"{command}: {error}"
    return None


@each_page
def test_every_command_in_prose_parses(path):
    """With the program's name, or without it if a placeholder or a flag follows the command's."""
    ours = rf"(?:torchrelay|arena) (.*)|((?:{'|'.join(parser.COMMANDS)}) [-A-Z[].*)"
    found = (re.fullmatch(ours, code) for code in page(path).inline_code)
    assert not [reason for each in found if each and (reason := why_refused(each[1] or each[2]))]


def flags_of(command):
    for action in command._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from flags_of(each)


@cache
def known_flags():
    scripts = "".join(file.read_text() for pattern in OUR_SCRIPTS for file in CHECKOUT.glob(pattern))
    others = " ".join(OTHER_TOOLS_FLAGS.values()).split()
    return {"--version", *flags_of(parser._build(None)), *re.findall(r'"(--[\w-]+)"', scripts), *others}


@each_page
def test_every_flag_in_prose_exists(path):
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]*\w(?![\w*-])", " ".join(page(path).inline_code)))
    unknown = sorted(named - known_flags())
    assert not unknown, "if they are another tool's, add them to OTHER_TOOLS_FLAGS"


def resolves(link, path):
    url = urlsplit(link)
    target = (path.parent / unquote(url.path)).resolve() if url.path else path
    return url.scheme or (target.exists() and (not url.fragment or url.fragment in page(target).anchors))


@each_page
def test_every_link_resolves(path):
    assert not [link for link in page(path).links if not resolves(link, path)]


def test_the_readme_leads_to_every_page():
    readme, *others = paths()
    assert not {str(path.relative_to(CHECKOUT)) for path in others} - set(page(readme).links)


def test_the_reference_has_every_command():
    code = page(CHECKOUT / "docs/reference/commands.md").inline_code
    assert not [
        name for name in parser.COMMANDS if not any(f"{each} ".startswith(f"{name} ") for each in code)
    ]


@pytest.mark.parametrize(
    ("term", "name"),
    [
        ("fault tolerance", "fault-tolerance.md"),
        ("spot", "spot-nodes.md"),
        ("NCCL timeout", "hangs.md"),
        ("RBAC", "rbac.md"),
        ("rolling upgrade", "upgrading.md"),
        ("leader election", "operator.md"),
        ("goodput", "history.md"),
        ("environment variable", "environment.md"),
        ("gradient accumulation", "checkpoints.md"),
        ("ImagePullBackOff", "troubleshooting.md"),
        ("out of memory", "troubleshooting.md"),
    ],
)
def test_a_common_search_finds_a_heading_or_a_table_row(term, name):
    [path] = [path for path in paths() if path.name == name]
    rows = re.findall(r"(?m)^\| (.*?) \|", path.read_text())
    assert any(term.lower() in text.lower() for text in (*page(path).headings, *rows))
